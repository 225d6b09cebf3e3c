"""Shortens a workload's autotuning, and leaves its choices as they would be.

The configurations are compiled on several threads, and one that is clearly behind the best is timed only briefly.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from . import compiler, launch_hook
from .patching import wrap

_MAX_THREADS = 8
_CLEARLY_BEHIND = 1.15


def _builds(tuner: Any, configs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Callable[[], Any]]:
    builds: dict[Hashable, Callable[[], Any]] = {}
    compiler.warm_up_compiler()
    with launch_hook.diverted(
        lambda launch: builds.update(compiler.missing_builds([launch.compiler()], unhooked=True))
    ):
        # A hook may change tensors, and so is left to the autotuner.
        for config in (config for config in configs if not config.pre_hook):
            with contextlib.suppress(Exception):
                tuner.fn.run(*args, **{**kwargs, **config.all_kwargs()})
    return list(builds.values())


def quick_timer() -> Callable[..., Any]:
    """A shorter `do_bench`. Triton's default takes 125 ms a configuration."""
    return functools.partial(triton.testing.do_bench, warmup=2, rep=10)


def _screened(tuner: Any, time_config: Callable[[], Any]) -> Any:
    """One configuration's quantiles, the median first. Those of any that may win come from the autotuner's timer."""
    full_timer = tuner.do_bench
    if full_timer is not triton.testing.do_bench:
        return time_config()
    if tuner._best_ms < math.inf:
        tuner.do_bench = quick_timer()
        try:
            times = time_config()
        finally:
            tuner.do_bench = full_timer
        if times[0] > _CLEARLY_BEHIND * tuner._best_ms:
            return times
    times = time_config()
    tuner._best_ms = min(tuner._best_ms, times[0])
    return times


def install() -> None:
    """Call this before `Pauses.install`, so that the compiling falls inside a pause."""

    @wrap(Autotuner, "prune_configs")
    def _(prune: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner._untimed_configs = configs = list(prune(tuner, *args, **kwargs))
        return configs

    @wrap(Autotuner, "_bench")
    def _(bench: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        if (configs := vars(tuner).pop("_untimed_configs", None)) or "_best_ms" not in vars(tuner):
            tuner._best_ms = math.inf
        if configs:
            # A configuration that fails here fails again in the autotuner, which knows what to do about it.
            with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
                for build in _builds(tuner, configs, args, kwargs):
                    pool.submit(build)
        return _screened(tuner, lambda: bench(tuner, *args, config=config, **kwargs))
