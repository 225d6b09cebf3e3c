"""Walks nested arguments and results down to their tensors and scalars."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ..triton_compat import launch_hook

SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum)
_MAX_DEPTH = 6


def leaves(value: Any, name: str, seen: set[int] | None = None, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields each tensor and scalar in the value, with the expression that reaches it."""
    if isinstance(value, (torch.Tensor, *SCALARS)):
        yield name, value
        return
    seen = set() if seen is None else seen
    if id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        for key, child in _children(value):
            yield from leaves(child, name + _suffix(value, key), seen, depth + 1)
        seen.discard(id(value))


def replace_leaves(value: Any, name: str, replace: Callable[[str, Any], Any], seen: set[int] | None = None) -> Any:
    """The value with `replace(expression, leaf)` in place of each leaf. What can be changed in place is, once."""
    if isinstance(value, (torch.Tensor, *SCALARS)):
        return replace(name, value)
    seen = set() if seen is None else seen
    if id(value) in seen and not isinstance(value, tuple):
        return value
    seen.add(id(value))
    children = _children(value)
    replaced = [replace_leaves(child, name + _suffix(value, key), replace, seen) for key, child in children]
    changes = [(key, new) for (key, old), new in zip(children, replaced, strict=True) if new is not old]
    if changes and isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(replaced)
    for key, new in changes:
        if isinstance(value, (list, MutableMapping)):
            value[key] = new
        else:
            object.__setattr__(value, key, new)
    return value


def _suffix(value: Any, key: Any) -> str:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f".{value._fields[key]}"
    return f"[{key!r}]" if isinstance(value, (list, tuple, Mapping)) else f".{key}"


def _children(value: Any) -> list[tuple[Any, Any]]:
    """Each child with its index, key or attribute name."""
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (type, types.ModuleType, types.FunctionType)) or launch_hook.is_kernel(value):
        return []
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())
