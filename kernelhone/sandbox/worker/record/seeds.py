"""Seeds the random generators before the workload can, so that two runs of an unseeded script make the same calls."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys

from .. import imports, job
from . import ranks

_NUMBERS_FOR_A_RANK = 1000


@functools.cache
def process_number() -> int:
    """This Python's place in the order in which the workload's Pythons started. No two of them share a seed.

    Ranks start in any order, so each has numbers of its own.
    """
    rank = ranks.rank()
    for number in itertools.count(0 if rank is None else (rank + 1) * _NUMBERS_FOR_A_RANK):
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(job.JOB["out"], f"process-{number}"))
            break
    return number


def install() -> None:
    seed = process_number()
    imports.after_import("random", lambda: sys.modules["random"].seed(seed))
    imports.after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    imports.after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))
