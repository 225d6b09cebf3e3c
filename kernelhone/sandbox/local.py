"""The back end that runs everything on this machine."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from kernelhone.errors import InputError, WorkerLostError
from kernelhone.evidence import Interpreter, Symbol
from kernelhone.ledger import Ledger, Run, Sources
from kernelhone.sandbox import warden
from kernelhone.sandbox.backend import Pairing
from kernelhone.sandbox.command import Command
from kernelhone.sandbox.forkserver import ForkServer
from kernelhone.sandbox.messages import Captures, Outcome, TimedRun, Trace
from kernelhone.sandbox.pairs import Side, take_turns
from kernelhone.sandbox.processes import Limits, Process, last_lines
from kernelhone.sandbox.workers import Connection, Worker
from kernelhone.sandbox.workspace import Workspaces, write

_BOOT = Path(__file__).parent / "worker" / "boot"
_MAX_OUTPUT_BYTES = 16 << 20
_EAGER = {"TORCHDYNAMO_DISABLE": "1"}


class LocalBackend:
    def __init__(self, ledger: Ledger, run: Run, workspaces: Workspaces) -> None:
        self._work, self._repo, self._cwd, self._workspaces = ledger.work, ledger.repo, run.cwd, workspaces
        self._command = Command.parse(run.command, ledger.repo / run.cwd)
        settings = run.settings
        memory_bytes = (settings.memory_limit_gb or 0) * 2**30 or 0.8 * psutil.virtual_memory().total
        self._workload_limits = Limits(settings.workload_timeout, "workload_timeout", memory_bytes)
        self._worker_limits = Limits(settings.worker_timeout, "worker_timeout", memory_bytes)
        self._capture_limit_bytes = settings.capture_limit_gb * 2**30
        self._server: ForkServer | None = None
        self._token = secrets.token_hex(8)
        self._warden = subprocess.Popen(
            [sys.executable, "-P", warden.__file__, self._token],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._warden.communicate()

    def trace(self, eager: bool = False) -> Outcome:
        return self._observe({}, {"mode": "trace"}, _EAGER if eager else {})

    def capture(self, marked: Sources, launch_sites: list[str]) -> Outcome:
        job = {"mode": "capture", "launch_sites": launch_sites, "capture_limit_bytes": self._capture_limit_bytes}
        shutil.rmtree(self._work / "captures", ignore_errors=True)
        return self._observe(marked, job, _EAGER)

    def check(self, command: list[str], sources: Sources) -> Outcome:
        return self._observe(sources, {"mode": "plain"}, {}, Command.parse(command, self._repo / self._cwd))

    def prepare(self, interpreter: Interpreter) -> None:
        if self._server and self._server.alive:
            return

        def placed(text: str) -> str:
            return text.replace("{workspace}", str(self._repo))

        def start(control: int) -> Process:
            job = {"mode": "serve", "control": control, "workspace": str(self._workspaces.base)}
            job |= interpreter.model_dump(include={"interpreted", "preload"})
            variables = {name: placed(value) for name, value in interpreter.environment.items()}
            paths = [placed(entry) for entry in interpreter.path if "{workspace}" not in entry or "-packages" in entry]
            program = f"import sys; sys.path[:] = {paths!r}; import _kernelhone.serve as serve; serve.main()"
            command, scratch = [placed(interpreter.executable), "-c", program], self._workspaces.folder()
            return Process(command, scratch, self._environment(job, variables | _EAGER), scratch / "log", (control,))

        self._server = ForkServer(start)

    def worker(self, interpreter: Interpreter, roots: list[Symbol], sources: Sources, offline: bool = False) -> Worker:
        def connect() -> Connection:
            self.prepare(interpreter)
            assert self._server
            workspace, log = self._workspaces.create(sources), self._workspaces.folder() / "log"

            def placed(text: str) -> str:
                return text.replace("{workspace}", str(workspace))

            order = {
                "workspace": str(workspace),
                "offline": offline,
                "modules": interpreter.modules,
                "main_package": interpreter.main_package,
                "roots": [root.model_dump() for root in roots],
                "path": [placed(entry) for entry in interpreter.path],
                "argv": [placed(word) for word in interpreter.argv],
                "cwd": placed(interpreter.cwd),
            }
            return Connection(*self._server.fork(order, log), log, lambda: self._workspaces.remove(workspace))

        return Worker(connect, self._worker_limits)

    def variant(self, sources: Sources) -> str:
        folder = self._workspaces.folder()
        write(folder, sources)
        return str(folder)

    def time_pair(self, baseline: Sources, candidate: Sources, pairing: Pairing) -> tuple[TimedRun, TimedRun]:
        order = [candidate, baseline] if pairing.candidate_first else [baseline, candidate]
        groups = [order] if pairing.take_turns else [[sources] for sources in order]
        first, second = (run for group in groups for run in self._time(group, pairing))
        return (second, first) if pairing.candidate_first else (first, second)

    def _time(self, group: list[Sources], pairing: Pairing) -> list[TimedRun]:
        with contextlib.ExitStack() as stack:
            sides, processes = [], []
            for sources in group:
                listener, address = socket.socket(socket.AF_UNIX), f"kernelhone-{secrets.token_hex(8)}"
                stack.enter_context(listener)
                listener.bind("\0" + address)
                listener.listen()
                job = {"mode": "clock", "clock": pairing.mode, "stops": pairing.stops, "address": address}
                processes.append(stack.enter_context(self._running(sources, job, {}, self._command))[0])
                sides.append(Side(listener, processes[-1], self._workload_limits))
                stack.callback(sides[-1].close)
            take_turns(sides)
            return [
                TimedRun(turns=side.turns, output=_output(process), failure=side.failure or _failure(process, True))
                for side, process in zip(sides, processes, strict=True)
            ]

    def _observe(
        self, sources: Sources, job: dict[str, Any], variables: dict[str, str], command: Command | None = None
    ) -> Outcome:
        start = time.monotonic()
        with self._running(sources, job, variables, command or self._command) as (process, out, workspace):
            try:
                process.wait(self._workload_limits)
                failure = _failure(process, False)
            except WorkerLostError as error:
                failure = str(error)

        def reports(kind: str) -> list[bytes]:
            return [file.read_bytes() for file in sorted(out.glob(f"{kind}-*.json"))]

        return Outcome(
            failure=failure,
            output=_output(process),
            output_tail=last_lines(process.log, 40).replace(str(workspace), str(self._repo)),
            wall_s=time.monotonic() - start,
            hooked=bool(reports("start")),
            ranks=max((json.loads(report)["ranks"] for report in reports("ranks")), default=1),
            traces=[Trace.model_validate_json(report) for report in reports("trace")],
            captures=[Captures.model_validate_json(report) for report in reports("capture")],
        )

    @contextlib.contextmanager
    def _running(
        self, sources: Sources, job: dict[str, Any], variables: dict[str, str], command: Command
    ) -> Iterator[tuple[Process, Path, Path]]:
        workspace, out = self._workspaces.create(sources), self._workspaces.folder()
        # Inductor's caches have at times missed an edit to a user's kernel, so each source gets its own.
        digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]
        variables = command.variables | variables | {"TORCHINDUCTOR_CACHE_DIR": str(self._work / "inductor" / digest)}
        environment = self._environment(job | {"workspace": str(workspace), "out": str(out)}, variables)
        words = command.words_in(self._repo, self._repo / self._cwd, workspace)
        try:
            process = Process(
                words, workspace / self._cwd, environment | {"PWD": str(workspace / self._cwd)}, out / "log"
            )
        except OSError as error:
            raise InputError(f"cannot start {command.words[0]}: {error.strerror}") from None
        try:
            yield process, out, workspace
        finally:
            process.kill()
            self._workspaces.remove(workspace)

    def _environment(self, job: dict[str, Any], variables: dict[str, str]) -> dict[str, str]:
        environment = os.environ | self._command.variables | variables
        places = {"origin": self._repo, "captures": self._work / "captures", "bytecode": self._work / "bytecode"}
        return environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "_KERNELHONE_JOB": json.dumps(job | {name: str(path) for name, path in places.items()}),
            warden.VARIABLE: self._token,
        }


def _output(process: Process) -> str:
    with process.log.open("rb") as stream:
        return stream.read(_MAX_OUTPUT_BYTES).decode(errors="replace")


def _failure(process: Process, quote: bool) -> str:
    status = process.status
    if not status:
        return ""
    cause = f"it exited with status {status}" if status > 0 else f"it was killed by signal {-status}"
    return f"{cause}: {last_lines(process.log, 1)}" if quote else cause
