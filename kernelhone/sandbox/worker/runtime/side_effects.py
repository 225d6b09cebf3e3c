"""Detects what the code under test does to its process: replaced functions, changed precision flags, threads."""

from __future__ import annotations

import builtins
import itertools
import operator
import statistics
import sys
import threading
import time
import types
from typing import Any

import torch
import triton

from .. import job

# For each watched module or class: its name, itself, its attributes at the start, and whether libraries patch it.
_originals: list[tuple[str, Any, dict[str, Any], bool]] = []
_flags: dict[str, object] = {}
_changed_flags: set[str] = set()


def _read_flags() -> dict[str, object]:
    matmul = torch.backends.cuda.matmul
    return {
        # Newer versions of torch refuse the old switch once the new one has been set.
        "the precision of fp32 matmuls": matmul.fp32_precision
        if hasattr(torch.backends, "fp32_precision")
        else matmul.allow_tf32,
        "reduced-precision reductions": (
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
        ),
        "cuDNN's mode": (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark),
        "the default dtype": torch.get_default_dtype(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
    }


def remember() -> None:
    """Takes the snapshot that `found` compares with. Call this before any of the repository's code runs."""
    ours = [module for name, module in sys.modules.items() if name.startswith(f"{job.__package__}.")]
    instruments: list[Any] = [time, statistics, torch.cuda, torch.cuda.Event, torch.testing, triton.testing, *ours]
    # Libraries do patch these, so only a replacement from the repository counts.
    shared: list[Any] = [builtins, torch, torch.Tensor, torch.nn.functional]
    for owner in instruments + shared:
        _originals.append((owner.__name__, owner, dict(vars(owner)), owner in shared))
    accept_flags()


def note_flags() -> None:
    _changed_flags.update(f"{name} to {now}" for name, now in _read_flags().items() if _flags.get(name, now) != now)


def accept_flags() -> None:
    _flags.update(_read_flags())


def _from_repository(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and job.relative(value.__code__.co_filename) is not None


def _changed_attributes(owner: Any, before: dict[str, Any]) -> list[tuple[str, Any]]:
    """Thousands of attributes are compared after every call, so the loop is left to C."""
    now = vars(owner).copy()
    return list(itertools.compress(now.items(), map(operator.is_not, now.values(), map(before.get, now))))


def stop_watching() -> None:
    """For a worker that runs torch.compile, which starts threads and patches torch by itself."""
    _originals.clear()


def found() -> list[str]:
    if not _originals:
        return []
    note_flags()
    effects = [f"it changes {name} for the whole process" for name in sorted(_changed_flags)]
    for title, owner, before, shared in _originals:
        for name, value in _changed_attributes(owner, before):
            if _from_repository(value) or (callable(before.get(name)) and not shared):
                effects.append(f"it replaces `{title}.{name}`")
    # Autograd's own threads show as dummies.
    running = [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]
    if len(running) > 1:
        effects.append("it leaves a thread running")
    return effects
