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
from kernelhone.sandbox.worker import internals, timing

from . import stopwatch
from .operation import HAS_GPU, Operation, difference

Options = dict[str, int]
# By a launch's place among those of one call.
Choice = dict[int, Options]
WARPS = (1, 2, 4, 8, 16, 32)
STAGES = (1, 2, 3, 4)
_CALLS = 6
# A wide block on one warp can take minutes to compile, and then spills.
_COMPILE_LIMIT_S = 20
# Only the order of a sum may change, which moves a result by a step of bf16 or two.
_TOLERANCE = 2e-2


class Launches:
    """Stands below the autotuners, so a choice replaces only the options that they chose. Make one a process."""

    def __init__(self) -> None:
        self._choice: Choice = {}
        self._seen: list[internals.Launch] | None = None
        internals.intercept_launches(self._launch)

    def _launch(self, launch: internals.Launch) -> Any:
        if self._seen is None or launch.tuning:
            return launch.run()
        options = self._choice.get(len(self._seen), {})
        self._seen.append(launch)
        return _given(launch, options).run()

    @contextlib.contextmanager
    def of_one_call(self, choice: Choice) -> Iterator[list[internals.Launch]]:
        self._choice, self._seen = choice, []
        try:
            yield self._seen
        finally:
            self._seen = None

    def steered(self, operation: Operation, choice: Choice) -> Callable[[], Callable[[], list[Tensor]]]:
        """Like `operation.fresh`."""
        return lambda: self.of_one_call(choice)(operation.fresh())


def _given(launch: internals.Launch, options: Options) -> internals.Launch:
    return dataclasses.replace(launch, kwargs=launch.kwargs | options)


def _assemblies(jobs: list[tuple[internals.Launch, Options]]) -> list[str | None]:
    """None for one that fails, does not fit the device or takes too long."""
    cores = len(os.sched_getaffinity(0))
    pool = futures.ThreadPoolExecutor(cores)
    pending = [pool.submit(_given(launch, options).compiler()) for launch, options in jobs]
    futures.wait(pending, _COMPILE_LIMIT_S * math.ceil(len(jobs) / cores))
    pool.shutdown(wait=False, cancel_futures=True)
    shared_bytes = timing.properties(HAS_GPU).shared_memory_per_block_optin

    def assembly(future: futures.Future[Any]) -> str | None:
        try:
            return str(internals.describe_compiled(future.result(0), shared_bytes, False)["assembly"])
        except Exception:
            return None

    return [assembly(each) for each in pending]


def configurations(launches: list[internals.Launch]) -> tuple[list[list[Options]], int]:
    """For each launch, the options that compile to code of their own. Also how many did not compile."""
    internals.warm_up_compiler()
    warps: list[Options] = [{"num_warps": each} for each in WARPS]
    # The number of stages matters where the fewest and the most give different code.
    first = [{}, *warps, {"num_stages": min(STAGES)}, {"num_stages": max(STAGES)}]
    built = iter(_assemblies([(launch, options) for launch in launches for options in first]))
    tried = [[(options, next(built)) for options in first] for _ in launches]
    staged = [options | {"num_stages": stages} for options in warps for stages in STAGES]
    places = [place for place, each in enumerate(tried) if each.pop()[1] != each.pop()[1]]
    built = iter(_assemblies([(launches[place], options) for place in places for options in staged]))
    for place in places:
        tried[place] += [(options, next(built)) for options in staged]
    distinct = [{code: options for options, code in reversed(each) if code} for each in tried]
    failed = sum(code is None for each in tried for _, code in each)
    return [[options for options in reversed(each.values()) if options] for each in distinct], failed


def sweep(
    launches: Launches, operation: Operation, expected: list[Tensor], allowed: list[list[Options]], names: list[str]
) -> tuple[Choice, Sweep]:
    """One launch at a time, by its own kernel's time. `names` are those that the profiler gives the kernels."""
    choice: Choice = {}
    outcome = Sweep()

    def time_us(place: int, options: Options) -> float:
        prepare = launches.steered(operation, choice | {place: options})
        try:
            results = prepare()()
        except Exception:
            return math.inf
        if max(difference(results, expected, order) for order in (2, math.inf)) > _TOLERANCE:
            return math.inf
        return statistics.median(stopwatch.times_us(prepare, _CALLS, names[place]))

    for place, listed in enumerate(allowed):
        timed = [(time_us(place, options), options) for options in [{}, *listed]]
        outcome.timed += sum(each < math.inf for each, _ in timed[1:])
        outcome.failed += sum(each == math.inf for each, _ in timed[1:])
        if best := min(timed, key=lambda each: each[0])[1]:
            choice[place] = best
            outcome.chosen.append(f"{names[place]}: {', '.join(f'{name}={value}' for name, value in best.items())}")
    return choice, outcome
