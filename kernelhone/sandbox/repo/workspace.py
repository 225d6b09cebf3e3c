"""A run's pinned base, and the folders in which each process gets a workspace of its own."""

import contextlib
import difflib
import functools
import os
import shutil
import tempfile
import zlib
from pathlib import Path

from kernelhone.errors import InputError
from kernelhone.ledger import Sources, Store
from kernelhone.sandbox.repo.snapshot import snapshot

# In seconds since 1970: the years 2001 to 2017.
_EDIT_TIMES = range(1_000_000_000, 1_500_000_000)
# The stretches travel in an environment variable, whose size is limited.
_MAX_STRETCHES = 20


class Workspaces:
    def __init__(self, store: Store) -> None:
        self.repo = store.repo
        self.base = store.pinned
        self._scratch = store.work / "scratch"
        if not self.base.exists():
            snapshot(self.repo, self.base)
        remove_tree(self._scratch)
        self.variants = self._scratch / "variants"
        self.variants.mkdir(parents=True)

    def read(self, files: list[str]) -> Sources:
        """The contents of those of the files that the base has."""
        return {file: (self.base / file).read_bytes() for file in files if (self.base / file).is_file()}

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @functools.cached_property
    def links(self) -> list[Path]:
        """The repository's own symbolic links, as paths from its root."""
        paths = (Path(parent, name) for parent, folders, files in os.walk(self.base) for name in folders + files)
        return [path.relative_to(self.base) for path in paths if path.is_symlink()]

    def moved_lines(self, sources: Sources) -> dict[str, list[tuple[int, int, int]]]:
        """For each Python file, the unchanged stretches that start elsewhere: old line, new line and length."""
        before = self.read([file for file in sources if file.endswith(".py")])
        return {file: _moved(content, sources[file]) for file, content in before.items()}

    def lay_over(self, folder: Path, sources: Sources) -> None:
        """Writes edited files into a workspace's folder, each under the name that the base's links lead to."""
        for file, content in sources.items():
            real = _inside(self.base, file).relative_to(self.base.resolve())
            write(folder, {str(real): content})
            if (self.base / real).exists():
                shutil.copymode(self.base / real, folder / real)
            # Cached bytecode is known by its source's path, size and time, and two edits may share the first two.
            edited = _EDIT_TIMES[zlib.crc32(content) % len(_EDIT_TIMES)]
            os.utime(folder / real, (edited, edited))


@functools.lru_cache(maxsize=64)
def _moved(old: bytes, new: bytes) -> list[tuple[int, int, int]]:
    blocks = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).get_matching_blocks()
    moved = [(block.a + 1, block.b + 1, block.size) for block in blocks if block.a != block.b and block.size]
    return sorted(moved, key=lambda stretch: -stretch[2])[:_MAX_STRETCHES]


def _inside(folder: Path, file: str) -> Path:
    path = (folder / file).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(f"{file} is reached through a link that leaves the repository, so it cannot be edited")
    return path


def write(folder: Path, sources: Sources) -> None:
    for file, content in sources.items():
        path = _inside(folder, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            path.chmod(path.stat().st_mode | 0o200)
        path.write_bytes(content)


def remove_tree(folder: Path) -> None:
    """Removes a folder, though a workload may have left folders that their owner cannot write to."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
