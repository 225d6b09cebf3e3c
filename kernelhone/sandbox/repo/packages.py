"""Brings an installed package into a run's pinned source. Where it is installed, nothing is ever written."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from kernelhone import atomic
from kernelhone.errors import InputError
from kernelhone.evidence import Package
from kernelhone.ledger import Run, Sources, patch_part
from kernelhone.sandbox.repo import patches
from kernelhone.sandbox.repo.command import Command
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.sandbox.repo.snapshot import MAX_PINNED_FILE_BYTES
from kernelhone.sandbox.repo.workspace import remove_tree, write

# The folders of a checkout in which its package may lie.
_SOURCE_FOLDERS = (".", "src", "python")
_FIND = "import importlib.util, sys; spec = importlib.util.find_spec(sys.argv[1]); "
_FIND += "print([*(spec.submodule_search_locations or ()), spec.origin][0])"


def _copy_or_link(source: str, target: str) -> None:
    if source.endswith(".py") or os.path.getsize(source) <= MAX_PINNED_FILE_BYTES:
        shutil.copy2(source, target)
    else:
        os.symlink(os.path.realpath(source), target)


def pin(base: Path, name: str, installed: Path, release: str = "") -> Package:
    """Uses the repository's own checkout of the package if it has one, and otherwise copies the installed one."""
    for parent in _SOURCE_FOLDERS:
        if (base / parent / installed.name / "__init__.py").is_file() or (base / parent / f"{name}.py").is_file():
            return Package(parent=parent)
    if os.path.lexists(target := base / installed.name):
        raise InputError(
            f"the package `{name}` is installed, and the repository has something else called {installed.name}",
            "Rename that, or run from a checkout of the package.",
        )
    try:
        if installed.is_dir():
            shutil.copytree(installed, target, copy_function=_copy_or_link, ignore_dangling_symlinks=True)
        else:
            shutil.copy2(installed, target)
    except OSError as error:
        raise InputError(f"cannot copy the package `{name}` from {installed}: {error}") from None
    return Package(copied_from=str(installed), release=release)


def locate(name: str, command: Command, cwd: Path) -> Path | None:
    """Where the workload's Python finds that package, which is not imported for this."""
    python = command.words[0] if Path(command.words[0]).name.startswith("python") else workload_python()
    found = subprocess.run(
        [python, "-c", _FIND, name], cwd=cwd, env=os.environ | command.variables, capture_output=True
    )
    path = cwd / os.fsdecode(found.stdout).rstrip("\n")
    return path if not found.returncode and path.exists() else None


def named_in(patch: bytes, base: Path) -> list[str]:
    """The top-level names whose files the patch edits, though the repository has no such name."""
    tops = re.findall(rb"(?m)^--- a/([A-Za-z_]\w*)(/|\.py\b)", patch)
    # A patch's paths may also be the endings of the repository's.
    return [
        name.decode() for name, end in dict.fromkeys(tops) if not any(base.rglob((name + end).decode().rstrip("/")))
    ]


def write_parts(patch: Path, run: Run, base: Sources, changed: Sources) -> None:
    """Splits a patch that has several owners, since it would apply in the checkout of none."""
    parts: dict[Path, Sources] = {}
    for file, content in changed.items():
        parts.setdefault(patch_part(patch, run.owner(file)), {})[file] = content
    files: dict[Path, bytes | None] = dict.fromkeys(patch.parent.glob(f"{patch.stem}-*.patch"))
    if len(parts) > 1:
        files |= {path: patches.diff(base, part) for path, part in parts.items()}
    atomic.write_all(files)


def write_patched(base: Path, packages: list[Package], changed: Sources, folder: Path) -> None:
    """Makes a folder for PYTHONPATH that holds the packages with the change."""
    remove_tree(folder)
    folder.mkdir()
    names = [Path(package.copied_from).name for package in packages]
    for name in names:
        if (base / name).is_dir():
            shutil.copytree(base / name, folder / name, symlinks=True)
    write(folder, {file: content for file, content in changed.items() if file.partition("/")[0] in names})
