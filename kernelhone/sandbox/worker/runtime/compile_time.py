"""Tracks the time spent on compilation and autotuning, which does not count as the workload's own."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import imports
from ..triton_compat import launch_hook


def recording_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def synchronize() -> None:
    if torch.cuda.is_initialized() and not recording_graph():
        torch.cuda.synchronize()


def hold_stream() -> None:
    """Keeps the current stream busy for some 20 ms, while the host and other streams run ahead."""
    if torch.cuda.is_initialized() and not recording_graph():
        torch.cuda._sleep(40_000_000)


def before_gpu_timers(notify: Callable[[], None]) -> None:
    """Calls `notify` whenever a CUDA event for timing is made, as every autotuner does just before it measures."""
    make = torch.cuda.Event.__new__

    def new(cls: Any, enable_timing: bool = False, *args: Any, **kwargs: Any) -> Any:
        if enable_timing:
            notify()
        return make(cls, enable_timing, *args, **kwargs)

    launch_hook.hide_from_dynamo(new)
    event_class: Any = torch.cuda.Event
    event_class.__new__ = staticmethod(new)


class Pauses:
    """The intervals spent compiling or autotuning, in nanoseconds since the epoch, as torch's profiler reports time."""

    def __init__(self) -> None:
        self.intervals: list[tuple[int, int]] = []
        self.torch_compiled = False
        self._depth = 0
        self._began_ns = 0

    def install(self) -> None:
        launch_hook.around_compiler_and_autotuner(self.pause)
        imports.after_import("torch._dynamo.callback", self._watch_dynamo)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        finally:
            self._end()

    def restart(self) -> None:
        """Makes a pause that is under way count from now."""
        self._began_ns = time.time_ns()

    def total_s(self) -> float:
        return sum(end - start for start, end in self.intervals) / 1e9

    def _watch_dynamo(self) -> None:
        def began(*_: object) -> None:
            self.torch_compiled = True
            self._begin()

        callbacks = sys.modules["torch._dynamo.callback"].callback_handler
        callbacks.register_start_callback(began)
        callbacks.register_end_callback(self._end)

    def _begin(self) -> None:
        self._depth += 1
        if self._depth == 1:
            synchronize()
            self._began_ns = time.time_ns()

    def _end(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            synchronize()
            self.intervals.append((self._began_ns, time.time_ns()))
