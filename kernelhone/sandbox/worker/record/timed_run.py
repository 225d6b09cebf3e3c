"""A timed run of the workload. It stops at agreed points, so that the orchestrator can give out turns and time them."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

from .. import job
from ..runtime.compile_time import Pauses, before_gpu_timers, recording_graph, synchronize
from ..triton_compat import launch_hook, quick_autotuning
from . import stopping

_BENCH_S = 0.1
_pauses = Pauses()


class Turns:
    """This process's side of the turns that `paired_runs` hands out."""

    def __init__(self) -> None:
        self.steps = 0
        self.launches = 0
        self.stops = set(job.JOB["stops"])
        self.escaped: set[str] = set()
        self.seen: set[Any] = set()
        self.connection: socket.socket | None = None
        self._paused_s = 0.0
        self._left = False

    def stop(self, kind: str, **figures: Any) -> None:
        """Reports the turn that ends here, and waits for the next."""
        synchronize()
        paused_s = _pauses.total_s()
        message = {"kind": kind, "steps": self.steps, "compile_s": paused_s - self._paused_s, **figures}
        self._paused_s = paused_s
        assert self.connection
        self.connection.sendall(json.dumps(message).encode() + b"\n")
        self.connection.recv(1)
        _pauses.restart()

    def arrive(self) -> None:
        """Marks the end of start-up. All the runs start up at once, and take turns from here on."""
        if self.connection is None and not recording_graph():
            self.connection = socket.socket(socket.AF_UNIX)
            folder = os.open(job.JOB["out"], os.O_PATH)
            self.connection.connect(f"/proc/self/fd/{folder}/clock")
            os.close(folder)
            job.at_exit(self.leave)
            self.stop("arrived")

    def leave(self) -> None:
        if not self._left:
            self._left = True
            self.stop("left", escaped=sorted(self.escaped))


_current = job.per_process(Turns)


def _first_step_is_start_up() -> bool:
    """A loop's first step loads libraries and is not timed, so the runs take it together unless it autotunes."""
    return job.JOB["clock"] == "steps" and not torch.backends.cudnn.benchmark


def step(mark: int) -> None:
    if torch.compiler.is_compiling() or recording_graph():
        return
    if job.JOB["clock"] != "metric":
        turns = _current()
        if turns.steps or not _first_step_is_start_up():
            turns.arrive()
        turns.steps += 1
        if turns.steps in turns.stops:
            turns.stop("step")
    stopping.count_step()


def _note_launch(function: Any) -> None:
    turns = _current()
    turns.launches += 1
    if (code := function.__code__) not in turns.seen:
        turns.seen.add(code)
        if not (turns.steps == 1 and _first_step_is_start_up()):
            turns.arrive()
        if file := job.in_checkout(code.co_filename):
            turns.escaped.add(file)


def _launch(launch: launch_hook.PendingLaunch) -> Any:
    _note_launch(launch.function)
    return launch.run()


def _wall_s(call: Callable[[], Any], calls: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls


def _timed_bench(bench: Callable[..., Any], replays_graph: bool) -> Callable[..., Any]:
    def measure(fn: Callable[[], Any], gradients: Any) -> float:
        if replays_graph:
            return float(bench(fn, grad_to_none=gradients, return_mode="median")) / 1e3
        # As in `do_bench`, a large write empties the L2 before each call. Its own time is taken off.
        filler = torch.empty(64 << 20, dtype=torch.int32, device="cuda")

        def call() -> None:
            for tensor in gradients or ():
                tensor.grad = None
            filler.zero_()
            fn()

        calls = max(3, int(_BENCH_S / _wall_s(call, 3)))
        return max(1e-7, _wall_s(call, calls) - _wall_s(filler.zero_, min(calls, 200)))

    def timed(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if launch_hook.is_tuning():
            return bench(fn, *args, **kwargs)
        turns = _current()
        turns.arrive()
        before = turns.launches
        result = bench(fn, *args, **kwargs)
        if turns.launches > before or _pauses.torch_compiled:
            turns.stop("warmed")
            turns.stop("calls", call_s=measure(fn, kwargs.get("grad_to_none")))
        return result

    return timed


def install() -> None:
    if job.JOB["clock"] == "metric":
        return
    if not job.JOB["counts_compilation"]:
        quick_autotuning.install()
    _pauses.install()
    before_gpu_timers(lambda: _current().arrive() if _current().steps else None)
    launch_hook.intercept_launches(_launch, note_kept=_note_launch)
    if job.JOB["clock"] == "calls":
        triton.testing.do_bench = _timed_bench(triton.testing.do_bench, replays_graph=False)
        triton.testing.do_bench_cudagraph = _timed_bench(triton.testing.do_bench_cudagraph, replays_graph=True)
