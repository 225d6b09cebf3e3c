"""Asks the orchestrator for the GPU, which other runs may be timing on, and gives it up while Triton compiles."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import job
from ..triton_compat import launch_hook, patching


def _request_file(state: str) -> Path:
    return Path(job.JOB["out"], f"gpu-{os.getpid()}.{state}")


def take() -> None:
    _request_file("wanted").touch()
    while _request_file("wanted").exists():
        time.sleep(0.002)


@contextlib.contextmanager
def given_up() -> Iterator[None]:
    _request_file("granted").unlink(missing_ok=True)
    try:
        yield
    finally:
        take()


def install() -> None:
    """Call this before `Pauses.install`, so that a wait for the GPU falls inside a pause."""
    if not patching.interpreting():
        launch_hook.around_compiler(given_up)
        torch.cuda._lazy_call(take)
