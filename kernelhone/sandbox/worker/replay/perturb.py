"""The ways in which a probe's float values, sizes and strides depart from its capture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

# Shift and scale, in units of the captured values' spread.
_DRAWS = {
    "shifted": (1.0, 1.0),
    "negative": (-4.0, 1.0),
    "distant": (30.0, 1.0),
    "far negative": (-30.0, 1.0),
    "large": (0.0, 48.0),
    "huge": (0.0, 2048.0),
    "tiny": (0.0, 1 / 1024),
    # The product of 16 or more such pairs is below -10**4 even after attention's scaling.
    "opposed": (-64.0, 1.0),
    "opposing": (64.0, 1.0),
    "lopsided": (1.0, 1 / 8),
}
# These go to one tensor at a time. On every input at once, they would make any matmul of the inputs ill-conditioned.
EXTREME = ("distant", "far negative", "large", "huge", "tiny", "masked", "infinite", "nan", "confident")
_SAMPLE_ELEMENTS = 1 << 14
_NAN_COUNT = 5
_LOPSIDED_RATIO = 4096
_SAME_SIZE_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class UndefinedProbeError(Exception):
    """The probe is no valid input of the baseline, so it says nothing about a candidate."""


class StrayProbeError(UndefinedProbeError):
    """The baseline took the probe, and then left its tensors or left results unwritten."""


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements of the tensor, as fp64 on the host."""
    return tensor.reshape(-1)[:: max(1, tensor.numel() // _SAMPLE_ELEMENTS) | 1].cpu().double()


def is_data(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Where the tensor holds data. Infinities and the ends of the dtype's range are a mask."""
    return tensor.abs() < min(1e30, torch.finfo(dtype).max)


def redraw(tensor: torch.Tensor, values: str, seed: int, kind: str = "any") -> torch.Tensor:
    """Other values for a float tensor, within the domain that `kind` names."""
    if values == "captured" or kind == "fixed" or not tensor.is_floating_point() or not tensor.numel():
        return tensor
    sampled = sample(tensor)
    ordinary = sampled[is_data(sampled, tensor.dtype)]
    spread = (float(ordinary.square().mean().sqrt()) if ordinary.numel() else 0.0) or 1.0
    if kind in ("unit", "probabilities", "log_probabilities"):
        spread = 1.0
    # Large values must pass 88, where exp overflows fp32, however small the captured ones are.
    spread = max(spread, 1.0) if values in ("large", "huge", "opposed", "opposing") else spread
    shift, scale = _DRAWS.get(values, (0.0, 1.0))
    generator = torch.Generator(tensor.device).manual_seed(seed)
    dtype = tensor.dtype if tensor.element_size() > 1 else torch.float16
    drawn = torch.ones(tensor.shape, dtype=dtype, device=tensor.device)
    drawn.normal_(shift * spread, scale * spread, generator=generator)
    if values == "sparse":
        # Few distinct values, so that there are ties: many exact zeros, a row of them, and a constant row.
        flat, width = drawn.div_(spread).round_().mul_(spread).view(-1), _width(tensor)
        flat[:width], flat[width : 2 * width if len(flat) > 2 * width else 0] = 0, spread
    if values == "lopsided":
        # Beside the first row, each other value is less than half of fp16's last place.
        drawn.view(-1, _width(tensor))[1:] /= _LOPSIDED_RATIO
    drawn = _constrained(drawn, kind, 0 if values == "sparse" else scale * spread / 16)
    drawn.clamp_(torch.finfo(tensor.dtype).min, torch.finfo(tensor.dtype).max)
    if dtype == tensor.dtype:
        _add_special_values(drawn, values, generator)
        if ordinary.numel() < sampled.numel():
            drawn = torch.where(is_data(tensor, dtype), drawn, tensor)
    return drawn.to(tensor.dtype)


def _constrained(drawn: torch.Tensor, kind: str, margin: float) -> torch.Tensor:
    """Maps normally distributed values into a domain. Those of one sign stay `margin` away from zero."""
    if kind in ("positive", "negative"):
        return drawn.abs_().add_(margin).mul_(1 if kind == "positive" else -1)
    if kind == "unit":
        return drawn.sigmoid() if margin else drawn.abs_().div_(2).clamp_(max=1)
    if kind == "unit_norm":
        return torch.nn.functional.normalize(drawn.float(), dim=-1).to(drawn.dtype)
    if kind == "sorted":
        return drawn.sort().values
    if kind == "probabilities":
        return drawn.softmax(-1)
    return drawn.log_softmax(-1) if kind == "log_probabilities" else drawn


def _width(tensor: torch.Tensor) -> int:
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def _add_special_values(drawn: torch.Tensor, values: str, generator: torch.Generator) -> None:
    """Writes a few NaNs, or -inf as an attention mask would: to one element, and to the blocks at a row's ends."""
    if values == "nan":
        drawn.view(-1)[:: drawn.numel() // _NAN_COUNT + 1] = float("nan")
    if values not in ("masked", "infinite"):
        return
    rows = drawn.view(-1, width := _width(drawn))
    parts = [slice(width // 2, width // 2 + 1), slice(width - 1), slice(1, None)]
    if values == "infinite":
        parts.append(slice(None))
        # Whatever is reduced over, some of its groups then start with a masked element, or have no other.
        later = rows[len(parts) :]
        later.masked_fill_(torch.rand(later.shape, generator=generator, device=later.device) < 0.6, float("-inf"))
    for number, part in enumerate(parts[: max(1, len(rows) - 1)]):
        rows[number, part] = float("-inf")


def jitter(tensor: torch.Tensor, seed: int, at_least: float) -> torch.Tensor:
    """Moves each value up or down by a unit in its last place, or by the fraction `at_least` if that is more.

    The direction depends on the magnitude alone, so that ties stay ties. An 8-bit float is exact data, and stays.
    So does a 16-bit float if the fraction is as fine as fp32's last place.
    """
    is_fine = 0 < at_least <= torch.finfo(torch.float32).eps
    if not tensor.is_floating_point() or tensor.element_size() < (4 if is_fine else 2):
        return tensor
    bits = tensor.abs().contiguous().view(_SAME_SIZE_INTEGERS[tensor.element_size()]).int()
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ (bits >> 13) ^ (seed * 7919)) * multiplier
    step = max(at_least, 0.75 * torch.finfo(tensor.dtype).eps)
    moved = torch.where(bits < 0, tensor + tensor * step, tensor - tensor * step)
    return torch.where(moved.isfinite(), moved, tensor)


def resized_shape(shape: Sequence[int], probe: dict[str, Any], domain: dict[str, Any]) -> list[int]:
    """The tensor's shape under the probe. Axes of equal size change together, unless the probe names one."""
    # Offsets have one entry more than there are segments.
    extra = int(domain["kind"] == "offsets")
    resized = []
    for axis, size in enumerate(shape):
        changes = probe["axes"] in ("all", "inner" if axis == len(shape) - 1 else "outer")
        with_its_equals = probe["sizes"].get(str(size - extra), size - extra) if changes else size - extra
        resized.append(probe["dimensions"].get(f"{domain['name']}.shape[{axis}]", with_its_equals) + extra)
    return resized


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The tensor cut or repeated to that shape."""
    for axis, (size, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != size:
            rows = torch.arange(new, device=tensor.device) % size
            tensor = tensor.narrow(axis, 0, new) if new <= size else tensor.index_select(axis, rows)
    return tensor


def gradient_layout(probe: dict[str, Any]) -> str:
    """The layout of the probe's incoming gradients. As its `only`, -1 stands for them."""
    return str(probe["layout"]) if probe["only"] in (None, -1) else "captured"


def lay_out(shape: Sequence[int], captured: Sequence[int], layout: str) -> tuple[list[int], int]:
    """The strides and offset of a layout. Gaps hold poison, which shows if the baseline ignores strides."""
    if layout == "dense" and 0 in captured:
        captured = range(len(shape), 0, -1)
    order = sorted((axis for axis in range(len(shape)) if captured[axis]), key=lambda axis: (captured[axis], -axis))
    if layout == "transposed" and len(order) > 1:
        order[:2] = order[1], order[0]
    if layout == "permuted" and len(order) > 2:
        # Heads and positions change places, as they do between the two usual layouts of attention.
        order[1:3] = order[2], order[1]
    strides, step = [0] * len(shape), 2 if layout == "strided" else 1
    for position, axis in enumerate(order if layout != "expanded" else []):
        strides[axis] = step
        step *= max(1, shape[axis])
        if position == {"padded": 0, "transposed": 0, "permuted": 1, "spaced": len(order) - 2}.get(layout):
            step += 16
    if layout == "wide" and len(order) > 1 and (rows := shape[order[-1]]) > 2:
        # A narrow view of a tensor so wide that its last rows lie past 2**31 elements.
        strides[order[-1]] = max(strides[order[-1]], (3 << 30) // (rows - 1) // 16 * 16)
    return strides, 1 if layout == "offset" else 0
