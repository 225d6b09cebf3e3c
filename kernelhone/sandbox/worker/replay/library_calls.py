"""Counts a call's tensor operations. Those that a vendor's library serves are listed and, on a GPU, timed."""

from __future__ import annotations

import statistics
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..runtime import guarded_memory
from ..runtime.operations import is_free, is_library_call
from . import timing

_CONVERSIONS = ("clone", "contiguous", "copy_", "_to_copy")


def _is_called_by_the_arena() -> bool:
    """The arena fills each new buffer, and that must not count as the call's work."""
    return any(frame.f_code is guarded_memory.Arena.adopt.__code__ for frame, _ in traceback.walk_stack(None))


class OperationCounter(TorchDispatchMode):
    def __init__(self, has_gpu: bool) -> None:
        super().__init__()
        self._has_gpu = has_gpu
        self.found: dict[str, Any] = {"calls": [], "conversions": 0, "others": 0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        moved_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if is_library_call(func):
            count = flop_registry.get(func.overloadpacket)
            call = {
                "name": name,
                "flops": count(*args, **kwargs, out_val=result) if count else None,
                "moved_bytes": moved_bytes,
                "is_narrow": tensors[0].element_size() < 4,
                "time_us": self._time(lambda: func(*args, **kwargs)),
            }
            self.found["calls"].append(call)
        elif not (is_free(func) or _is_called_by_the_arena()):
            self.found["conversions" if name in _CONVERSIONS else "others"] += 1
        return result

    def _time(self, call: Callable[[], Any]) -> float | None:
        return statistics.median(timing.time_calls(lambda: call, 3, 200)["device_us"]) if self._has_gpu else None
