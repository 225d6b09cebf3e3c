"""Saves a call's arguments in bounded space: a pickle of the objects, and each storage as raw bytes."""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
from collections import defaultdict
from typing import Any

import torch

from ..runtime.guarded_memory import PLAIN_TENSORS, host_bytes, span
from ..triton_compat import launch_hook

# A larger storage of data is kept as a sample that is repeated on replay. Indices are always kept whole.
WHOLE_BYTES = 32 << 20
SAMPLE_BYTES = 4 << 20
INDEX_DTYPES = (torch.int32, torch.int64)
_ALIGNMENT_BYTES = 256


class NotCapturableError(Exception):
    pass


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "item_bytes": tensor.element_size(),
    }


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch.Tensor):
            if type(value) not in PLAIN_TENSORS or value.layout != torch.strided or value.is_meta:
                raise NotCapturableError(f"it takes a {type(value).__name__} with no plain storage")
            if id(value) not in self._indices:
                self._indices[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return ("tensor", self._indices[id(value)])
        if launch_hook.is_kernel(value):
            function = launch_hook.python_function(value)
            return ("kernel", function.__module__, function.__qualname__)
        return None


class Serialized:
    """A snapshot of a value. Making one only queues copies on the GPU, so it can be recorded into a CUDA graph."""

    def __init__(self, value: object, limit_bytes: float) -> None:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise NotCapturableError(f"its arguments cannot be saved: {error}") from error
        self.objects = stream.getvalue()
        self.tensors = [
            describe(tensor)
            | {
                "device": tensor.device.type,
                "requires_grad": tensor.requires_grad,
                "leaf": tensor.is_leaf,
                "parameter": isinstance(tensor, torch.nn.Parameter),
            }
            for tensor in pickler.tensors
        ]
        self.storages: list[dict[str, Any]] = []
        sharing = defaultdict(list)
        for index, tensor in enumerate(pickler.tensors):
            sharing[tensor.untyped_storage().data_ptr() if tensor.numel() else -1 - index].append(index)
        pieces = [self._piece({index: pickler.tensors[index] for index in group}) for group in sharing.values()]
        self.stored_bytes = len(self.objects) + sum(piece.numel() for piece in pieces)
        if self.stored_bytes > limit_bytes:
            raise NotCapturableError(f"it needs {self.stored_bytes >> 20} MB, more than `capture_limit_gb` leaves")
        self._pieces = [piece.clone() for piece in pieces]
        self._dtypes = [pickler.tensors[group[0]].dtype for group in sharing.values()]

    def values(self) -> dict[str, torch.Tensor]:
        """What is kept of each storage, as flat elements of its first tensor's dtype."""
        return {
            f"storage {number}": piece[: piece.numel() // dtype.itemsize * dtype.itemsize].view(dtype)
            for number, (piece, dtype) in enumerate(zip(self._pieces, self._dtypes, strict=True))
            if piece.numel()
        }

    def _piece(self, views: dict[int, torch.Tensor]) -> torch.Tensor:
        """The bytes to keep of the storage that these views share. Also notes where each view lies in it."""
        first = next(iter(views.values()))
        starts = {index: int(view.storage_offset()) * view.element_size() for index, view in views.items()}
        start = min(starts.values()) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
        ends = (starts[index] + span(view.shape, view.stride()) * view.element_size() for index, view in views.items())
        size = kept = max(ends) - start if first.numel() else 0
        if size > WHOLE_BYTES and not any(view.dtype in INDEX_DTYPES for view in views.values()):
            row = min(SAMPLE_BYTES, max(8, first.shape[-1] * first.element_size() if first.dim() else 8))
            kept = (SAMPLE_BYTES // row | 1) * row
        for index, view in views.items():
            offset = (starts[index] - start) // view.element_size() if size else 0
            self.tensors[index] |= {"storage": len(self.storages), "offset": offset}
        self.storages.append({"bytes": size, "device": first.device.type})
        raw = torch.empty(0, dtype=torch.uint8, device=first.device)
        return raw.set_(first.untyped_storage(), start, (kept,), (1,)) if kept else raw

    def write(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(folder)
        for number, piece in enumerate(self._pieces):
            with open(os.path.join(folder, f"{number}.bin"), "wb") as stream:
                stream.write(host_bytes(piece))
        with open(os.path.join(folder, "objects.pickle"), "wb") as stream:
            stream.write(self.objects)
        with open(os.path.join(folder, "tensors.json"), "w", encoding="utf-8") as table:
            json.dump({"tensors": self.tensors, "storages": self.storages}, table)
