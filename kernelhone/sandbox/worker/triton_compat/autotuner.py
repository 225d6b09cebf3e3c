"""Steers Triton's autotuner to one configuration, or through all of them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from .patching import thread_state
from .precompiled import Deferred
from .quick_autotuning import quick_timer

SKIPPED_BY_AUTOTUNER = (OutOfResources, PTXASError, CompileTimeAssertionFailure)


@dataclass
class Tunings:
    """The autotuners that ran: each one's number of configurations, and the key for which it would choose one."""

    counts: list[int] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)


# The workspace's own autotuners that have chosen, by their kernels' names.
_tuned: dict[str, Any] = {}
# A rewrite that widens a thread's accesses wants fewer warps, and one that enlarges a tile wants more.
_NEAR_WARPS = (1 / 4, 1 / 2, 1, 2)
_MIN_BLOCK = 8
_FEW_CONFIGS = 3


def _inherit_choice(tuner: Any) -> None:
    """Narrows a variant's configurations to the original's choice, that choice with nearby warps, and any new ones."""
    names = [name for name in _tuned if tuner.base_fn.__name__.startswith(name)]
    if names and (original := _tuned[max(names, key=len)]) is not tuner:
        chosen = original._latest_choice
        near = [chosen.all_kwargs() | {"num_warps": chosen.num_warps * factor} for factor in _NEAR_WARPS]
        rejected = {str(config) for config in original.configs if config.all_kwargs() not in near}
        all_configs = vars(tuner).setdefault("_all_configs", tuner.configs)
        kept = [config for config in all_configs if str(config) not in rejected] or all_configs
        tuner.configs = sorted(kept, key=lambda config: str(config) != str(chosen))


def allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def _size(config: Any) -> int:
    """A figure that grows with the shared memory that the configuration needs."""
    blocks = [value for value in config.kwargs.values() if type(value) is int and value >= _MIN_BLOCK]
    return math.prod(blocks, start=max(1, config.num_stages or 1))


class _NotTunedError(Exception):
    pass


@contextlib.contextmanager
def _refusing_to_tune(tuner: Any) -> Iterator[None]:
    """Exits the block early if the autotuner has not yet chosen a configuration for the key."""

    def refuse(*_: Any, **__: Any) -> None:
        raise _NotTunedError

    tuner._bench = refuse
    try:
        with contextlib.suppress(_NotTunedError):
            yield
    finally:
        del tuner._bench


@contextlib.contextmanager
def _tuning_with(tuner: Any, config: Any) -> Iterator[None]:
    """Tunes with this configuration only, and forgets the choice if it does not fit.

    Tuning launches the kernel many times, which exposes an accumulator that nothing resets.
    """
    known = dict(tuner.cache)
    # Newer versions of Triton do not time a single configuration.
    tuner.prune_configs = lambda _: [config] * 2
    try:
        yield
    except SKIPPED_BY_AUTOTUNER:
        tuner.cache = known
        raise
    finally:
        del tuner.prune_configs


@contextlib.contextmanager
def autotuning(
    config: int | None = None,
    measure: bool = True,
    of_variant: bool = False,
    afresh: bool = False,
    settled: bool = False,
    reuse_latest: bool = False,
    persists: bool = True,
) -> Iterator[Tunings]:
    """Steers every autotuner that runs inside the block.

    `config` forces the configuration of that index. If `measure` is off, each configuration is launched once and none
    is chosen. `of_variant` starts a variant of a kernel from the original's choice. `afresh` forgets earlier choices.
    `settled` makes an autotuner that has chosen launch only its choice. `reuse_latest` makes one that meets a new key
    take its latest choice, or else the smallest configuration that is allowed and fits the GPU. Unless it `persists`,
    it gives up after a few, since each is compiled in turn.
    """
    run, tunings, cleared = Autotuner.run, Tunings(), set[int]()

    def steered(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if of_variant:
            _inherit_choice(tuner)
        # A choice that is read back from the disk may have been made for a check's tiny sizes.
        tuner.cache_results = False
        if afresh and id(tuner) not in cleared:
            cleared.add(id(tuner))
            tuner.cache.clear()
        all_configs, allowed = tuner.configs, allowed_configs(tuner, args, kwargs)
        tunings.counts.append(len(allowed))
        key = [value for name, value in (tuner.nargs | kwargs).items() if name in tuner.keys and isinstance(value, int)]
        if len(all_configs) > 1:
            tunings.keys.append(f"{tuner.base_fn.__name__} tuned for {key}")
        latest = [candidate for candidate in allowed if str(candidate) == str(vars(tuner).get("_latest_choice"))][:1]

        # A variant that only gives the workspace's own kernel another key is screened with that kernel's choice.
        reuses_latest = reuse_latest or (of_variant and _tuned.get(tuner.base_fn.__name__) is tuner)

        def launch(configs: list[Any]) -> Any:
            try:
                for chosen in configs:
                    tuner.configs = [chosen]
                    thread_state.tuning = len(configs) > 1 and chosen is not (latest or configs)[0]
                    thread_state.is_later_choice = chosen is not configs[0]
                    result = run(tuner, *args, **kwargs)
                return result
            finally:
                tuner.configs, thread_state.tuning, thread_state.is_later_choice = all_configs, False, False

        if config is not None:
            return launch([allowed[config % len(allowed)]])
        if settled:
            with _refusing_to_tune(tuner):
                return run(tuner, *args, **kwargs)
        ordered = sorted(allowed, key=lambda other: (other not in latest, _size(other)))
        if not measure:
            binary = launch(ordered[:1] if reuses_latest else allowed)
            if isinstance(binary, Deferred) and len(allowed) > 1 and not reuses_latest:
                binary.unchosen_kernel = tuner.base_fn.__name__
            return binary
        if torch.cuda.is_initialized():
            triton.runtime.driver.active.get_benchmarker = quick_timer
        if reuses_latest and len(allowed) > 1:
            *others, last = ordered if persists else ordered[:_FEW_CONFIGS]
            for candidate in others:
                with contextlib.suppress(*SKIPPED_BY_AUTOTUNER), _tuning_with(tuner, candidate):
                    return run(tuner, *args, **kwargs)
            with _tuning_with(tuner, last):
                return run(tuner, *args, **kwargs)
        return run(tuner, *args, **kwargs)

    def remembering(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread_state.steered = tuner, vars(tuner).get("_all_configs", tuner.configs)
        try:
            result = steered(tuner, *args, **kwargs)
        finally:
            thread_state.steered = None, []
        # A choice that a probe forced on it is no guide to the next.
        if config is None and measure and not (reuse_latest and "_latest_choice" in vars(tuner)):
            tuner._latest_choice = tuner.best_config
            if not of_variant:
                _tuned[tuner.base_fn.__name__] = tuner
        return result

    Autotuner.run = remembering
    try:
        yield tunings
    finally:
        Autotuner.run = run
