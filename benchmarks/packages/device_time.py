"""Prints the microseconds for which one `call()` of the `bench.py` in this folder keeps the GPU busy."""

import runpy
import statistics
import sys
from collections.abc import Callable

import torch

from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.worker.record.cupti import kernel_times

CALLS = 7


def main() -> None:
    sys.path.insert(0, ".")
    call: Callable[[], object] = runpy.run_path("bench.py")["call"]
    call()
    with gpu_lock.held(drained=True):
        call()
        torch.cuda.synchronize()
        print(statistics.median(sum(kernel_times(call).values()) for _ in range(CALLS)))


if __name__ == "__main__":
    main()
