"""Runs the workload and the workers on this machine, each in a workspace of its own."""

import contextlib
import functools
import json
import math
import os
import shutil
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from kernelhone import atomic, cancel
from kernelhone.errors import InputError, WorkerLostError
from kernelhone.evidence import Interpreter, Symbol
from kernelhone.ledger import OUT_OF_TIME, Ledger, Run, Sources
from kernelhone.manifest import Manifest
from kernelhone.sandbox.paired_runs import Side, take_turns
from kernelhone.sandbox.process import gpu_leases, gpu_lock
from kernelhone.sandbox.process.copy_on_write import DESCRIPTIONS, Refusal, read_refusals
from kernelhone.sandbox.process.forkserver import ForkServer
from kernelhone.sandbox.process.policy import WORKER
from kernelhone.sandbox.process.processes import Limits, Process
from kernelhone.sandbox.process_env import ProcessEnv, ProcessEnvs
from kernelhone.sandbox.protocol import Captures, InstalledPackage, Outcome, TimedRun, Trace
from kernelhone.sandbox.repo import packages
from kernelhone.sandbox.repo.command import Command
from kernelhone.sandbox.repo.workspace import Workspaces, remove_tree, write
from kernelhone.sandbox.requests import Inspection, Instrumented, Pairing
from kernelhone.sandbox.worker_client import Connection, Worker

# How often a failing workload is given a workspace that suits it better.
_MAX_RERUNS = 4
_EAGER = {"TORCHDYNAMO_DISABLE": "1"}
# After each small operation on the host, OpenMP's threads would spin on every core while compilers wait for one.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE"}
# The calls that are kept beside the timed captures take this much, or a quarter of `capture_limit_gb` if that is less.
_OTHER_CALLS_BYTES = 512 << 20
# Once one process has been stopped, the others get this long to write their reports.
_STOPPING_S = 20
_MAX_REPORT_BYTES = 256 << 20
_CAPTURE_REPORTS = TypeAdapter(list[Captures])


class LocalExecutor:
    def __init__(self, ledger: Ledger, run: Run, workspaces: Workspaces) -> None:
        self._work, self._repo, self._cwd, self._workspaces = ledger.work, ledger.repo, run.cwd, workspaces
        self._command = Command.parse(run.command, ledger.repo / run.cwd)
        self._ledger, self._of_run, self.settings = ledger, run, (settings := run.settings)
        if settings.client and settings.ready:
            serving = [os.path.realpath(sys.executable), "-I", "-S", str(WORKER / "serving.py")]
            words = [*serving, settings.ready, settings.client, *self._command.words]
            self._command = Command(words, self._command.variables)
        # A batch's tests, and the load on a server, always run to their end.
        self._stop_after_s = settings.stop_after if run.timed and not settings.client else 0
        self._was_stopped = False
        self._has_run = run.profile is not None
        self.base = workspaces.base
        # It is outside the folder of captures, which a candidate can read.
        self._summaries = self._work / "summaries.json"
        sizes = ((settings.memory_limit_gb or 0) * 2**30 or 0.8 * psutil.virtual_memory().total, settings.process_limit)
        self._workload_limits = Limits(settings.workload_timeout, "workload_timeout", *sizes)
        self._worker_limits = Limits(settings.worker_timeout, "worker_timeout", *sizes)
        # The fork servers, by whether their workers are offline.
        self._servers: dict[bool, ForkServer] = {}
        self._envs = ProcessEnvs(ledger, run, workspaces, self._command)
        # A candidate writes its results here and the baseline reads them. It vanishes with the last process.
        self._results = os.memfd_create("kernelhone-results")

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
        os.close(self._results)
        self._envs.close()

    @property
    def protection(self) -> str:
        """How the workload's writes are kept from the user's files."""
        return DESCRIPTIONS[self._envs.copy_on_write.method]

    def trace(self, eager: bool = False, finds_fusions: bool = False) -> Outcome:
        names_sites = bool(self.settings.site)
        job: dict[str, Any] = {"mode": "trace", "names_sites": names_sites, "finds_fusions": finds_fusions}
        job |= {"watches_torch": names_sites or finds_fusions, "stop_after_s": self._stop_after_s}
        outcome = self._run(lambda: self._envs.open({}, confined=False), self._command, job, _EAGER if eager else {})
        self._was_stopped = outcome.was_stopped
        return outcome

    def let_the_workload_finish(self) -> None:
        self._stop_after_s = 0

    def pin(self, name: str, package: InstalledPackage) -> None:
        self._of_run.packages[name] = packages.pin(self.base, name, Path(package.path), package.release)
        Manifest(self.base).record()
        if (self._ledger.folder / "run.json").exists():
            self._ledger.save_run(self._of_run)
        self._envs.copy_on_write.follow_the_base()

    def capture(self, marked: Instrumented, confined: bool) -> Outcome:
        def open_env() -> ProcessEnv:
            # The folder itself stays, since running workers have it mounted.
            for earlier in self._work.glob("captures/*"):
                remove_tree(earlier)
            return self._envs.open(marked.sources, confined, captures=True)

        job = self._capture_job(marked, None) | {"stop_after_s": self._stop_after_s if self._was_stopped else 0}
        outcome = self._run(open_env, self._command, job, _EAGER)
        atomic.write(self._summaries, _CAPTURE_REPORTS.dump_json(outcome.captures))
        return outcome

    def captured(self) -> list[Captures]:
        try:
            return _CAPTURE_REPORTS.validate_json(self._summaries.read_bytes())
        except (OSError, ValidationError):
            return []

    def summarize(self, marked: Instrumented, wanted: dict[str, list[int]] | None = None) -> Outcome:
        open_env = functools.partial(self._envs.open, marked.sources, captures=bool(wanted), patch=marked.patch)
        job = self._capture_job(marked, wanted or {})
        for report in self.captured() if self._last_step else ():
            job["last_calls"][report.process] = {
                site_id: calls.count for site_id, calls in report.sites.items() if site_id in marked.site_ids
            }
        return self._run(open_env, self._command, job, _EAGER)

    @property
    def _last_step(self) -> int:
        """The step after which the workload is stopped, or 0 if it ends by itself."""
        profile = self._of_run.profile
        return profile.clock.steps if profile and profile.clock.is_stopped else 0

    def _capture_job(self, marked: Instrumented, wanted: dict[str, list[int]] | None) -> dict[str, Any]:
        limit_bytes = self.settings.capture_limit_gb * 2**30
        return {
            "mode": "capture",
            "launch_sites": marked.launch_sites,
            "capture_limit_bytes": limit_bytes,
            "other_calls_bytes": min(_OTHER_CALLS_BYTES, limit_bytes / 4) / max(1, len(marked.site_ids)),
            "wanted": wanted,
            "stop_after_s": 0,
            "last_calls": {},
        }

    def run_workload(self, sources: Sources) -> Outcome:
        return self._run(
            lambda: self._envs.open(sources), self._command, {"mode": "plain", "last_step": self._last_step}, {}
        )

    def check(self, command: list[str], sources: Sources) -> Outcome:
        parsed = Command.parse(command, self._repo / self._cwd)
        return self._run(lambda: self._envs.open(sources), parsed, {"mode": "plain"}, {})

    def _run(
        self, open_env: Callable[[], ProcessEnv], command: Command, job: dict[str, Any], variables: dict[str, str]
    ) -> Outcome:
        """Runs a command, and again for as long as its failure shows what else its workspace needs."""
        for _ in range(1 + _MAX_RERUNS):
            outcome, refusals = self._observe(open_env(), command, job, variables)
            if not (outcome.failure and self._envs.copy_on_write.learn_from_failure(outcome.output_tail, refusals)):
                break
        return outcome

    def prepare(self, interpreter: Interpreter) -> None:
        self._envs.learn(interpreter)
        # Triton reads TRITON_INTERPRET on import, so workers that compile and those that interpret need a server each.
        for offline in (False, True) if interpreter.interpreted else (False,):
            if offline in self._servers and not self._servers[offline].alive:
                self._servers.pop(offline).close()
            if offline not in self._servers:
                self._servers[offline] = ForkServer(functools.partial(self._start_server, interpreter, offline))

    def _start_server(self, interpreter: Interpreter, offline: bool, control: int) -> Process:
        job = {"mode": "serve", "control": control, "offline": offline, "workspace": str(self._workspaces.base)}
        job |= interpreter.model_dump(include={"interpreted", "preload", "slow_imports"})
        job["really_written"] = [str(path) for path in self._envs.really_written]
        command, scratch = self._serving(interpreter, "main"), self._envs.scratch()
        environment = self._envs.environment(job, command.variables | {"TMPDIR": str(scratch)})
        return Process(command.words, scratch, environment, (control,))

    def _serving(self, interpreter: Interpreter, entry: str) -> Command:
        def placed(text: str) -> str:
            return text.replace("{workspace}", str(self._repo))

        variables = {name: placed(value) for name, value in interpreter.environment.items()}
        paths = [placed(path) for path in interpreter.path if "{workspace}" not in path or "-packages" in path]
        program = f"import sys; sys.path[:] = {paths!r}; import _kernelhone.serve as serve; serve.{entry}()"
        variables = _NO_SPINNING | self._command.variables | variables | _EAGER
        return Command([placed(interpreter.executable), "-c", program], variables)

    def worker(self, interpreter: Interpreter, roots: list[Symbol], sources: Sources, offline: bool = False) -> Worker:
        def connect() -> Connection:
            self.prepare(interpreter)
            env = self._envs.open(sources)
            setup = _worker_setup(interpreter, roots, env) | {
                "policy": env.policy.document(),
                "variables": env.variables,
            }
            return Connection(*self._servers[offline].fork(setup, self._results), env.remove)

        return Worker(connect, self._worker_limits, has_gpu=not interpreter.interpreted)

    def inspect(self, interpreter: Interpreter, roots: list[Symbol], sources: Sources, how: Inspection) -> Outcome:
        if not (tool := _find_tool(how.tool[0])):
            return Outcome(failure=f"{how.tool[0]} is not installed")
        serving, env = self._serving(interpreter, "once"), self._envs.open(sources)
        job = _worker_setup(interpreter, roots, env) | {"mode": "serve", "interpreted": False, "offline": False}
        if how.ask == "run_profiled":
            # Counters are reported by line, so each kernel must be compiled where it now stands.
            job["moved_lines"] = {}
        job |= {"ask": how.ask, "calls": [call.model_dump(mode="json") for call in how.calls]}
        command = Command([tool, *how.tool[1:], *serving.words], serving.variables | how.variables)
        with gpu_lock.used():
            return self._observe(env, command, job, {}, self._worker_limits)[0]

    def variant(self, sources: Sources, stale: Sequence[Symbol] = ()) -> str:
        folder = Path(tempfile.mkdtemp(dir=self._workspaces.variants))
        write(folder, sources)
        folder.with_suffix(".json").write_bytes(to_json(stale))
        return str(folder)

    def time_pairs(self, baseline: Sources, candidate: Sources, pairing: Pairing) -> list[tuple[TimedRun, TimedRun]]:
        pairs = [[candidate, baseline] if first else [baseline, candidate] for first in pairing.candidate_first]
        order = [sources for pair in pairs for sources in pair]
        groups = [order] if pairing.take_turns else [[sources] for sources in order]
        runs = [run for group in groups for run in self._time(group, pairing, candidate)]
        timed = zip(pairing.candidate_first, runs[::2], runs[1::2], strict=True)
        return [(second, first) if swapped else (first, second) for swapped, first, second in timed]

    def _time(self, group: list[Sources], pairing: Pairing, candidate: Sources) -> list[TimedRun]:
        with contextlib.ExitStack() as stack:
            sides, processes, scratches = [], [], []
            stack.callback(self._envs.copy_on_write.remove_temporary_files)
            if pairing.mode == "metric" or pairing.ranks > 1:
                # Such a run is never held up for its turn.
                stack.enter_context(gpu_lock.held(drained=True))
            for sources in group:
                env = self._envs.open(sources, patch=pairing.patch if sources is candidate else None)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                # By way of a descriptor, since a socket's path may have only 107 bytes.
                stack.callback(os.close, folder := os.open(env.scratch, os.O_PATH))
                listener.bind(f"/proc/self/fd/{folder}/clock")
                listener.listen()
                job = {"mode": "timed_run", "clock": pairing.mode, "stops": pairing.stops, "last_step": self._last_step}
                job["counts_compilation"] = pairing.counts_compilation
                scratches.append(env.scratch)
                processes.append(stack.enter_context(self._running(env, self._command, job, {})))
                sides.append(Side(listener, processes[-1], self._workload_limits, pairing))
                stack.callback(sides[-1].close)
            take_turns(sides)
            return [
                TimedRun(
                    turns=side.turns,
                    output=process.output.text(),
                    failure=""
                    if self._last_step and _stopped_at(scratch)
                    else side.failure or _failure(process, quote=True),
                )
                for side, process, scratch in zip(sides, processes, scratches, strict=True)
            ]

    def _observe(
        self,
        env: ProcessEnv,
        command: Command,
        job: dict[str, Any],
        variables: dict[str, str],
        limits: Limits | None = None,
    ) -> tuple[Outcome, list[Refusal]]:
        start = time.monotonic()

        # Of what a candidate's process leaves behind, only the summaries of its calls are opened.
        is_baseline = job["mode"] == "trace" or (job["mode"] == "capture" and job["wanted"] is None)

        def has_outstayed_its_stop() -> bool:
            return time.time() - (_stopped_at(env.scratch) or math.inf) > _STOPPING_S

        def reports(kind: str) -> list[bytes]:
            files = env.scratch.glob(f"{kind}-*.json") if is_baseline else []
            return [file.read_bytes() for file in sorted(files)]

        with self._running(env, command, job, variables) as process, gpu_leases.served(env.scratch):
            try:
                process.wait(limits or self._workload_limits, has_outstayed_its_stop)
                failure = (
                    ""
                    if (is_baseline or self._last_step) and _stopped_at(env.scratch)
                    else _failure(process, quote=False)
                )
            except WorkerLostError as error:
                self._check_server_was_ready(env, process, str(error))
                failure = str(error)
            except cancel.OutOfTime:
                self._check_server_was_ready(env, process, OUT_OF_TIME)
                raise
            self._has_run = True
            process.kill()
            self._envs.copy_on_write.remove_temporary_files()
            refusals = read_refusals(env.scratch)
            outcome = Outcome(
                failure=failure,
                refused=str(refusals[-1].path) if refusals else "",
                unsupported="".join(json.loads(report)["why"] for report in reports("unsupported")[:1]),
                output=process.output.text(),
                output_tail=process.output.last_lines(40).replace(str(env.workspace), str(self._repo)),
                wall_s=time.monotonic() - start,
                peak_host_bytes=process.peak_bytes,
                isolated=env.policy.isolated,
                hooked=bool(reports("start")),
                was_stopped=bool(_stopped_at(env.scratch)),
                traces=[Trace.model_validate_json(report) for report in reports("trace")],
                captures=_capture_reports(env.scratch) if job["mode"] == "capture" else [],
            )
            return outcome, refusals

    def _check_server_was_ready(self, env: ProcessEnv, process: Process, ending: str) -> None:
        """Blames `ready` if the workload's first run was ended while it still waited for its server."""
        if not self._has_run and (not_ready := env.scratch / "not-ready").exists():
            seen = [f"| {line}" for line in process.output.last_lines(5).splitlines()]
            raise InputError(
                f"the server never became ready: {not_ready.read_text(errors='replace')}, and {ending}",
                "\n".join([*seen, "Check --ready. If it is slow to start, raise --budget or `workload_timeout`."]),
            )

    @contextlib.contextmanager
    def _running(
        self, env: ProcessEnv, command: Command, job: dict[str, Any], more: dict[str, str]
    ) -> Iterator[Process]:
        profile = self._of_run.profile
        is_eager = bool(profile and not all(site.kernels for site in profile.sites))
        job = {"watches_torch": is_eager and job["mode"] == "timed_run", "moved_lines": env.moved_lines} | job
        cwd, job = env.policy.cwd, job | {"workspace": str(env.workspace), "out": str(env.scratch)}
        variables = self._command.variables | command.variables | more | env.variables | {"PWD": str(cwd)}
        environment = self._envs.environment(job, variables, confined=env.policy.isolated)
        words = env.command(command.words_in(self._repo, self._repo / self._cwd, env.workspace))
        try:
            process = Process(words, env.folder, environment)
        except OSError as error:
            raise InputError(f"cannot start {command.words[0]}: {error.strerror}") from None
        try:
            yield process
        finally:
            process.kill()
            env.remove()


def _stopped_at(scratch: Path) -> float | None:
    """When the first of a workload's processes was stopped by us. Its other ranks may then fail, which is no fault."""
    return min((report.lstat().st_mtime for report in scratch.glob("stopped-*.json")), default=None)


def _capture_reports(folder: Path) -> list[Captures]:
    """The processes' reports, in the order in which they started. One that is not a small, valid file is left out."""
    found, left_bytes = [], _MAX_REPORT_BYTES
    for file in sorted(folder.glob("capture-*.json"), key=lambda file: (len(file.name), file.name)):
        with contextlib.suppress(OSError, ValidationError):
            if stat.S_ISREG((status := file.lstat()).st_mode) and status.st_size <= left_bytes:
                left_bytes -= status.st_size
                found.append(Captures.model_validate_json(file.read_bytes()))
    return sorted(found, key=lambda report: report.process)


def _worker_setup(interpreter: Interpreter, roots: list[Symbol], env: ProcessEnv) -> dict[str, Any]:
    def placed(text: str) -> str:
        return text.replace("{workspace}", str(env.workspace))

    return {
        "workspace": str(env.workspace),
        "moved_lines": env.moved_lines,
        "modules": interpreter.modules,
        "main_package": interpreter.main_package,
        "roots": [root.model_dump() for root in roots],
        "path": [placed(entry) for entry in interpreter.path],
        "argv": [placed(word) for word in interpreter.argv],
        "cwd": placed(interpreter.cwd),
    }


def _find_tool(name: str) -> str | None:
    toolkit = os.path.join(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit)


def _failure(process: Process, quote: bool) -> str:
    status = process.status
    if not status:
        return ""
    cause = f"it exited with status {status}" if status > 0 else f"it was killed by signal {-status}"
    return f"{cause}: {process.output.last_lines(1)}" if quote else cause
