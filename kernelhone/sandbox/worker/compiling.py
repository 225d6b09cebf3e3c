"""Fills Triton's caches on all cores. A quarter of a compilation holds the GIL, so threads would use only four."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import internals

Compiler = Callable[[], Any]
# Another run may be timing. On Linux this lowers one thread alone, and the assemblers that it starts.
_NICENESS = 10


def _in_forks(builds: list[Compiler], count: int) -> None:
    """Each leaves its kernels in the cache on disk. What a fork fails to build is simply not there."""
    children, target = [], internals.current_target()
    with contextlib.suppress(OSError):
        for first in range(count):
            if pid := os.fork():
                children.append(pid)
                continue
            try:
                # A fork cannot use the GPU, not even to free a tensor.
                gc.disable()
                internals.fix_target(target)
                os.nice(_NICENESS)
                for build in builds[first::count]:
                    with contextlib.suppress(Exception):
                        build()
            finally:
                os._exit(0)
    for pid in children:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def in_parallel(compilers: list[Compiler]) -> None:
    """Calling a compiler afterwards gives its kernel at once, or its error free of any race."""
    cores, builds = len(os.sched_getaffinity(0)), internals.missing_builds(compilers)
    if (count := min(cores, len(builds))) > 1:
        _in_forks(builds, count)
    with ThreadPoolExecutor(cores, initializer=os.nice, initargs=(_NICENESS,)) as pool:
        built = [pool.submit(each) for each in builds]
        kernels = [each.result() for each in built if not each.exception() and each.result()]
        for launcher in internals.launcher_builds(kernels):
            pool.submit(launcher)
