"""A workspace made of mounts: the user's files at their usual paths, under layers that take every write."""

import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from kernelhone.ledger import FOLDER, Sources
from kernelhone.sandbox.repo.workspace import Workspaces, remove_tree, write

# These are only made read-only.
_SYSTEM = {"bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "run", "sbin", "snap", "sys", "usr"}
_MAX_OVERLAYS = 48
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Mount:
    """An overlay's sources are its upper, work and lower folders. An `optional` mount may fail."""

    kind: Literal["overlay", "bind", "tmpfs"]
    target: Path
    sources: tuple[Path, ...] = ()
    writable: bool = True
    optional: bool = False


def bind(path: Path, writable: bool = True, optional: bool = False) -> Mount:
    return Mount("bind", path, (path,), writable, optional)


def in_order(mounts: list[Mount]) -> list[Mount]:
    """A folder is mounted before what lies in it. Of two mounts on one folder, the later is seen."""
    return sorted(mounts, key=lambda mount: len(mount.target.parts))


class Overlays:
    """`layer` is to hold the pinned base. It must lie outside the checkout, since layers may not overlap."""

    def __init__(self, workspaces: Workspaces, layer: Path) -> None:
        self._workspaces, self._repo, self._layer = workspaces, workspaces.repo, layer
        self._others = _folders_to_cover([self._repo, Path.home(), Path(tempfile.gettempdir())])
        self.copy_base()

    def copy_base(self) -> None:
        workspaces, layer = self._workspaces, self._layer
        remove_tree(layer)
        shutil.copytree(workspaces.base, layer, symlinks=True)
        # The checkout's own links show through.
        for link in (name for name in workspaces.links if os.path.lexists(self._repo / name)):
            (layer / link).unlink()

    def mounts(self, folder: Path, sources: Sources, hidden: Collection[Path], real: Collection[Path]) -> list[Mount]:
        """The mounts of one workspace, whose writes go to `folder`.

        No overlay hides the `real` paths, except the checkout's own.
        """
        others = [path for path in self._others if not any(map(path.is_relative_to, [self._repo, *real]))]
        mounts = [_overlay(path, folder / str(index), [path], optional=True) for index, path in enumerate(others)]
        checkout = _overlay(self._repo, folder / "checkout", [self._layer, self._repo], optional=False)
        upper = checkout.sources[0]
        self._workspaces.lay_over(upper, sources)
        stale_bytecode = [self._repo / Path(file).parent / "__pycache__" for file in sources]
        for path in {*hidden, *filter(os.path.isdir, stale_bytecode)}:
            _hide(upper / path.relative_to(self._repo))
        # In the ledger's place is an empty one, where the parts that the process needs are then mounted.
        write(folder / "ledger", {".gitignore": b"*\n"})
        return [*mounts, checkout, Mount("bind", self._repo / FOLDER, (folder / "ledger",))]


def sockets(mounts: list[Mount]) -> list[Mount]:
    """Nothing can connect to a socket by way of an overlay, and CUDA's MPS, for one, listens in /tmp."""
    covered = [mount.target for mount in mounts if mount.kind == "overlay"]
    lines = Path("/proc/net/unix").read_text("utf-8", "surrogateescape").splitlines()
    paths = {Path(path) for line in lines if (path := line.split(maxsplit=7)[-1]).startswith("/")}
    live = [path for path in paths if any(map(path.is_relative_to, covered)) and os.path.exists(path)]
    return [bind(path, writable=False, optional=True) for path in live]


def _overlay(target: Path, folder: Path, lowers: list[Path], optional: bool) -> Mount:
    upper, work = folder / "upper", folder / "work"
    upper.mkdir(parents=True)
    work.mkdir()
    return Mount("overlay", target, (upper, work, *lowers), optional=optional)


def _hide(place: Path) -> None:
    """To an overlay, the device 0:0 means that a file has been deleted. Anyone may make it."""
    if not os.path.lexists(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(place, stat.S_IFCHR, 0)


def _folders_to_cover(likeliest: list[Path]) -> list[Path]:
    """The folders that get an overlay. Each is as large as it can be with no mount point inside."""
    table = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}

    def cover(folder: Path) -> Iterator[Path]:
        if folder in table and "ro" in table[folder].opts.split(","):
            return
        is_automounted = folder in table and table[folder].fstype == "autofs"
        if not is_automounted and not any(folder in point.parents for point in table):
            yield folder
        elif len(folder.parts) <= _MAX_DEPTH and os.access(folder, os.R_OK | os.X_OK):
            for entry in list(os.scandir(folder)):
                is_system = folder == Path("/") and entry.name in _SYSTEM
                is_there = not is_automounted or Path(entry.path) in table
                if is_there and not is_system and entry.is_dir(follow_symlinks=False):
                    yield from cover(Path(entry.path))

    def rank(folder: Path) -> tuple[bool, int]:
        return not any(path.is_relative_to(folder) for path in likeliest), len(folder.parts)

    return sorted(cover(Path("/")), key=rank)[:_MAX_OVERLAYS]
