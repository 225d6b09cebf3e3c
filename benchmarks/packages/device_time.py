"""Prints the GPU time of one `call()` of the `bench.py` in this folder, in microseconds and from a cold L2."""

import runpy
import statistics
import sys
from collections.abc import Callable

from kernelhone.evals.suites.subjects.speed import stopwatch
from kernelhone.sandbox.process import gpu_lock

CALLS = 7


def main() -> None:
    sys.path.insert(0, ".")
    call: Callable[[], object] = runpy.run_path("bench.py")["call"]
    call()
    with gpu_lock.held(drained=True):
        call()
        print(statistics.median(stopwatch.times_us(lambda: call, CALLS)))


if __name__ == "__main__":
    main()
