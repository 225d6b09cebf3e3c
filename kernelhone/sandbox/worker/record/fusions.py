"""Finds the functions whose eager operations hand most bytes to each other through memory. Fusion could save those."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import job
from ..runtime.guarded_memory import PLAIN_TENSORS
from ..runtime.operations import is_free, is_library_call
from . import installed

# A backward pass moves about twice what its forward pass does.
_WITH_BACKWARD = 3
_MAX_REMEMBERED = 100_000


class _Place(NamedTuple):
    """Where a frame stands. It has either the repository's `file` or an installed `package`."""

    function: int
    instruction: int
    file: str | None
    package: str
    line: int


def _places() -> list[_Place]:
    """The frames of this thread that could be edited, outermost first."""
    found: list[_Place] = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = job.relative(frame.f_code.co_filename)
        if file or (package := installed.package_of(frame.f_globals.get("__name__", ""))):
            found.append(_Place(id(frame.f_code), frame.f_lasti, file, "" if file else package, frame.f_lineno))
        frame = frame.f_back
    return found[::-1]


def _tensors(values: Any) -> list[torch.Tensor]:
    plain = (value for value in tree_leaves(values) if type(value) in PLAIN_TENSORS)
    return [tensor for tensor in plain if tensor.layout == torch.strided and not tensor.is_meta]


@functools.cache
def _can_be_fused(operation: Any) -> bool:
    return operation.namespace == "aten" and not (is_library_call(operation) or is_free(operation))


class FusionFinder(TorchDispatchMode):
    """`on_operation` is called before each operation, with a key for the place that makes it."""

    supports_higher_order_operators = True

    def __init__(self, on_operation: Callable[[Any], None]) -> None:
        super().__init__()
        self._on_operation = on_operation
        # By the address of its storage, where each result was made, and whether a write of it has been counted.
        self._made: dict[int, tuple[list[_Place], bool]] = {}
        self.in_repository: Counter[tuple[tuple[str, int], ...]] = Counter()
        self.in_packages: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket") or func.is_view:
            return func(*args, **kwargs or {})
        is_fused = _can_be_fused(func) and torch._C._current_autograd_node() is None
        places = _places() if is_fused else []
        if places:
            self._on_operation(places[-1])
            for tensor in _tensors((args, kwargs)):
                self._note_read(tensor, places)
        result = func(*args, **kwargs or {})
        if len(self._made) > _MAX_REMEMBERED:
            self._made.clear()
        for tensor in _tensors(result):
            self._made[tensor.untyped_storage().data_ptr()] = places, False
        return result

    def _note_read(self, tensor: torch.Tensor, reader: list[_Place]) -> None:
        writer, is_counted = self._made.get(address := tensor.untyped_storage().data_ptr(), ([], False))
        same = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(writer, reader, strict=False))))
        # Where they never part, one call of the library makes both operations, as an optimizer's step does.
        if same >= min(len(writer), len(reader)) or writer[same].function != reader[same].function:
            return
        self._made[address] = writer, True
        stored_bytes = min(tensor.nbytes, tensor.untyped_storage().nbytes())
        saved_bytes = stored_bytes * (1 if is_counted else 2) * (_WITH_BACKWARD if tensor.requires_grad else 1)
        if package := reader[same].package:
            self.in_packages[package] += saved_bytes
        else:
            self.in_repository[tuple((place.file, place.line) for place in reader[: same + 1] if place.file)] += (
                saved_bytes
            )
