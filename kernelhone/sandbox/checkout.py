"""The user's checkout. It is read once, into a snapshot, and written only by `apply`."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from kernelhone.errors import InputError
from kernelhone.ledger import FOLDER, Sources

# Anything larger, or past the total, is data: it is linked, not copied. Python source is always copied.
MAX_COPIED_FILE_BYTES = 4 << 20
MAX_COPIED_BYTES = 256 << 20
MAX_DATA_FILES = 2000
LEFT_OUT = {".git", FOLDER, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def find_repo(start: Path) -> Path:
    if not start.is_dir():
        raise InputError(f"{start} is not a folder", "Give --repo the folder that holds your repository.")
    if not shutil.which("git"):
        raise InputError("git is not installed", "kernelhone needs it to find the repository and to make patches.")
    import git  # It fails on import where git is missing.

    try:
        with git.Repo(start, search_parent_directories=True) as repo:
            root = repo.working_tree_dir
    except git.InvalidGitRepositoryError:
        root = None
    if root is None:
        raise InputError(f"{start} is not in a git repository", "Run from a checkout, give --repo, or run `git init`.")
    return Path(root).resolve()


def is_ignored(repo: Path, file: str) -> bool:
    import git

    with git.Repo(repo) as found, contextlib.suppress(git.GitCommandError):
        return bool(found.ignored(f"./{file}"))
    # git will not answer for a file of a submodule.
    return not file.endswith(".py")


@dataclass
class _Snapshot:
    repo: Path
    copied_bytes: int = 0

    def copy(self, source: Path, target: Path) -> None:
        target.mkdir(parents=True)
        for entry in sorted(source.iterdir()):
            if entry.name in LEFT_OUT:
                continue
            copy = target / entry.name
            if entry.is_symlink():
                pointee = Path(os.path.realpath(entry))
                copy.symlink_to(os.path.relpath(pointee, source) if pointee.is_relative_to(self.repo) else pointee)
            elif os.access(entry, os.R_OK) and entry.is_dir() and not _is_foreign(entry):
                self.copy(entry, copy)
            elif os.access(entry, os.R_OK) and entry.is_file() and (entry.suffix == ".py" or self._fits(entry)):
                shutil.copy2(entry, copy)
            else:
                copy.symlink_to(entry)

    def _fits(self, file: Path) -> bool:
        size = file.stat().st_size
        fits = size <= MAX_COPIED_FILE_BYTES and self.copied_bytes + size <= MAX_COPIED_BYTES
        self.copied_bytes += size * fits
        return fits


def is_environment(folder: Path) -> bool:
    return folder.name == "node_modules" or any(os.path.exists(folder / each) for each in ("pyvenv.cfg", "conda-meta"))


def _is_foreign(folder: Path) -> bool:
    """An installed environment, or a data set."""
    if is_environment(folder):
        return True
    seen = 0
    for _, _, names in os.walk(folder):
        if any(name.endswith(".py") for name in names):
            return False
        if (seen := seen + len(names)) > MAX_DATA_FILES:
            return True
    return False


def snapshot(repo: Path, target: Path) -> None:
    """Pin the working tree as it stands, with uncommitted edits, untracked files and submodules."""
    draft = target.with_name(target.name + ".draft")
    shutil.rmtree(draft, ignore_errors=True)
    _Snapshot(repo).copy(repo, draft)
    draft.rename(target)


def apply(repo: Path, base: Sources, changed: Sources) -> None:
    """Write the files that were measured, unless the checkout has moved on under them."""
    if file := _moved_on(repo, base, changed):
        raise InputError(
            f"{file} has changed since the run began, so nothing was applied",
            "Judge the patch against it with: kernelhone verify PATCH -- COMMAND",
        )
    for file, content in changed.items():
        (repo / file).parent.mkdir(parents=True, exist_ok=True)
        (repo / file).write_bytes(content)


def revert(repo: Path, base: Sources, changed: Sources) -> None:
    """Take back what `apply` wrote, unless it has been edited since."""
    if file := _moved_on(repo, base, changed):
        raise InputError(f"{file} has been edited since the change was applied, so nothing was undone")
    for file in changed:
        if file in base:
            (repo / file).write_bytes(base[file])
        else:
            (repo / file).unlink(missing_ok=True)


def _moved_on(repo: Path, base: Sources, changed: Sources) -> str:
    for file, content in changed.items():
        if ((repo / file).read_bytes() if (repo / file).exists() else None) not in (base.get(file), content):
            return file
    return ""
