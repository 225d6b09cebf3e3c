"""Copies of a live call's tensors in bounded space, and the few numbers that stand for one in a call's summary."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch

from ..runtime.guarded_memory import PLAIN_TENSORS, host_bytes, raw_bytes

_MAX_TENSOR_ELEMENTS = 1 << 24
_MAX_CALL_ELEMENTS = 1 << 26
_MAX_PROJECTED_ELEMENTS = 1 << 22
_PROJECTIONS = 4
_WIDTH = 2048
_HOST_DIGEST_BYTES = 1 << 16


def is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _sampled(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """A view of at most `limit` elements, spread over the tensor."""
    while tensor.numel() > limit:
        axis = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(*[slice(None)] * axis, slice(None, None, 3))]
    return tensor


def take(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A flat copy of each tensor, or of a sample of it if it is large."""
    limit = _MAX_TENSOR_ELEMENTS
    while sum(min(tensor.numel(), limit) for tensor in tensors.values()) > _MAX_CALL_ELEMENTS:
        limit //= 2
    return {
        name: _sampled(tensor.detach(), limit).clone(memory_format=torch.contiguous_format).view(-1)
        for name, tensor in tensors.items()
    }


def digest(snapshot: torch.Tensor) -> int:
    """A checksum of a snapshot's bits. A large one is first summed in pieces, on its own device."""
    raw = raw_bytes(snapshot)
    if raw.numel() <= _HOST_DIGEST_BYTES:
        return zlib.crc32(host_bytes(raw))
    whole = raw.numel() // (8 * _WIDTH) * (8 * _WIDTH)
    words = raw[:whole].view(torch.int64).view(-1, _WIDTH)
    return zlib.crc32(b"".join(map(host_bytes, (words.sum(0), words.sum(1), raw[whole:]))))


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Weights for rows and for columns. They have random signs, and none is near zero."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.rand(2, _WIDTH, _PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return (drawn + drawn.sign() / 2).to(device)


def _as_doubles(snapshot: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(snapshot).view(-1) if snapshot.is_complex() else snapshot
    return _sampled(real, _MAX_PROJECTED_ELEMENTS).double()


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)


def _projected(values: torch.Tensor) -> torch.Tensor:
    rows, columns = _weights(values.device).unbind()
    if values.numel() <= _WIDTH:
        return values @ columns[: values.numel()]
    matrix = torch.nn.functional.pad(values, (0, -values.numel() % _WIDTH)).view(-1, _WIDTH)
    return (matrix @ columns * rows[: len(matrix)]).sum(0)


def sketch(snapshot: torch.Tensor, before: torch.Tensor | None = None) -> dict[str, Any]:
    """A `protocol.Sketch` of a result. For a modified input, it is of the change from `before`."""
    values = _as_doubles(snapshot)
    non_finite = values.numel() - values.isfinite().sum()
    values = written = _finite(values)
    parts = [values]
    if before is not None:
        parts = [values - _finite(_as_doubles(before)), values]
        written = written * (parts[0] != 0)
    figures = torch.cat([torch.stack([non_finite.double(), written.norm()]), *map(_projected, parts)])
    count, norm, *projections = figures.tolist()
    is_rounded = snapshot.is_floating_point() or snapshot.is_complex()
    epsilon = torch.finfo(snapshot.dtype).eps if is_rounded else 0
    return {
        "non_finite": int(count),
        "norm": norm,
        "projections": projections[:_PROJECTIONS],
        "epsilon": epsilon,
        "afterwards": projections[_PROJECTIONS:],
    }
