"""Groups a site's calls by shape. One call of each group is the capture that is probed and timed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .saved_calls import SavedCall

MAX_GROUPS = 6
# Calls that differ only in a number, such as a position or a seed, get this many groups.
MAX_NUMBER_VARIANTS = 2


@dataclass
class Group:
    """Calls of one site with the same shapes, strides and modes. One of them is saved."""

    numbers: Any
    input_bytes: int
    saved: SavedCall = field(default_factory=SavedCall)
    is_chosen: bool = False
    in_graph: bool = False


class Groups:
    """One site's groups. `on_eviction` gets the call of a group that gives way to a much larger one."""

    def __init__(self, on_eviction: Callable[[SavedCall], None]) -> None:
        self._groups: dict[Any, list[Group]] = {}
        self._on_eviction = on_eviction

    @property
    def saved(self) -> list[SavedCall]:
        return [group.saved for variants in self._groups.values() for group in variants]

    def find(self, arguments: list[Any]) -> Group | None:
        """The group of a call with these tensors and scalars, unless there is no room for it."""
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        numbers = tuple(value for value in arguments if type(value) in (int, float))
        modes = tuple(
            value for value in arguments if not isinstance(value, torch.Tensor) and type(value) not in (int, float)
        )
        shapes = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors)
        key = (shapes, modes, torch.is_grad_enabled())
        variants = self._groups.get(key, [])
        match = next((group for group in variants if group.numbers == numbers), None)
        if match or len(variants) >= MAX_NUMBER_VARIANTS:
            return match or variants[-1]
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if not self._make_room(size):
            return variants[-1] if variants else None
        group = Group(numbers, size)
        self._groups.setdefault(key, []).append(group)
        return group

    def _make_room(self, size: int) -> bool:
        kept = [(group, variants) for variants in self._groups.values() for group in variants]
        if len(kept) < MAX_GROUPS:
            return True
        if size < 1.5 * max(group.input_bytes for group, _ in kept):
            return False
        lightest, variants = min(kept, key=lambda entry: entry[0].saved.calls * entry[0].input_bytes)
        variants.remove(lightest)
        self._on_eviction(lightest.saved)
        return True
