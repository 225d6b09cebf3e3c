"""A candidate's results reach the baseline worker as raw bytes in shared memory, never as a pickle."""

from __future__ import annotations

import mmap
import os
from typing import Any

import torch

from ..replay.call import Observation
from ..runtime.guarded_memory import raw_bytes

# A result is copied whole to the device only if this many would fit there.
_ROOM = 32


class SharedResults:
    """The memory that a run's workers share. A candidate's worker sends, and the baseline's receives."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _map(self, size: int, grow: bool) -> None:
        if size <= self._bytes.numel():
            return
        if grow and os.fstat(self._descriptor).st_size < size:
            os.ftruncate(self._descriptor, size)
        self._bytes = torch.frombuffer(mmap.mmap(self._descriptor, size), dtype=torch.uint8)

    def send(self, observation: Observation) -> dict[str, Any]:
        byte_ranges, end = {}, 0
        for name, tensor in observation.tensors.items():
            size = tensor.numel() * tensor.element_size()
            byte_ranges[name] = (end, size)
            end += -(-size // 64) * 64
        self._map(end, grow=True)
        for name, (start, size) in byte_ranges.items():
            self._bytes[start : start + size].copy_(raw_bytes(observation.tensors[name]))
        return {
            "byte_ranges": byte_ranges,
            "facts": observation.facts,
            "strides": observation.strides,
            "in_bounds": observation.in_bounds,
            "reads_in_bounds": observation.reads_in_bounds,
            "race_free": observation.race_free,
            "side_effects": observation.side_effects,
        }

    def receive(self, byte_range: list[int], like: torch.Tensor) -> torch.Tensor:
        """Returns the tensor on its device if there is ample room, and otherwise on the host, to be moved in pieces."""
        start, size = byte_range
        self._map(start + size, grow=False)
        tensor = self._bytes[start : start + size].view(like.dtype).reshape(like.shape)
        has_room = like.is_cuda and size * _ROOM < torch.cuda.mem_get_info(like.device)[0]
        return tensor.to(like.device) if has_room else tensor
