"""Notes the environment variables that a replay needs, since the command or its script may have set them."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from .. import job

_OF_LIBRARIES = ("TRITON_", "CUDA_", "PYTORCH_", "TORCH_", "LD_")
# A worker is no rank of a job, and has a job of its own.
_NEVER_COPIED = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "_KERNELHONE")
_read: set[str] = set()


def _is_asked_by_the_repository() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name in ("get", "getenv", "__contains__"):
        if job.relative(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return bool(frame and job.relative(frame.f_code.co_filename))


def install() -> None:
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def noting(variables: Any, name: Any) -> Any:
        if variables is os.environ and name not in _read and _is_asked_by_the_repository():
            _read.add(name)
        return look_up(variables, name)

    kind.__getitem__ = noting


def of_libraries() -> dict[str, str]:
    return {name: job.portable(value) for name, value in os.environ.items() if name.startswith(_OF_LIBRARIES)}


def of_the_repository() -> dict[str, str]:
    """The present values of the variables that the repository's code has read."""
    names = [name for name in list(_read) if name in os.environ and not name.startswith(_NEVER_COPIED)]
    return {name: job.portable(os.environ[name]) for name in names}
