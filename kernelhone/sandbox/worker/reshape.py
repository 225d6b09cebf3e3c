"""The three ways in which a probe departs from its capture: values, sizes and strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .freeze import INDEX_DTYPES

# Shift and scale, in units of the captured values' spread.
_DRAWS = {"fresh": (0.0, 1.0), "shifted": (1.0, 1.0), "large": (0.0, 48.0), "tiny": (0.0, 1 / 1024)}
_SAMPLE = 1 << 14
_DRAWN_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INDEX_DTYPES)


class UndefinedProbeError(Exception):
    """The probe is no valid input of the baseline, so it says nothing about a candidate."""


def redraw(tensor: torch.Tensor, values: str, seed: int) -> torch.Tensor:
    if values == "captured" or not tensor.is_floating_point() or not tensor.numel():
        return tensor
    sample = tensor.reshape(-1)[:: max(1, tensor.numel() // _SAMPLE) | 1].cpu().double()
    ordinary = sample[sample.abs() < 1e30]
    spread = (float(ordinary.square().mean().sqrt()) if ordinary.numel() else 0.0) or 1.0
    # Large values must pass 88, where exp overflows fp32, however small the captured ones are.
    spread = max(spread, 1.0) if values == "large" else spread
    shift, scale = _DRAWS[values]
    generator = torch.Generator(tensor.device).manual_seed(seed)
    dtype = tensor.dtype if tensor.element_size() > 1 else torch.float16
    drawn = torch.ones(tensor.shape, dtype=dtype, device=tensor.device)
    drawn.normal_(shift * spread, scale * spread, generator=generator)
    drawn.clamp_(torch.finfo(tensor.dtype).min, torch.finfo(tensor.dtype).max)
    if ordinary.numel() < sample.numel() and dtype == tensor.dtype:
        # Infinities and the like are a mask, not data.
        drawn = torch.where(tensor.abs() < min(1e30, torch.finfo(dtype).max), drawn, tensor)
    return drawn.to(tensor.dtype)


def redraw_integers(tensor: torch.Tensor, values: str, seed: int, are_data: bool) -> torch.Tensor:
    """Within the captured range, which is widened if it holds one value. Indices stay as they are."""
    if values == "captured" or not are_data or not tensor.numel() or tensor.dtype not in _DRAWN_INTEGERS:
        return tensor
    low, high = (0, 1) if tensor.dtype == torch.bool else (int(tensor.min()), int(tensor.max()))
    if low == high:
        low, high = (low, low + 100) if low + 100 <= torch.iinfo(tensor.dtype).max else (low - 100, low)
    generator = torch.Generator(tensor.device).manual_seed(seed)
    stop = min(high + 1, torch.iinfo(torch.int64).max)
    return torch.randint(low, stop, tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)


def resize(tensor: torch.Tensor, sizes: dict[str, int], axes: str) -> torch.Tensor:
    """Dimensions of equal size are taken to be tied, and change together."""
    original = tensor
    for axis, size in enumerate(original.shape):
        inner = axis == original.dim() - 1
        if str(size) in sizes and axes in ("all", "inner" if inner else "outer"):
            new = sizes[str(size)]
            rows = torch.arange(new, device=tensor.device) % size
            tensor = tensor.narrow(axis, 0, new) if new <= size else tensor.index_select(axis, rows)
    return tensor


def fold_indices(original: torch.Tensor, tensor: torch.Tensor, sizes: dict[str, int]) -> torch.Tensor:
    """Bring a resized tensor's indices into the range of any size that shrank."""
    if tensor.dtype not in INDEX_DTYPES or not tensor.numel():
        return tensor
    for old, new in sizes.items():
        largest = int(tensor.max())
        if new <= largest <= int(old):
            # A largest value equal to the size is a length or an offset; a smaller one may be an index.
            tensor = tensor.clamp(max=new) if largest == int(old) else torch.where(tensor > 0, tensor % new, tensor)
    if _distinct(original) and not _distinct(tensor):
        raise UndefinedProbeError("distinct indices would repeat")
    return tensor


def _distinct(indices: torch.Tensor) -> bool:
    return bool(indices.unique().numel() == indices.numel())


def lay_out(tensor: torch.Tensor, captured: Sequence[int], layout: str) -> tuple[list[int], int]:
    """Strides and an offset. Gaps hold poison, so a baseline that ignores strides gives itself away."""
    layout = layout if tensor.is_floating_point() else "captured"
    order = sorted((axis for axis in range(tensor.dim()) if captured[axis]), key=lambda axis: (captured[axis], -axis))
    if layout == "transposed" and len(order) > 1:
        order[:2] = order[1], order[0]
    strides, step = [0] * tensor.dim(), 1
    for position, axis in enumerate(order):
        strides[axis] = step
        step *= max(1, tensor.shape[axis])
        if position == 0 and layout in ("padded", "transposed"):
            step += 16
    return strides, int(layout == "offset")
