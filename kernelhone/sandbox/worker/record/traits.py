"""Describes a call by what could make a kernel treat it differently. A call with a new trait is worth keeping."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any

import torch

_MAX_SORTED_ELEMENTS = 1 << 16
# Strings can be as many as the calls, as the ids of requests are. They fall into this many classes.
_STRING_CLASSES = 251


@functools.lru_cache(maxsize=4096)
def _role(name: str) -> str:
    """An argument's name, but the same for all the later elements of a list, which may grow with every call."""
    return re.sub(r"(?<=\])\[\d{2,}\]", "[…]", name)


def _size_class(size: int) -> Hashable:
    """A size's sign and power of two, and how it falls on a block's edge. 10,000 sizes give about 60 classes."""
    return (size < 0, size.bit_length(), size & (size - 1) == 0, size % 16 if size % 16 in (0, 1, 15) else None)


def _number_class(value: float) -> Hashable:
    if isinstance(value, int):
        return _size_class(value)
    return (value < 0, math.frexp(value)[1] // 2, value == 1) if value and math.isfinite(value) else repr(value)


def _option(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.dim(), value.requires_grad, value.device.type)
    return type(value).__name__ if type(value) in (int, float, str) else value


def signature(named: dict[str, Any]) -> Hashable:
    """All that can be known of a call without reading a tensor's values."""
    exact = [
        (value.shape, value.stride(), value.dtype, value.requires_grad) if isinstance(value, torch.Tensor) else value
        for value in named.values()
    ]
    return (*named, *exact, torch.is_grad_enabled())


def of_arguments(named: dict[str, Any]) -> Iterator[Hashable]:
    """The traits of a call's options, sizes and numbers. The options count together, and each of the others alone."""
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    roles = [(_role(name), value) for name, value in named.items()]
    yield (frozenset((name, _option(value)) for name, value in roles), torch.is_grad_enabled(), *autocast)
    for name, value in roles:
        if isinstance(value, torch.Tensor):
            yield from ((name, axis, _size_class(size)) for axis, size in enumerate(value.shape))
            steps = tuple(min(step, 2) for step in value.stride())
            yield (name, steps, value.is_contiguous(), value.storage_offset() * value.element_size() % 16 == 0)
        elif isinstance(value, str):
            yield (name, sum(index * ord(letter) for index, letter in enumerate(value[:80], 1)) % _STRING_CLASSES)
        elif type(value) in (int, float):
            yield (name, _number_class(value))


def of_values(snapshots: dict[str, torch.Tensor]) -> Iterator[Hashable]:
    """The traits of the values in flat tensors. Reading them waits for the GPU."""
    for name, values in snapshots.items():
        if values.numel() and not values.is_complex():
            found = _of_floats(values) if values.is_floating_point() else _of_integers(values)
            yield from ((_role(name), *trait) for trait in found.items())


def _of_floats(values: torch.Tensor) -> dict[str, Hashable]:
    low, high = torch.stack(torch.aminmax(values.float() if values.element_size() == 1 else values)).tolist()
    largest = max(-low, high)
    if not math.isfinite(largest):
        return {"non-finite": (math.isnan(largest), low == -math.inf, high == math.inf)}
    return {"magnitude": math.frexp(largest)[1] // 8 if largest else None}


def _of_integers(values: torch.Tensor) -> dict[str, Hashable]:
    if values.dtype not in (torch.int32, torch.int64):
        values = values.long()
    head = values[:_MAX_SORTED_ELEMENTS]
    repeats = [(ordered[1:] == ordered[:-1]).any() for ordered in (head, head.sort().values)]
    found = torch.stack([*torch.aminmax(values), (values == 0).any(), *repeats]).tolist()
    low, high, has_zero, has_equal_neighbours, has_duplicates = found
    return {
        "signs": (low < 0, high < 0, has_zero, low == high),
        "lowest": _size_class(low) if low < 0 else None,
        "highest": high.bit_length(),
        "repeats": (has_equal_neighbours, has_duplicates),
    }
