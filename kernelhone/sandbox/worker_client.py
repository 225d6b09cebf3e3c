"""The orchestrator's handle on one worker."""

import contextlib
import json
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from kernelhone import cancel, storage
from kernelhone.errors import CodeError, CompileError, SandboxError, UncheckableError, WorkerLostError
from kernelhone.evidence import Device
from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.process.output import Output
from kernelhone.sandbox.process.processes import POLL_S, Limits, signal_group
from kernelhone.sandbox.protocol import (
    Call,
    Comparison,
    Compilation,
    Cost,
    DryRunResult,
    Expectation,
    Fault,
    Gpu,
    HostRun,
    LibraryUse,
    ObservedInputs,
    OperationTime,
    PlannedBuild,
    Repeated,
    Replayed,
    Results,
    Sketches,
    SourceSpan,
    Times,
)

_Reply = TypeVar("_Reply")
_ERRORS = {"code": CodeError, "compile": CompileError, "uncheckable": UncheckableError, "lost": WorkerLostError}
_DRY_RUNS = ("compile", "sketch", "progress", "added_axes", "host_runs", "choices")
_HOST_ONLY = (
    *_DRY_RUNS,
    "launches_on_cpu",
    "planned_builds",
    "doubtful_gpus",
    "faults_on",
    "graph_break",
    "sources",
    "release",
)
_SHARE_OF_ONE_KERNEL = 1 / 6


def error_for(fault: Fault) -> SandboxError:
    error = _ERRORS[fault.kind](fault.message)
    error.exception = fault.exception
    return error


@dataclass(frozen=True)
class Connection:
    pid: int
    channel: socket.socket
    output: Output
    clean_up: Callable[[], None]


class Worker:
    """Sends requests to `worker.service.Service`. The process starts on the first request, and again if it is lost."""

    def __init__(self, connect: Callable[[], Connection], limits: Limits, has_gpu: bool) -> None:
        self._connect = connect
        self._limits = limits
        self._has_gpu = has_gpu
        self._connection: Connection | None = None

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            signal_group(connection.pid, signal.SIGKILL)
            connection.channel.close()
            connection.clean_up()

    def device(self) -> Device:
        # This starts the process before the GPU's lock is taken.
        self.sources()
        with gpu_lock.held() if self._has_gpu else contextlib.nullcontext():
            return self._request(Device, "device")

    def differing_globals(self, call: Call) -> list[str]:
        """The module-level names whose values after a plain import are not those that the workload had."""
        return self._request(list[str], "differing_globals", call=call)

    def stale_outputs(self, call: Call) -> list[int]:
        """The indices of the captured tensors that already hold what the call writes to them."""
        return self._request(list[int], "stale_outputs", call=call)

    def observed_inputs(self, call: Call) -> ObservedInputs:
        return self._request(ObservedInputs, "observed_inputs", call=call)

    def ignored(self, call: Call) -> list[tuple[int, list[tuple[int, int]]]]:
        """Guesses at the parts of float tensors that the call ignores: a tensor's index, and ranges of its elements."""
        return self._request(list[tuple[int, list[tuple[int, int]]]], "ignored", call=call)

    def sketches(self, call: Call, poison: int = 0) -> Sketches:
        """Sketches what the call gives when it is replayed alone. `poison`, 0 or 1, fills newly allocated memory."""
        return self._request(Sketches, "sketches", call=call, poison=poison)

    def disagreement(self, call: Call) -> str:
        """Why the call's reference cannot be its oracle, if it cannot."""
        return self._request(str, "disagreement", call=call)

    def compile(
        self,
        jobs: list[tuple[Call, str | None]],
        describe: bool = False,
        sass: bool = False,
        meta: bool = False,
        settled: bool = False,
        within_s: float | None = None,
    ) -> list[Compilation]:
        """Compiles the launches of each job, which is a call and the variant to compile it under.

        `meta` uses tensors that have sizes and no memory. `settled` makes an autotuner that has chosen compile only
        what a check would launch. A kernel that takes over `within_s` is given up, so that it costs the others little,
        and no more are started after that long.
        """
        documents = [{"call": call, "variant": variant} for call, variant in jobs]
        options = {"describe": describe, "sass": sass, "meta": meta, "settled": settled}
        limits = self._compile_limits() | {"limit_s": within_s}
        return self._request(
            list[Compilation], "compile", jobs=documents, is_hurried=bool(within_s), **limits, **options
        )

    def _compile_limits(self) -> dict[str, float | None]:
        return {
            # Each core takes a fork and an assembler, which count against the limit on processes.
            "max_cores": max(1, self._limits.processes // 4),
            "limit_s": self._limits.time_s * _SHARE_OF_ONE_KERNEL,
        }

    def planned_builds(self, calls: list[Call], gpus: list[Gpu]) -> list[PlannedBuild]:
        """What those GPUs would compile for the calls. Nothing is compiled."""
        return self._request(list[PlannedBuild], "planned_builds", calls=calls, gpus=gpus, **self._compile_limits())

    def doubtful_gpus(self, calls: list[Call], gpus: list[Gpu], unchanged: list[str]) -> list[Gpu]:
        """The GPUs on which a call may fail. Builds whose keys are in `unchanged` are skipped."""
        limits = self._compile_limits()
        return self._request(list[Gpu], "doubtful_gpus", calls=calls, gpus=gpus, unchanged=unchanged, **limits)

    def faults_on(self, gpu: Gpu, calls: list[Call]) -> list[Fault | None]:
        """How each call would fail on that GPU. The repository's code may remember it, so close the worker after."""
        return self._request(list[Fault | None], "faults_on", calls=calls, gpu=gpu, **self._compile_limits())

    def sketch(
        self, calls: list[Call], watched: Sequence[SourceSpan] = (), asks_compiler: bool = False, is_brief: bool = False
    ) -> list[DryRunResult]:
        """Runs the calls' host code without their kernels.

        If `asks_compiler` is set, a stretch of a kernel or of its helpers counts as reached only if it is compiled.
        If `is_brief` is set, a call ends with a fault after a few hundred launches.
        """
        return self._request(
            list[DryRunResult], "sketch", calls=calls, watched=watched, asks_compiler=asks_compiler, is_brief=is_brief
        )

    def progress(self, accepted: Call, calls: list[Call]) -> list[int]:
        """How far each call's host code gets on the path of the `accepted` one."""
        return self._request(list[int], "progress", accepted=accepted, calls=calls)

    def added_axes(self, call: Call) -> dict[int, int]:
        """The input tensors that the host code gives one more axis, each with that axis."""
        return self._request(dict[int, int], "added_axes", call=call)

    def choices(self, call: Call) -> list[set[str]]:
        """For each of the call's launches, a digest of what it would be under each configuration of its autotuner."""
        return self._request(list[set[str]], "choices", call=call)

    def launches_on_cpu(self, call: Call) -> tuple[int, bool]:
        """How many launches the call's host code makes if its tensors are on the CPU, and whether it then fails."""
        return self._request(tuple[int, bool], "launches_on_cpu", call=call)

    def host_runs(self, call: Call, variants: list[str | None]) -> list[HostRun]:
        """Runs the call's host code under each variant. None is the worker's own source, whose frames are recorded."""
        return self._request(list[HostRun], "host_runs", call=call, variants=variants)

    def graph_break(self, call: Call, dynamic: bool) -> str:
        """Why `torch.compile(fullgraph=True)` cannot trace the call, if it cannot."""
        return self._request(str, "graph_break", call=call, dynamic=dynamic)

    def expect(self, call: Call, input_band_bytes: int | None = None) -> Expectation:
        """Runs the baseline's call, and keeps its results for `compare`.

        A call that may be no valid one gets `input_band_bytes` of poison after each input, and runs on both poisons at
        once. Otherwise the second run waits until a candidate differs.
        """
        return self._request(Expectation, "expect", call=call, input_band_bytes=input_band_bytes)

    def run(self, call: Call, watched: Sequence[SourceSpan] = (), variant: str | None = None) -> Replayed:
        """Runs the call and puts its results in shared memory. The reply says which of the `watched` stretches ran."""
        return self._request(Replayed, "run", call=call, watched=watched, variant=variant)

    def run_as_timed(self, call: Call) -> Replayed:
        return self._request(Replayed, "run_as_timed", call=call)

    def compare(self, results: Results, policy: str, budget: float) -> Comparison:
        """Compares another worker's results with those of this worker's last `expect`."""
        return self._request(Comparison, "compare", results=results, policy=policy, budget=budget)

    def repeat(self, call: Call, patient: bool = False) -> Repeated:
        return self._request(Repeated, "repeat", call=call, patient=patient)

    def warm_up(self, call: Call, variant: str | None = None, keeps_choices: bool = False) -> Times:
        """Autotuners choose anew for the call, unless `keeps_choices` makes them take their latest choices."""
        return self._request(Times, "warm_up", call=call, variant=variant, keeps_choices=keeps_choices)

    def time(self, call: Call, calls: int, lead_us: float, variant: str | None = None) -> Times:
        start = time.perf_counter()
        times = self._request(Times, "time", call=call, variant=variant, calls=calls, lead_us=lead_us)
        return times.model_copy(update={"elapsed_s": time.perf_counter() - start})

    def operations(self, call: Call, with_shapes: bool = False) -> dict[str, int]:
        return self._request(dict[str, int], "operations", call=call, with_shapes=with_shapes)

    def library_use(self, call: Call, times: bool = False) -> LibraryUse:
        with gpu_lock.held() if times else contextlib.nullcontext():
            return self._request(LibraryUse, "library_use", call=call, times=times)

    def cost(self, call: Call) -> Cost:
        with gpu_lock.held():
            return self._request(Cost, "cost", call=call)

    def operation_times(self, call: Call) -> list[OperationTime]:
        with gpu_lock.held():
            return self._request(list[OperationTime], "operation_times", call=call)

    def peak_bytes(self, call: Call, variant: str | None = None) -> int:
        """The most memory that the call holds at once, beyond its inputs."""
        return self._request(int, "peak_bytes", call=call, variant=variant)

    def turn_on_torch_compile(self) -> None:
        """Workers run with torch.compile off. Ask this before the repository's code is loaded."""
        self._request(dict[str, str], "turn_on_torch_compile")

    def stolen_share(self) -> float:
        """The share of the GPU's time that other processes take just now."""
        with gpu_lock.held():
            return self._request(float, "stolen_share")

    def sources(self) -> dict[str, str]:
        """The SHA-256 of each of the repository's files that this worker has loaded."""
        return self._request(dict[str, str], "sources")

    def release(self) -> None:
        """Frees the worker's GPU memory."""
        if self._connection:
            self._request(dict[str, str], "release")

    def _request(self, reply_type: type[_Reply], name: str, **arguments: Any) -> _Reply:
        cancel.check()
        try:
            with gpu_lock.used() if self._has_gpu and name not in _HOST_ONLY else contextlib.nullcontext():
                connection = self._connection = self._connection or self._connect()
                answer = self._exchange(connection, to_json({"ask": name, **arguments}))
            storage.check_output(answer.decode(errors="replace") if b'"fault": {' in answer else "")
            if "fault" in (reply := json.loads(answer)):
                raise error_for(Fault.model_validate(reply["fault"]))
            return TypeAdapter(reply_type).validate_python(reply["value"])
        except (cancel.Cancelled, cancel.OutOfTime):
            # Its answer to this request would be taken for the answer to the next.
            self.close()
            raise
        except WorkerLostError as error:
            self.close()
            storage.check_output(str(error))
            raise
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            self.close()
            storage.check_output(str(error))
            raise WorkerLostError(f"its worker gave no usable answer: {str(error).splitlines()[0]}") from error

    def _exchange(self, connection: Connection, request: bytes) -> bytes:
        channel, reply, start = connection.channel, bytearray(), time.monotonic()
        signal_group(connection.pid, signal.SIGCONT)
        channel.settimeout(self._limits.time_s)
        channel.sendall(request + b"\n")
        channel.settimeout(POLL_S)
        while not reply.endswith(b"\n"):
            try:
                if not (piece := channel.recv(1 << 20)):
                    raise WorkerLostError(f"its worker died: {_cause_of_death(connection.output)}")
                reply += piece
            except TimeoutError:
                self._limits.enforce(connection.pid, time.monotonic() - start)
        # Between requests it can neither slow another worker down nor touch the results that it has handed over.
        signal_group(connection.pid, signal.SIGSTOP)
        return bytes(reply)


def _cause_of_death(output: Output) -> str:
    lines = output.last_lines(200).splitlines()
    fatal = [line for line in lines if line.startswith("Fatal Python error")]
    return (fatal or lines or ["it left no message"])[-1]
