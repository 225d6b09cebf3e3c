"""Tells the repository's code that the GPU is of another generation, so that its other paths run too."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from . import job, timing


class _Properties:
    def __init__(self, major: int) -> None:
        self.major, self.minor = major, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(timing.properties(torch.cuda.is_initialized()), name)


def _for_the_repository(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        return answer if job.relative(sys._getframe(1).f_code.co_filename) else real(*args, **kwargs)

    return ask


def pretend(major: int, call: Callable[[], Any]) -> Any:
    """torch and Triton still get the truth, and compile for the real device."""
    answers = {"is_initialized": True, "get_device_capability": (major, 0), "get_device_properties": _Properties(major)}
    real = {name: getattr(torch.cuda, name) for name in answers}
    vars(torch.cuda).update({name: _for_the_repository(each, answers[name]) for name, each in real.items()})
    try:
        return call()
    finally:
        vars(torch.cuda).update(real)
