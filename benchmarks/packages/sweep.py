"""Prints the speed-up that a blind sweep of launch options gives one `call()` of the `bench.py` in this folder.

Results are compared only on that call, so the judge may refuse the options that are chosen.
"""

import json
import os
import runpy
import statistics
import sys
from collections.abc import Callable

from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelhone.evals.suites.subjects.speed import stopwatch, sweep
from kernelhone.evals.suites.subjects.speed.operation import Operation, difference
from kernelhone.sandbox.worker.triton_compat import quick_autotuning

CALLS = 8
COMPILE_LIMIT_S = 60
REPEATABLE_ERROR = 1e-2


def repeatable_part(call: Callable[[], object]) -> Operation:
    """The call, with only those results that a second call gives again. A step of an optimizer does not."""

    def tensors() -> list[Tensor]:
        return [leaf.detach().clone() for leaf in tree_leaves(call()) if isinstance(leaf, Tensor)]

    kept = [difference([old], [new]) < REPEATABLE_ERROR for old, new in zip(tensors(), tensors(), strict=True)]

    def results() -> tuple[Tensor, ...]:
        found = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, Tensor)]
        return tuple(tensor for tensor, is_kept in zip(found, kept, strict=True) if is_kept)

    return Operation(results, results, [])


def main() -> None:
    sys.path.insert(0, ".")
    quick_autotuning.install()
    launches = sweep.Launches()
    operation = repeatable_part(runpy.run_path("bench.py")["call"])
    with launches.of_one_call({}) as seen:
        expected = [tensor.clone() for tensor in operation.fresh()()]
    config, outcome = sweep.search(launches, operation, expected, seen, COMPILE_LIMIT_S)
    shipped_us, swept_us = (
        statistics.median(stopwatch.times_us(launches.steered(operation, options), CALLS)) for options in ({}, config)
    )
    print(json.dumps({"speedup": shipped_us / swept_us if config else 1, **outcome.model_dump()}), flush=True)
    # A compilation that was given up would hold an ordinary exit back.
    os._exit(0)


if __name__ == "__main__":
    main()
