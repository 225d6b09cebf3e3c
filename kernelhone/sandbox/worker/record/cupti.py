"""Reads from CUPTI every kernel that the GPU ran, including those of libraries, Inductor and graph replays."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Event(NamedTuple):
    """One kernel or copy. `queued_ns` is when the host had finished asking for it."""

    start_ns: int
    duration_ns: int
    name: str
    queued_ns: int


def _profiler() -> Any:
    return torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)


def _events_of(profiler: Any) -> list[Event]:
    events, gpu = profiler.kineto_results.events(), torch._C._autograd.DeviceType.CUDA
    queued = {event.correlation_id(): event.end_ns() for event in events if event.device_type() != gpu}
    return sorted(
        Event(event.start_ns(), event.duration_ns(), event.name(), queued.get(event.correlation_id(), event.start_ns()))
        for event in events
        if event.device_type() == gpu
    )


def kernel_times(invoke: Callable[[], Any]) -> dict[str, float]:
    """The microseconds that each kernel takes in one call."""
    torch.cuda.synchronize()
    with _profiler() as profiler:
        invoke()
    times: dict[str, float] = defaultdict(float)
    for event in _events_of(profiler):
        times[event.name] += event.duration_ns / 1e3
    return times


class Timeline:
    def __init__(self) -> None:
        self._profiler: Any = None
        self._events: list[Event] = []
        self._started = False

    def start(self) -> None:
        # The profiler must be stopped on the thread that started it, and the exit hook runs on the main one.
        if self._started or threading.current_thread() is not threading.main_thread():
            return
        self._started = True
        if torch._C._autograd._profiler_enabled():
            return
        self._profiler = _profiler()
        self._profiler.__enter__()
        self._yield_to_users_profiler()

    def _yield_to_users_profiler(self) -> None:
        profiler_class: Any = torch.autograd.profiler.profile
        prepare = profiler_class._prepare_trace

        def stop_ours_first(profiler: Any) -> None:
            self.stop()
            prepare(profiler)

        profiler_class._prepare_trace = stop_ours_first

    def stop(self) -> list[Event]:
        if profiler := self._profiler:
            self._profiler = None
            profiler.__exit__(None, None, None)
            self._events = _events_of(profiler)
        return self._events


def summarize(events: list[Event], pauses: list[tuple[int, int]], names: set[str]) -> dict[str, Any]:
    """Sums each kernel's time, and the GPU's busy and idle time, from the repository's first kernel to its last.

    The GPU counts as idle only while it waits for this host, and not while another process has its turn.
    """
    starts = [start for start, _ in pauses]

    def paused(start_ns: int, end_ns: int) -> bool:
        latest = bisect.bisect_right(starts, end_ns) - 1
        return latest >= 0 and pauses[latest][1] >= start_ns

    events = [event for event in events if not paused(event.start_ns, event.start_ns)]
    indices = [index for index, event in enumerate(events) if event.name in names]
    # Under torch.compile no launch is seen, and all that runs after compiling is taken.
    compiled = [index for index, event in enumerate(events) if pauses and event.start_ns > pauses[0][1]]
    indices = indices or compiled
    events = events[indices[0] : indices[-1] + 1] if indices else events
    times: dict[str, dict[str, float]] = {}
    for event in events:
        entry = times.setdefault(event.name, {"count": 0, "time_us": 0.0})
        entry["count"] += 1
        entry["time_us"] += event.duration_ns / 1e3
    # The first half holds start-up: lazy initialisation of libraries, and the allocator finding its size.
    busy_ns = idle_ns = reached_ns = 0
    for event, following in itertools.pairwise(events[len(events) // 2 :]):
        end_ns = event.start_ns + event.duration_ns
        busy_ns += max(0, end_ns - max(event.start_ns, reached_ns))
        reached_ns = max(reached_ns, end_ns)
        if not paused(reached_ns, following.start_ns):
            idle_ns += max(0, min(following.start_ns, following.queued_ns) - reached_ns)
    return {"device_times": times, "busy_us": busy_ns / 1e3, "idle_us": idle_ns / 1e3}
