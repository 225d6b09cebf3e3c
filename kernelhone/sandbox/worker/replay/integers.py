"""Makes a probe's integer tensors: indices, lengths, segments and flags that fit its sizes and follow its pattern."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from .perturb import UndefinedProbeError, resize

_LENGTH_FACTOR = 16
# Up to 256, even bf16 holds a length exactly. Far beyond that, one element more or less changes too little to show.
_LONG = 260
_SEGMENTS = ("counts", "offsets", "starts", "ends")
_DRAWN_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Segments that are all multiples of this much or more were padded to a block.
_MIN_ALIGNMENT = 8
_MAX_CHOICES = 8
_FIRST_COUNTED: dict[str | int | None, int] = {"counting from 1": 1, "counting from 2": 2}
_SAMPLE_ELEMENTS = 4099


def length_factor(longest: int) -> int:
    """How many times as long the pattern `longer` makes the lengths, and so their table of pages."""
    return max(_LENGTH_FACTOR, -(-_LONG // max(1, longest)))


@dataclass
class Integers:
    """One captured integer tensor, and what a probe asks of it. `bound` is its domain's under the probe's sizes."""

    captured: torch.Tensor
    domain: dict[str, Any]
    shape: list[int]
    bound: int | None
    pattern: str | int | None
    seed: int

    def __post_init__(self) -> None:
        self._old_bound = math.prod(self.domain["bound"]) if self.domain["bound"] else None
        self._generator = torch.Generator().manual_seed(self.seed)

    def build(self, values: str) -> torch.Tensor:
        kind, captured = self.domain["kind"], self.captured
        if self.pattern == "large":
            top = torch.iinfo(captured.dtype).max
            drawn = torch.randint(top // 4, top // 2, self.shape, generator=self._generator, device="cpu")
            return drawn.to(captured.device, captured.dtype)
        if self.pattern in _FIRST_COUNTED:
            return (
                torch.arange(self.shape[0], dtype=captured.dtype, device=captured.device) + _FIRST_COUNTED[self.pattern]
            )
        if kind == "data":
            return _redrawn(resize(captured, self.shape), values, self.seed)
        is_as_captured = self.pattern is None and self.bound == self._old_bound and list(captured.shape) == self.shape
        if is_as_captured or kind in ("any", "fixed") or not (captured.numel() and math.prod(self.shape)):
            return resize(captured, self.shape)
        # With the workload's default device set, a tensor made here would not be where the generator is.
        with torch.device("cpu"):
            return self._build(captured.cpu().long()).to(captured.device, captured.dtype)

    def _build(self, captured: torch.Tensor) -> torch.Tensor:
        kind = self.domain["kind"]
        if kind in _SEGMENTS:
            return self._segments(captured)
        resized = resize(captured, self.shape)
        if kind == "flags":
            return self._flags(resized)
        is_special = (resized < 0) | torch.isin(resized, torch.tensor(self.domain["special"], dtype=torch.int64))
        if self.pattern == "repeated" and is_special.flatten()[0] and not is_special.all():
            # A lopsided sum has its large term in the first place, so that is not left to padding.
            resized, is_special = resized.contiguous().clone(), is_special.contiguous()
            resized.view(-1)[0], is_special.view(-1)[0] = resized[~is_special][0], False
        ordinary = self._lengths(resized) if kind == "lengths" else self._indices(resized, ~is_special)
        special = resized.masked_fill(resized.eq(end := self._old_bound or 0), self._moved(end))
        built = torch.where(is_special, special, ordinary).contiguous()
        if isinstance(self.pattern, int):
            # A value that is new to the domain comes from an option, and replaces the option's old one.
            is_new = self.pattern not in self.domain["special"]
            built.masked_fill_(self._some_places() | (is_special & is_new), self._moved(self.pattern))
        if self.pattern in ("mostly special", "all special"):
            # A long run of padding leaves whole blocks and chunks with nothing to do.
            count = built.numel() if self.pattern == "all special" else built.numel() * 3 // 4
            built.view(-1)[:count] = self._moved(self.domain["special"][0])
        return built

    def _moved(self, special: int) -> int:
        """An index one past the end may stand for padding, and moves with the end."""
        return self.bound if self.bound is not None and special == self._old_bound else special

    def _some_places(self) -> torch.Tensor:
        """The first place, the last, and about a quarter of the others. The second is left, so that some work is."""
        chosen = torch.rand(math.prod(self.shape), generator=self._generator) < 0.25
        chosen[0] = chosen[-1] = True
        chosen[1:2] = False
        return chosen.view(self.shape)

    def _flags(self, flags: torch.Tensor) -> torch.Tensor:
        if self.pattern == "shuffled":
            return torch.randint(2, self.shape, generator=self._generator)
        if self.pattern in ("all", "none"):
            return torch.full_like(flags, self.pattern == "all")
        return 1 - flags if self.pattern == "flipped" else flags

    def _lengths(self, lengths: torch.Tensor) -> torch.Tensor:
        longest = limit = int(self.captured.max())
        if self._old_bound and self.bound is not None:
            # Where no length reached the bound, they may be positions, which must stay below it.
            limit = max(0, self.bound if longest == self._old_bound else self.bound - 1)
            # The longest reaches the new bound, or a size just past a threshold would change nothing.
            if self.bound != self._old_bound and longest > 0:
                lengths = (lengths * limit // longest).clamp(min=min(1, limit)).where(lengths > 0, lengths)
        if self.pattern == "full":
            return torch.full_like(lengths, limit)
        if self.pattern == "uneven":
            return torch.randint(1, max(1, limit) + 1, self.shape, generator=self._generator)
        if self.pattern == "longer":
            return torch.where(lengths > 0, lengths * length_factor(longest) - 1, lengths)
        return self._shortened(lengths)

    def _shortened(self, lengths: torch.Tensor) -> torch.Tensor:
        if self.pattern == "empty":
            return lengths.masked_fill(self._some_places().view(-1)[: lengths.numel()].view(lengths.shape), 0)
        if self.pattern != "shorter":
            return lengths
        # The first loses one, the second becomes 1, and the others lose up to half.
        kept = torch.linspace(1, 0.5, lengths.numel())
        kept[1:2] = 0
        return torch.where(lengths > 1, (lengths * kept.view(lengths.shape) - 1).clamp(min=1).long(), lengths)

    def _segments(self, captured: torch.Tensor) -> torch.Tensor:
        kind = self.domain["kind"]
        old = segment_lengths(captured, kind, self._old_bound)
        alignment = math.gcd(*old.tolist())
        alignment = alignment if alignment >= _MIN_ALIGNMENT and len(old.unique()) > 1 else 1
        counts = resize(old, [self.shape[0] - (kind == "offsets")]) // alignment
        if self.pattern == "empty":
            counts = counts.clone()
            counts[::2] = 0
            counts[1:2].clamp_(min=1)
        elif self.bound is None or self.pattern == "shorter":
            counts = self._shortened(counts)
        elif self.pattern == "uneven":
            counts = (torch.rand(len(counts), generator=self._generator) ** 2 * 1024).long() + 1
        elif self.pattern == "full":
            counts = torch.ones_like(counts)
            counts[len(counts) // 2 : len(counts) // 2 + 1] = 1 << 20
        if self.bound is not None and (self.pattern != "shorter" or int(counts.sum()) * alignment > self.bound):
            counts = _adding_up_to(counts, self.bound, alignment)
        ends = (counts := counts * alignment).cumsum(0)
        offsets = torch.nn.functional.pad(ends, (1, 0))
        return {"counts": counts, "ends": ends, "starts": offsets[:-1], "offsets": offsets}[kind]

    def _indices(self, indices: torch.Tensor, is_ordinary: torch.Tensor) -> torch.Tensor:
        domain, count = self.domain, int(is_ordinary.sum())
        if not count or (isinstance(self.pattern, int) and self._still_fits()):
            return indices
        seen = indices[is_ordinary]
        # A table's first entry may be kept for padding, so zero is used only where it was seen or is asked for.
        low = 0 if self.pattern == "edges" or domain["kind"] == "permutation" else min(1, int(seen.min()))
        stop = int(seen.max()) + 1 if self.bound is None else self.bound
        # A bound is a guess, which only a probe of the edges need trust.
        if self.bound == self._old_bound and self.pattern != "edges":
            stop = int(seen.max()) + 1
        pool = torch.arange(min(low, max(0, stop - 1)), stop)
        pool = pool[~torch.isin(pool, torch.tensor(domain["special"], dtype=torch.int64))]
        if not len(pool) or (domain["kind"] == "permutation" and len(pool) != count):
            raise UndefinedProbeError("its indices do not fit the sizes")
        drawn = self._draw(pool, is_ordinary)
        return drawn.sort().values if domain["is_sorted"] else drawn

    def _still_fits(self) -> bool:
        return self.bound == self._old_bound and list(self.captured.shape) == self.shape

    def _draw(self, pool: torch.Tensor, is_ordinary: torch.Tensor) -> torch.Tensor:
        """Indices from the pool, which are distinct where the domain's are. The pool's two ends are among them."""
        distinct, count = self.domain["distinct"], int(is_ordinary.sum())
        width = self.shape[-1] if len(self.shape) > 1 and distinct != "nowhere" else 1
        # Long rows of indices that may repeat were distinct by chance. Short ones may be a choice of experts.
        width = 1 if distinct == "everywhere" and self.domain["may_repeat"] and width > _MAX_CHOICES else width
        inner = pool[1:-1][torch.randperm(max(0, len(pool) - 2), generator=self._generator)]
        pool = torch.cat([pool[-1:], pool[:-1][:1], inner])
        drawn = torch.zeros(self.shape, dtype=torch.int64)
        if distinct == "everywhere" and self.pattern != "repeated" and count <= len(pool):
            drawn[is_ordinary] = pool[torch.randperm(count, generator=self._generator)]
            return drawn
        if width > len(pool) or (distinct == "everywhere" and not self.domain["may_repeat"]):
            raise UndefinedProbeError("distinct indices would repeat")
        if self.pattern == "repeated":
            pool = pool[-(width + 1) :]
        # Each row takes neighbours in the shuffled pool, which makes it distinct.
        starts = torch.randint(len(pool), (drawn.numel() // width, 1), generator=self._generator)
        if self.pattern == "repeated":
            starts[::2] = starts[1::4] = 0
        starts[0], starts[-1] = 0, self.pattern != "repeated"
        return pool[(starts + torch.arange(width)) % len(pool)].view(self.shape)


def segment_lengths(tensor: torch.Tensor, kind: str, total: int | None) -> torch.Tensor:
    """The lengths that a tensor of that kind states."""
    if kind == "ends":
        return torch.nn.functional.pad(tensor, (1, 0)).diff()
    if kind == "starts":
        return torch.nn.functional.pad(tensor, (0, 1), value=total or 0).diff()
    return tensor.diff() if kind == "offsets" else tensor


def _adding_up_to(weights: torch.Tensor, total: int, alignment: int) -> torch.Tensor:
    """Counts of `alignment` each, in proportion to the weights. Only a weight of zero gives an empty segment."""
    if not total:
        return torch.zeros_like(weights)
    is_used = weights > 0
    spare = total // alignment - int(is_used.sum())
    if total % alignment or spare < 0 or not is_used.any():
        raise UndefinedProbeError("its segments do not fit the sizes")
    shares = (weights - is_used.long() if (weights > 1).any() else weights).cumsum(0)
    return is_used + segment_lengths(shares * spare // shares[-1], "ends", None)


def _redrawn(tensor: torch.Tensor, values: str, seed: int) -> torch.Tensor:
    """Draws integers within the captured range, which is widened if it holds one value."""
    if values == "captured" or not tensor.numel() or tensor.dtype not in _DRAWN_DTYPES:
        return tensor
    low, high = int(tensor.min()), int(tensor.max())
    if low == high:
        low, high = (low, low + 100) if low + 100 <= torch.iinfo(tensor.dtype).max else (low - 100, low)
    limits = torch.iinfo(tensor.dtype)
    if high - low > 0.9 * (limits.max - limits.min):
        low, high = limits.min, limits.max
    generator = torch.Generator(tensor.device).manual_seed(seed)
    stop = min(high + 1, torch.iinfo(torch.int64).max)
    drawn = torch.randint(low, stop, tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)
    # Sums of values at the end of the range are the ones that overflow.
    if values == "far negative":
        return drawn.clamp_(max=low + (high - low) // 8)
    return drawn.clamp_(min=high - (high - low) // 8) if values == "distant" else drawn


def invent(domain: dict[str, Any]) -> torch.Tensor:
    """Contents for a tensor that the workload never passed. Of floats and flags it gives a sample, to be repeated."""
    shape, kind, bound = domain["shape"], domain["kind"], math.prod(domain["bound"])
    count, generator = math.prod(shape), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        if kind == "offsets":
            lengths = _adding_up_to(torch.arange(count - 1) * 2 + 3, bound, 1)
            return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        if kind == "lengths":
            return torch.linspace(bound, bound // 3 + 1, count).long().view(shape)
        if kind == "indices":
            return resize(torch.randperm(bound, generator=generator), [count]).view(shape)
        if kind == "flags":
            return torch.arange(min(count, _SAMPLE_ELEMENTS)) % 3 != 1
        return (torch.rand(min(count, _SAMPLE_ELEMENTS), generator=generator) + 0.25) * (
            -0.5 if kind == "negative" else 1
        )
