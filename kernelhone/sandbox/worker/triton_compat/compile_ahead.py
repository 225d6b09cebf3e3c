"""Compiles an autotuner's configurations on several threads, where the workload would compile one at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton.runtime.autotuner import Autotuner

from . import compiler, launch_hook
from .patching import wrap

_MAX_THREADS = 8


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


def install(pause: launch_hook.Pause) -> None:
    """The compiling is done inside `pause()`."""

    @wrap(Autotuner, "prune_configs")
    def _(prune: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner._untimed_configs = configs = list(prune(tuner, *args, **kwargs))
        return configs

    @wrap(Autotuner, "_bench")
    def _(bench: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        if configs := vars(tuner).pop("_untimed_configs", None):
            builds = _builds(tuner, configs, args, kwargs)
            # A configuration that fails here fails again in the autotuner, which knows what to do about it.
            with pause(), ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
                for build in builds:
                    pool.submit(build)
        return bench(tuner, *args, config=config, **kwargs)
