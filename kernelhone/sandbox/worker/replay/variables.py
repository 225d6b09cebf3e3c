"""Records the numbers and tensors that the repository's functions hold when they return."""

from __future__ import annotations

import contextlib
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from .. import job
from ..record.serialize import describe


def _integers(mapping: dict[Any, Any]) -> dict[str, int]:
    return {name: value for name, value in mapping.items() if isinstance(name, str) and type(value) is int}


def forget_cached_results() -> None:
    """Makes the functions under `functools.cache` run again. Such a function often chooses the block sizes."""
    for module in job.loaded_modules().values():
        for value in list(vars(sys.modules[module]).values()):
            if type(value).__module__ == "functools" and hasattr(value, "cache_clear"):
                value.cache_clear()


class Recorder(contextlib.ExitStack):
    """A context manager. `frames` gets a `protocol.Frame` for the first call of each function inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[dict[str, Any]] = []
        self._seen: set[CodeType] = set()

    def __enter__(self) -> Recorder:
        forget_cached_results()
        # A GPU's backward pass would otherwise run on a thread that has no such hook.
        self.enter_context(torch.autograd.set_multithreading_enabled(False))
        self.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(self._note)
        return self

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "return" or (code := frame.f_code) in self._seen:
            return
        self._seen.add(code)
        if code.co_name.startswith("<") or not (file := job.relative(code.co_filename)):
            return
        held = {name: frame.f_globals.get(name) for name in code.co_names} | dict(frame.f_locals)
        tensors = {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}
        self.frames.append(
            {
                "function": {"file": file, "line": code.co_firstlineno},
                "integers": _integers(held),
                "dictionaries": {name: _integers(value) for name, value in held.items() if isinstance(value, dict)},
                "tensors": {
                    name: describe(tensor)
                    for name, tensor in tensors.items()
                    if tensor.layout == torch.strided and not tensor.is_nested
                },
            }
        )
