"""The capturing run. The orchestrator has decorated each site with `site`, and put a call of `step` in loops."""

from __future__ import annotations

import argparse
import functools
import inspect
import math
import time
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import job
from ..runtime.compile_time import before_gpu_timers, recording_graph
from ..runtime.pytree import SCALARS
from ..triton_compat import launch_hook, patching, quick_autotuning
from . import cuda_graphs, gpu_leases, seeds, stopping
from .site_recorder import SiteRecorder
from .summaries import Pace

_ENOUGH_STEPS = 8
_GLOBAL_DATA = (torch.Tensor, torch.nn.Module, argparse.Namespace, *SCALARS)


class Recorder:
    def __init__(self) -> None:
        self.steps: Counter[int] = Counter()
        self._sites: dict[str, SiteRecorder] = {}
        self._pace = Pace()
        self._calls: Counter[str] = Counter()
        self._began_s = 0.0
        may_stop = bool(job.JOB["stop_after_s"] or job.JOB["last_calls"])
        self._agreement = stopping.Agreement(self._has_seen_enough, may_stop)
        job.at_exit(self.finish)

    @property
    def _last_calls(self) -> dict[str, int]:
        """How often each site was called in a first run that was stopped. A later run makes those calls and no more."""
        return dict(job.JOB["last_calls"].get(str(seeds.process_number()), {}))

    def _has_seen_enough(self) -> bool:
        if job.JOB["last_calls"]:
            return bool(self._calls) and all(self._calls[site] >= count for site, count in self._last_calls.items())
        has_steps = max(self.steps.values(), default=0) >= _ENOUGH_STEPS
        return has_steps and bool(self._calls) and time.monotonic() - self._began_s > job.JOB["stop_after_s"]

    def step(self, mark: int) -> None:
        """A step is an event too, since the sites may be called only before the loop."""
        gpu_leases.renew("use")
        self._agreement.count()
        self.steps[mark] += 1

    def _before_call(self, site_id: str, number: int) -> None:
        self._began_s = self._began_s or time.monotonic()
        gpu_leases.renew("use")
        self._agreement.count()
        if number >= self._last_calls.get(site_id, math.inf):
            stopping.stop()
        self._calls[site_id] += 1

    def site(self, site_id: str) -> SiteRecorder:
        if site_id not in self._sites:
            self._sites[site_id] = SiteRecorder(site_id, self._pace, functools.partial(self._before_call, site_id))
        return self._sites[site_id]

    def finish(self) -> None:
        job.report(
            "capture",
            {
                "process": seeds.process_number(),
                "sites": {site_id: site.describe() for site_id, site in self._sites.items()},
                "failures": {site_id: site.failure for site_id, site in self._sites.items() if site.failure},
                "steps": self.steps,
                "overhead_s": self._pace.spent_s,
            },
        )


def _global_data(function: Any) -> dict[str, Any]:
    """The module-level data that the function reads, itself or through its module's other functions."""
    if not isinstance(function, types.FunctionType):
        return {}
    namespace, found = function.__globals__, {}
    pending = [function.__code__]
    visited: set[str] = set()
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        for name in set(code.co_names) & namespace.keys() - visited:
            visited.add(name)
            value = namespace[name]
            if isinstance(value, types.FunctionType) and inspect.unwrap(value).__globals__ is namespace:
                pending.append(inspect.unwrap(value).__code__)
            elif isinstance(value, _GLOBAL_DATA) and not name.startswith("__"):
                found[name] = value
    return dict(sorted(found.items()))


_current = job.per_process(Recorder)


def step(mark: int) -> None:
    if not recording_graph():
        _current().step(mark)


def site(site_id: str) -> Callable[[Any], Any]:
    return lambda root: _watch_autograd(site_id, root) if isinstance(root, type) else _watch_function(site_id, root)


def _watch_function(site_id: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = {"args": args, "kwargs": kwargs, "globals": _global_data(function)}
        return _current().site(site_id).watch(call, lambda: function(*args, **kwargs))

    return watched


def _watch_autograd(site_id: str, function_class: Any) -> Any:
    apply = function_class.apply.__func__

    def watched(cls: Any, *args: Any, **kwargs: Any) -> Any:
        call = {"args": args, "kwargs": kwargs, "globals": _global_data(inspect.unwrap(cls.forward))}
        return _current().site(site_id).watch(call, lambda: apply(cls, *args, **kwargs), has_backward=True)

    function_class.apply = classmethod(watched)
    return function_class


def _watch_launch(launch: launch_hook.PendingLaunch) -> Any:
    site_id = f"{job.relative(launch.function.__code__.co_filename)}:{launch.function.__qualname__}"
    if site_id in job.JOB["launch_sites"] and not launch.tuning:
        call = {"args": launch.args, "kwargs": launch.kwargs, "grid": launch.programs(), "globals": {}}
        return _current().site(site_id).watch(call, launch.run)
    return launch.run()


def install() -> None:
    launch_hook.intercept_launches(_watch_launch)
    cuda_graphs.install()
    if not patching.interpreting():
        quick_autotuning.install()
        before_gpu_timers(lambda: gpu_leases.renew("time"))
