"""Imports the workload's slow libraries once, before workers are forked, unless that would spoil the workers."""

from __future__ import annotations

import importlib
import os
import threading

import torch

from . import job


def _forks_can_use_the_gpu() -> bool:
    if (pid := os.fork()) == 0:
        try:
            torch.ones(1, device="cuda").item()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def preload(names: list[str], has_gpu: bool) -> None:
    """Returns in a child that has imported them, or else in this process, which has not."""
    if not names:
        return
    heard, told = os.pipe()
    if pid := os.fork():
        os.close(told)
        succeeded = os.read(heard, 1)
        os.close(heard)
        os.waitpid(pid, 0)
        if succeeded:
            os._exit(0)
        return
    os.close(heard)
    try:
        for name in names:
            importlib.import_module(name)
        # Each worker must load its own copy of the repository, and a thread does not survive a fork.
        if job.loaded_modules() or threading.active_count() > 1 or (has_gpu and not _forks_can_use_the_gpu()):
            os._exit(1)
    except BaseException:
        os._exit(1)
    os.write(told, b".")
    os.close(told)
