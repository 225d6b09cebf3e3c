"""Pins the source of the user's checkout, so that they can go on editing while a run works.

What is not pinned is data. A workload reads that where it lies.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from kernelhone.ledger import FOLDER
from kernelhone.sandbox.repo.key_files import holds_keys, is_environment

# These hold for files other than Python source, which is always pinned.
MAX_PINNED_FILE_BYTES = 4 << 20
MAX_PINNED_BYTES = 256 << 20
MAX_PINNED_FILES = 10_000
# So many files with no Python source among them make a folder a data set.
MAX_DATA_FILES = 2000
MAX_PINNED_IGNORED_FILES = 200
LEFT_OUT = {".git", FOLDER, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def ignored_paths(repo: Path) -> set[Path]:
    """The files that git ignores. A folder that it ignores whole is named, and not entered."""
    listing = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    names = subprocess.run(listing, cwd=repo, capture_output=True).stdout.split(b"\0")
    return {repo / os.fsdecode(name) for name in names if name}


def snapshot(repo: Path, target: Path) -> None:
    """Pin the working tree as it stands, with uncommitted edits, untracked files and submodules."""
    draft = target.with_name(target.name + ".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    total_bytes = 0
    for file in _chosen_files(repo):
        copy = draft / file.relative_to(repo)
        if file.is_symlink():
            pointee = Path(os.path.realpath(file))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(os.path.relpath(pointee, file.parent) if pointee.is_relative_to(repo) else pointee)
        elif file.is_file() and os.access(file, os.R_OK):
            size = 0 if file.suffix == ".py" else file.stat().st_size
            if size <= MAX_PINNED_FILE_BYTES and total_bytes + size <= MAX_PINNED_BYTES:
                total_bytes += size
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
    draft.rename(target)


def fingerprint(folder: Path) -> dict[Path, object]:
    """What changes when a file that would be pinned does: the contents of source, and the size and time of the rest."""
    found: dict[Path, object] = {}
    for file in _chosen_files(folder):
        with contextlib.suppress(OSError):
            status, is_source = file.stat(), file.suffix == ".py" and file.is_file()
            found[file] = (
                hashlib.sha256(file.read_bytes()).digest() if is_source else (status.st_size, status.st_mtime_ns)
            )
    return found


def _chosen_files(repo: Path) -> list[Path]:
    ignored = ignored_paths(repo)
    source, tracked, untracked = [], list[Path](), list[Path]()
    for parent, names, is_ignored in _folders(repo, ignored):
        source += [parent / name for name in names if name.endswith(".py")]
        others = [name for name in names if not name.endswith(".py")]
        for file in (parent / name for name in others if len(others) <= MAX_DATA_FILES):
            (untracked if is_ignored or file in ignored else tracked).append(file)
    # The nearest to the root are the likeliest to be settings.
    untracked.sort(key=lambda file: len(file.parts))
    others_kept = tracked[:MAX_PINNED_FILES] + untracked[:MAX_PINNED_IGNORED_FILES]
    return source + [file for file in others_kept if not holds_keys(file)]


def _folders(folder: Path, ignored: set[Path], is_ignored: bool = False) -> Iterator[tuple[Path, list[str], bool]]:
    """Yields each folder with the names of its files and links, and whether git ignores it.

    Within an ignored folder, the walk ends where the source does.
    """
    try:
        entries = sorted(
            (entry for entry in os.scandir(folder) if entry.name not in LEFT_OUT), key=lambda entry: entry.name
        )
    except OSError:
        return
    yield folder, [entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)], is_ignored
    data_files = 0
    for child in (Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)):
        if is_ignored and data_files > MAX_DATA_FILES:
            return
        if is_environment(child) or holds_keys(child):
            continue
        has_source, seen = _look_for_source(child)
        data_files = 0 if has_source else data_files + seen
        if has_source or seen <= MAX_DATA_FILES:
            yield from _folders(child, ignored, is_ignored or child in ignored)


def _look_for_source(folder: Path) -> tuple[bool, int]:
    """Whether Python source was found before the folder proved to be a data set, and how many files were seen."""
    seen = 0
    for _, _, names in os.walk(folder):
        if any(name.endswith(".py") for name in names):
            return True, seen
        if (seen := seen + len(names)) > MAX_DATA_FILES:
            break
    return False, seen
