"""Keeps a workload's writes from the user's files, by the best method that works on this machine."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from kernelhone import ledger
from kernelhone.errors import InputError
from kernelhone.evidence import Model
from kernelhone.ledger import Sources
from kernelhone.sandbox.process import isolation, reaper
from kernelhone.sandbox.process.policy import FileRules, MirrorRules, Policy
from kernelhone.sandbox.repo import mirror, overlays
from kernelhone.sandbox.repo.overlays import Overlays
from kernelhone.sandbox.repo.workspace import Workspaces, remove_tree

Method = Literal["overlay", "mirror", "copy"]
DESCRIPTIONS: dict[Method, str] = {
    "overlay": "overlay mounts",
    "mirror": "links that are copied when they are written",
    "copy": "a copy of the whole checkout for each process",
}
SHARED_MEMORY = Path("/dev/shm")
_ROOT = Path("/")
# Under overlays these mean a folder that none could cover, a file of another owner, or one that is mounted on demand.
_OVERLAY_ERRORS = (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.ELOOP)
_REFUSALS = "refused-writes"


class _Learned(Model):
    """What earlier runs of this workload have shown it to need."""

    overlays_fail: bool = False
    copied: list[Path] = []


class Refusal(Model):
    """A write to `path` was refused. `needed` would have to be the workspace's own for the write to succeed."""

    path: Path
    needed: Path


class CopyOnWrite:
    """`temporary` is a folder of this run's own, outside the checkout. `allowed` are the user's `writable` paths."""

    def __init__(self, workspaces: Workspaces, work: Path, temporary: Path, allowed: list[Path]) -> None:
        self._workspaces, self._repo = workspaces, workspaces.repo
        self._claims, self._file = temporary / reaper.CLAIMS, work / "workspace.json"
        self._claims.mkdir()
        self._learned = _Learned()
        with contextlib.suppress(OSError, ValueError):
            self._learned = _Learned.model_validate_json(self._file.read_bytes())
        self._overlays = Overlays(workspaces, temporary / "pinned")
        self._is_unguarded = _ROOT in allowed
        self.method: Method = self._choose()

    def _choose(self) -> Method:
        if not self._learned.overlays_fail and not self._objection_to("overlay"):
            return "overlay"
        if not (objection := self._objection_to("mirror")):
            return "mirror"
        if isolation.means().lack and not self._is_unguarded:
            raise InputError(
                f"nothing on this machine can keep the workload's writes from your files ({objection})",
                "It would run in a copy of the checkout, but could really write to any other path.\n"
                "To let it, add: --writable /",
            )
        return "copy"

    def _objection_to(self, method: Method) -> str:
        """Why a trial write fails in a workspace of that method, if it does."""
        folder = self._workspaces.folder()
        try:
            (scratch := folder / "scratch").mkdir()
            _, policy = self.create(folder, scratch, {}, [scratch], [], method=method)
            return policy.objection(folder / "policy.json", "os.mkdir('.kernelhone-probe')")
        finally:
            remove_tree(folder)

    def create(
        self,
        folder: Path,
        scratch: Path,
        sources: Sources,
        writable: list[Path],
        readable: list[Path],
        hidden: Collection[Path] = (),
        is_isolated: bool = False,
        method: Method | None = None,
    ) -> tuple[Path, Policy]:
        """A workspace in `folder`, and the policy that keeps a process in it.

        The process really writes to the `writable` paths, and sees the `readable` ones change while it runs.
        """
        repo, method = self._repo, method or self.method
        inside = [path for path in writable if path.is_relative_to(repo) and path != repo]
        for path, file in ((path, file) for path in inside for file in sources if (repo / file).is_relative_to(path)):
            raise InputError(
                f"{file} cannot be changed in a workspace, because {path} is really written",
                "Give --writable a folder that holds none of the workload's source.",
            )
        if method == "overlay":
            layers = self._overlays.mounts(folder, sources, hidden, writable)
            mounts = [overlays.bind(path, writable=False) for path in readable] + list(map(overlays.bind, writable))
            mounts += layers if is_isolated else layers + overlays.sockets(layers)
            return repo, Policy(repo, overlays.in_order(mounts))
        root = folder / "root"
        workspace = mirror.create(self._workspaces, root, sources, hidden, inside, copies_data=method == "copy")
        if method == "copy":
            rules = FileRules([_ROOT], [root, *writable], isolation.devices())
            return workspace, Policy(workspace, landlock=None if isolation.means().lack else rules)
        shared = [] if is_isolated else isolation.real_paths([tempfile.gettempdir(), "/tmp", "/var/tmp"])
        places = ([root, *writable], shared, self._claims, scratch / _REFUSALS, self._learned.copied)
        return workspace, Policy(workspace, mirror=MirrorRules(root, repo, *places))

    def follow_the_base(self) -> None:
        """Takes in what was added to the pinned base. No process may be running."""
        vars(self._workspaces).pop("links", None)
        self._overlays.copy_base()

    def learn_from_failure(self, output: str, refusals: list[Refusal]) -> bool:
        """Returns whether the workload may succeed in the workspace that it would get now."""
        before = self._learned
        if self.method == "overlay" and any(os.strerror(number) in output for number in _OVERLAY_ERRORS):
            self._learned = _Learned(overlays_fail=True)
            try:
                self.method = self._choose()
            except InputError:
                self._learned = before
        elif self.method == "mirror":
            # The workload resolved a link itself, or went through one and then on from there.
            copied = list(dict.fromkeys([*before.copied, *(refusal.needed for refusal in refusals)]))
            self._learned = before.model_copy(update={"copied": copied})
        if self._learned != before:
            ledger.save(self._file, self._learned)
        return self._learned != before

    def remove_temporary_files(self) -> None:
        """Removes what a workload in a mirror has made in /tmp, so that the next starts from the same state."""
        reaper.remove_claimed(str(self._claims))


def read_refusals(scratch: Path) -> list[Refusal]:
    """The writes that a mirror's supervisor refused, the oldest first."""
    with contextlib.suppress(OSError, ValueError):
        # A candidate can put anything in the file's place, such as a pipe.
        if (file := scratch / _REFUSALS).is_file() and not file.is_symlink():
            return [Refusal.model_validate(json.loads(line)) for line in file.read_bytes().splitlines()]
    return []
