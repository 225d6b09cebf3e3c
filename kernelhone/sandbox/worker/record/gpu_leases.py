"""Keeps the workload off the GPU while another run times, and gets it the GPU alone while it autotunes.

The orchestrator's side is `process/gpu_leases.py`.
"""

from __future__ import annotations

import contextlib
import os
import time

import torch

from .. import job
from ..runtime.compile_time import synchronize
from ..triton_compat import launch_hook


def renew(kind: str, pause: launch_hook.Pause = contextlib.nullcontext) -> None:
    """Returns once this process has a lease to `use` the GPU, or to `time` on it. Any wait falls inside `pause()`."""
    if not torch.cuda.is_initialized():
        return
    lease = f"{job.JOB['out']}/gpu-{os.getpid()}.{kind}"
    try:
        os.utime(f"{lease}.granted")
    except FileNotFoundError:
        with pause():
            synchronize()
            open(f"{lease}.wanted", "w").close()
            while os.path.exists(f"{lease}.wanted"):
                time.sleep(0.002)
