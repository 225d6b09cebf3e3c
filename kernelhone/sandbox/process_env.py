"""Gives each process its place: a workspace, an environment and a policy that confines it."""

import hashlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelhone.errors import InputError
from kernelhone.evidence import Interpreter
from kernelhone.ledger import Ledger, Run, Sources
from kernelhone.sandbox.process import credentials, isolation, reaper
from kernelhone.sandbox.process.caches import Caches
from kernelhone.sandbox.process.copy_on_write import SHARED_MEMORY, CopyOnWrite
from kernelhone.sandbox.process.policy import WORKER, FileRules, Policy
from kernelhone.sandbox.repo import mirror, overlays
from kernelhone.sandbox.repo.command import Command
from kernelhone.sandbox.repo.workspace import Workspaces, remove_tree


@dataclass
class ProcessEnv:
    """The surroundings of one process. It sees the checkout at `workspace`, whose writes end up in `folder`.

    Its reports go to `scratch`.
    """

    workspace: Path
    folder: Path
    scratch: Path
    variables: dict[str, str]
    policy: Policy
    moved_lines: dict[str, list[tuple[int, int, int]]]

    def command(self, words: list[str]) -> list[str]:
        return [*self.policy.launcher(self.folder / "policy.json"), *words]

    def remove(self) -> None:
        remove_tree(self.folder)
        remove_tree(self.scratch)


class ProcessEnvs:
    def __init__(self, ledger: Ledger, run: Run, workspaces: Workspaces, command: Command) -> None:
        self._work, self._repo, self._run, self._workspaces = ledger.work.resolve(), ledger.repo, run, workspaces
        self._isolation: isolation.Isolation | None = None
        self._captures, self._bytecode = self._work / "captures", self._work / "bytecode"
        self._allowed = [_made(path) for path in run.settings.writable]
        caches = Caches(os.environ | command.variables, self._repo / run.cwd)
        self._caches, self._triton_cache = caches.prepared(), caches.triton
        self._token = secrets.token_hex(8)
        # Not in the ledger, whose path may be too long for a socket's.
        self._temporary = Path(tempfile.mkdtemp(prefix="kernelhone-")).resolve()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, self._token, self._temporary],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self.copy_on_write = CopyOnWrite(workspaces, self._work, self._temporary, self._allowed)
            if run.profile:
                self.learn(run.profile.interpreter)
        except BaseException:
            self.close()
            raise

    @property
    def really_written(self) -> list[Path]:
        """The paths that a process may really write to, if it is not isolated."""
        return [*self._allowed, *self._caches, self._bytecode, self._temporary]

    def close(self) -> None:
        self._reaper.communicate()

    def learn(self, interpreter: Interpreter) -> None:
        """Sets up isolation. What a process needs to read is known only once the workload has run."""
        run = self._run
        if not run.isolated or self._isolation:
            return
        others = shlex.split(run.settings.test or "") + shlex.split(run.settings.client or "")
        words = [word.rpartition("=")[2] for word in run.command + others]
        known = [path.replace("{workspace}", str(self._repo)) for path in interpreter.path + interpreter.installed]
        named = [self._repo / run.cwd / word for word in words if os.sep in word]
        linked = [self._repo / link for link in self._workspaces.links]
        # A server is started by a script of ours.
        own = [sys.base_prefix] if run.settings.client else []
        self._isolation = isolation.Isolation(self._repo, run.settings, [*known, *named, *linked, *own])

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._temporary))

    def open(
        self, sources: Sources, confined: bool = True, captures: bool = False, patch: Sources | None = None
    ) -> ProcessEnv:
        """Makes the workspace of one process, with `sources` laid over the base. A capture run writes `captures`.

        If the sources are a `patch` with hooks in it, the process shares that patch's compile caches.
        """
        guard = self._isolation if confined else None
        folder, scratch = self._workspaces.folder().resolve(), self.scratch()
        # Inductor's caches have at times missed an edit to a user's kernel, so each source gets its own.
        caches = (
            self._work / "caches" / hashlib.sha256(repr(sorted((patch or sources).items())).encode()).hexdigest()[:12]
        )
        # Of isolated code, only the unchanged source may add to the compile cache that all the others read.
        triton_cache = caches / "triton" if guard and sources else self._triton_cache
        shared = [self._captures, self._bytecode, self._workspaces.variants.resolve()]
        for path in [caches, *shared]:
            path.mkdir(parents=True, exist_ok=True)
        writable = [scratch, caches, *self._allowed]
        if captures:
            writable.append(self._captures)
        if guard:
            shared += [path for path in self._caches if path == self._triton_cache]
            writable += [path for path in self._caches if path == triton_cache]
        else:
            writable += [*self._caches, self._bytecode]
        has_own_memory = bool(guard and isolation.means().namespaces and not self._uses_shared_memory(guard, writable))
        if SHARED_MEMORY.is_dir() and not has_own_memory:
            writable.append(SHARED_MEMORY)
        shared = [path for path in shared if path not in writable]
        hidden = guard.key_files if guard else []
        workspace, policy = self.copy_on_write.create(folder, scratch, sources, writable, shared, hidden, bool(guard))
        policy.cwd = workspace / self._run.cwd
        variables = {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
        variables["TRITON_CACHE_DIR"] = str(triton_cache)
        if guard:
            self._isolate(policy, guard, [folder / "root", *writable], shared, has_own_memory)
            variables |= guard.variables(scratch) | {"_KERNELHONE_SHARED_CACHE": str(self._triton_cache)}
        elif workspace != self._repo and (home := mirror.place_in(folder / "root", Path.home())).is_dir():
            variables |= isolation.home_variables(home)
        return ProcessEnv(workspace, folder, scratch, variables, policy, self._workspaces.moved_lines(sources))

    def _uses_shared_memory(self, guard: isolation.Isolation, writable: list[Path]) -> bool:
        return guard.needs_anything_in(SHARED_MEMORY) or any(path.is_relative_to(SHARED_MEMORY) for path in writable)

    def _isolate(
        self, policy: Policy, guard: isolation.Isolation, writable: list[Path], shared: list[Path], has_own_memory: bool
    ) -> None:
        is_overlaid, writable = policy.mounts is not None, isolation.real_paths(writable)
        policy.isolated, policy.network = True, self._run.settings.network
        overlaid = [mount.target for mount in policy.mounts or () if mount.kind == "overlay"]
        if not is_overlaid and isolation.means().namespaces:
            policy.mounts = overlays.in_order(list(map(overlays.bind, writable)))
        if policy.mounts and has_own_memory:
            policy.mounts.append(overlays.Mount("tmpfs", SHARED_MEMORY, optional=True))
        if is_overlaid:
            writable.append(self._repo)
        policy.landlock = FileRules(guard.readable(is_overlaid) + shared, writable, isolation.devices(), overlaid)

    def environment(self, job: dict[str, Any], variables: dict[str, str], confined: bool = True) -> dict[str, str]:
        inherited = credentials.without_secrets(os.environ) if confined and self._isolation else dict(os.environ)
        environment = {name: inherited[name] for name in inherited.keys() - credentials.OWN_VARIABLES} | variables
        places = {"origin": self._repo, "captures": self._captures, "bytecode": self._bytecode}
        shared = {**places, "target": self._run.settings.target}
        job = job | {"packages": {name: package.parent for name, package in self._run.packages.items()}}
        return environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(WORKER / "boot"), environment.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "_KERNELHONE_JOB": json.dumps(job | {name: str(value) for name, value in shared.items()}),
            reaper.VARIABLE: self._token,
        }


def _made(path: Path) -> Path:
    """A `writable` path of the settings. One that is missing becomes a folder."""
    try:
        if not path.exists():
            path.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot make the `writable` folder {path}: {error.strerror}") from None
    return path.resolve()
