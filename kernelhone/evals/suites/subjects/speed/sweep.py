"""The blind sweep: each launch's best `num_warps` and `num_stages`, found with no look at its source and no edit."""

import contextlib
import dataclasses
import math
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from torch import Tensor

from kernelhone.evals.suites.speed.results import Sweep
from kernelhone.sandbox.worker.replay import timing
from kernelhone.sandbox.worker.triton_compat import launch_hook
from kernelhone.sandbox.worker.triton_compat.compiler import describe_compiled, warm_up_compiler

from . import stopwatch
from .operation import HAS_GPU, Operation, difference

Options = dict[str, int]
# The options of each launch, keyed by its index among the launches of one call.
Config = dict[int, Options]
WARPS = (1, 2, 4, 8, 16, 32)
STAGES = (1, 2, 3, 4)
_CALLS = 8
# For each configuration. A wide block on one warp can take minutes to compile, and then spills kilobytes.
COMPILE_LIMIT_S = 12
# Only the order of a sum may change, which moves a result by a step of bf16 or two.
_TOLERANCE = 2e-2


class Launches:
    """Overrides the options of launches. It works below the autotuners, and a process may make only one."""

    def __init__(self) -> None:
        self._config: Config = {}
        self._seen: list[launch_hook.PendingLaunch] | None = None
        launch_hook.intercept_launches(self._launch)

    def _launch(self, launch: launch_hook.PendingLaunch) -> Any:
        if self._seen is None or launch.tuning:
            return launch.run()
        options = self._config.get(len(self._seen), {})
        self._seen.append(launch)
        return _given(launch, options).run()

    @contextlib.contextmanager
    def of_one_call(self, config: Config) -> Iterator[list[launch_hook.PendingLaunch]]:
        self._config, self._seen = config, []
        try:
            yield self._seen
        finally:
            self._seen = None

    def steered(self, operation: Operation, config: Config) -> Callable[[], Callable[[], list[Tensor]]]:
        """Returns a function like `operation.fresh`, whose calls launch with the config's options."""
        return lambda: self.of_one_call(config)(operation.fresh())


def _given(launch: launch_hook.PendingLaunch, options: Options) -> launch_hook.PendingLaunch:
    return dataclasses.replace(launch, kwargs=launch.kwargs | options)


def _in_time(compiler: Callable[[], Any], limit_s: float) -> Any:
    """Runs a compilation with a time limit. It cannot be stopped, so a late one is left running."""
    thread = futures.ThreadPoolExecutor(1)
    compiling = thread.submit(compiler)
    thread.shutdown(wait=False)
    return compiling.result(limit_s)


def _compile(
    launches: list[launch_hook.PendingLaunch], listed: list[list[Options]], limit_s: float
) -> list[list[tuple[Options, str | None]]]:
    """Pairs each launch's options with their assembly, which is None if it fails, does not fit or takes too long."""
    with futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pending = [
            [(options, pool.submit(_in_time, _given(launch, options).compiler(), limit_s)) for options in variants]
            for launch, variants in zip(launches, listed, strict=True)
        ]
    shared_bytes = timing.properties(HAS_GPU).shared_memory_per_block_optin

    def assembly(future: futures.Future[Any]) -> str | None:
        try:
            return str(describe_compiled(future.result(), shared_bytes, False)["assembly"])
        except Exception:
            return None

    return [[(options, assembly(future)) for options, future in compiling] for compiling in pending]


def configurations(
    launches: list[launch_hook.PendingLaunch], limit_s: float = COMPILE_LIMIT_S
) -> tuple[list[list[Options]], int]:
    """Returns each launch's options that compile to code of their own, and how many options did not compile."""
    warm_up_compiler()
    first: list[Options] = [{}, *({"num_warps": count} for count in WARPS)]
    ends: list[Options] = [{"num_stages": min(STAGES)}, {"num_stages": max(STAGES)}]
    tried, staged = [], []
    for *built, (_, fewest), (_, most) in _compile(launches, [first + ends] * len(launches), limit_s):
        tried.append(built)
        # The number of stages matters only where the fewest and the most give different code.
        warps = [options for options, code in built if options and code and fewest != most]
        staged.append([options | {"num_stages": stages} for options in warps for stages in STAGES])
    tried = [built + more for built, more in zip(tried, _compile(launches, staged, limit_s), strict=True)]
    return [_distinct(built) for built in tried], sum(code is None for built in tried for _, code in built)


def _distinct(built: list[tuple[Options, str | None]]) -> list[Options]:
    """The first options that give each assembly, except for those that give the shipped assembly."""
    by_code: dict[str | None, Options] = {}
    for options, code in built:
        by_code.setdefault(code, options)
    return [options for code, options in by_code.items() if code and options]


def fastest(
    launches: Launches, operation: Operation, expected: list[Tensor], allowed: list[list[Options]]
) -> tuple[Config, Sweep]:
    """Picks the options of one launch after another, by the time of the whole operation, as the table shows it."""
    config: Config = {}
    outcome = Sweep()

    def time_us(index: int, options: Options) -> float:
        prepare = launches.steered(operation, config | {index: options})
        try:
            results = prepare()()
        except Exception:
            return math.inf
        if expected and max(difference(results, expected, order) for order in (2, math.inf)) > _TOLERANCE:
            return math.inf
        return statistics.median(stopwatch.times_us(prepare, _CALLS))

    for index, listed in enumerate(allowed):
        timed = [(time_us(index, options), options) for options in [{}, *listed]]
        outcome.timed += sum(taken_us < math.inf for taken_us, _ in timed[1:])
        outcome.failed += sum(taken_us == math.inf for taken_us, _ in timed[1:])
        if best := min(timed, key=lambda pair: pair[0])[1]:
            config[index] = best
    return config, outcome


def search(
    launches: Launches,
    operation: Operation,
    expected: list[Tensor],
    seen: list[launch_hook.PendingLaunch],
    limit_s: float = COMPILE_LIMIT_S,
) -> tuple[Config, Sweep]:
    """Runs the sweep on `seen`, the launches of one call. `limit_s` is for compiling one configuration."""
    allowed, failed = configurations(seen, limit_s)
    config, outcome = fastest(launches, operation, expected, allowed)
    outcome.failed += failed
    for index, options in config.items():
        settings = ", ".join(f"{name}={value}" for name, value in options.items())
        outcome.chosen.append(f"{settings} in {seen[index].function.__name__}")
    return config, outcome
