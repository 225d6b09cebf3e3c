"""How far a candidate's tensor may lie from the baseline's. No bound is a flat `atol`.

An element's error is its distance from the reference, over the reference's size there plus the RMS of its row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

# Multiples of the baseline's own error: against the oracle, or between two of its runs.
WORST_FACTOR = 4.0
RMS_FACTOR = 2.0
# Where two runs of the baseline differ by this much, the element has no defined value.
UNDEFINED_ERROR = 0.05
# The share of a quantized output that may move, by one step.
QUANTIZED_SHARE = 1e-3
# The relative step of bf16, which is the coarsest rounding that still counts as a choice of precision.
COARSE_EPS = 2.0**-7
# Rounding to nearest leaves a result's scale alone, and truncating to TF32 changes it by less than this.
_MAX_BIAS = 2e-3
_MIN_ELEMENTS_FOR_BIAS = 16
_PIECE_ELEMENTS = 1 << 22
# Where the baseline's own NaNs and infinities must be matched: everywhere, only at its infinities, or nowhere.
Specials = Literal["all", "infinities", "none"]


@dataclass
class Errors:
    """The relative errors of one tensor. `along` adds up their parts in the direction of the reference."""

    worst: float = 0.0
    squares: float = 0.0
    count: int = 0
    along: float = 0.0
    reference_squares: float = 0.0

    def add(self, errors: torch.Tensor, reference: torch.Tensor, count: int) -> None:
        sums = [errors.abs().max(), errors.square().sum(), (errors * reference).sum(), reference.square().sum()]
        worst, squares, along, reference_squares = torch.stack(sums).tolist()
        self.worst = max(self.worst, worst)
        self.squares += squares
        self.along += along
        self.reference_squares += reference_squares
        self.count += count

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(1, self.count))

    @property
    def is_a_wrong_scale(self) -> bool:
        """Whether the error is nearly all one factor on the whole tensor, which rounding does not produce."""
        if self.count < _MIN_ELEMENTS_FOR_BIAS or not self.reference_squares:
            return False
        bias = self.along / self.reference_squares
        return abs(bias) > _MAX_BIAS and bias * self.along > 0.95 * self.squares


@dataclass
class Limits:
    """The largest errors that are allowed."""

    worst: float
    rms: float

    def excess(self, errors: Errors) -> float:
        """How many times its limit the larger error is."""
        pairs = ((errors.worst, self.worst), (errors.rms, self.rms))
        return max(error / limit if limit else math.inf if error else 0 for error, limit in pairs)

    def complaint(self, errors: Errors, policy: str) -> str:
        is_worst = errors.worst > self.worst
        kind, error, limit = ("a worst", errors.worst, self.worst) if is_worst else ("an RMS", errors.rms, self.rms)
        return f"has {kind} relative error of {error:.2g}, where policy `{policy}` allows {limit:.2g}"


def pieces(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yields the tensors' rows, a bounded number at a time, on the first one's device."""
    first = tensors[0]
    if not first.numel():
        return
    width = first.shape[-1] if first.dim() else 1
    # A short row's RMS is too noisy to be a scale.
    matrices = [tensor.reshape(-1, width) if width >= 16 else tensor.reshape(1, -1) for tensor in tensors]
    height, width = matrices[0].shape
    rows = max(1, _PIECE_ELEMENTS // width)
    for row in range(0, height, rows):
        for column in range(0, width, _PIECE_ELEMENTS):
            yield [matrix[row : row + rows, column : column + _PIECE_ELEMENTS].to(first.device) for matrix in matrices]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.element_size() >= 4 else tensor.float()


def _scale(reference: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    size = reference.nan_to_num(0, 0, 0).abs()
    peak = size.amax(dim=1, keepdim=True).clamp(min=torch.finfo(size.dtype).tiny)
    row_rms = peak * (size / peak).square().mean(dim=1, keepdim=True).sqrt()
    # A row whose terms cancel exactly has no scale of its own, and borrows that of the others.
    return size + torch.where(row_rms > 0, row_rms, row_rms.mean()) + torch.finfo(dtype).tiny


def _equal(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def defined(first: torch.Tensor, second: torch.Tensor, is_noisy: bool = False) -> torch.Tensor:
    """A mask of the elements on which two runs of the baseline, on different poison, agree.

    The runs of a noisy baseline, such as one that adds under locks, may differ by any finite amount.
    """
    if not first.is_floating_point():
        return first == second
    left, right = _widened(first), _widened(second)
    is_near = (left - right).abs() / _scale(left, first.dtype) < (math.inf if is_noisy else UNDEFINED_ERROR)
    return _equal(left, right) | is_near


def undefined_count(first: torch.Tensor, second: torch.Tensor, is_noisy: bool) -> int:
    return sum(int((~defined(left, right, is_noisy)).sum()) for left, right in pieces(first, second))


def _floors(dtype: torch.dtype, count: int, has_oracle: bool) -> tuple[float, float]:
    """The errors that are always allowed, for the worst element and for the RMS. They follow the dtype's rounding."""
    eps = torch.finfo(dtype).eps
    if dtype.itemsize >= 4:
        # A kernel that accumulates in fp32 does so on widened inputs too, so the oracle hides that error.
        return 128 * eps, 16 * eps
    return (eps, eps / math.sqrt(max(1, count))) if has_oracle else (4 * eps, eps / 2)


class FloatResult:
    """One float result of the baseline, from two runs, against which other versions of it are measured.

    A result that `cancels` to about nothing has no size of its own, so the baseline's largest error stands in.
    """

    def __init__(
        self,
        runs: tuple[torch.Tensor, torch.Tensor],
        oracle: torch.Tensor | None,
        specials: Specials = "all",
        cancels: bool = False,
        is_noisy: bool = False,
    ) -> None:
        self._runs, self._oracle, self._specials = runs, oracle, specials
        self._cancels, self._is_noisy = cancels, is_noisy
        # The largest errors that the baseline itself has shown.
        self._worst = self._rms = 0.0
        self._count = 0
        for run in runs if oracle is not None or runs[0] is not runs[1] else ():
            self.allow(run)

    def allow(self, own: torch.Tensor, weight: float = 1) -> None:
        """Counts another result of the baseline as its own error."""
        errors = self.errors(own)
        self._worst, self._rms = max(self._worst, weight * errors.worst), max(self._rms, weight * errors.rms)
        self._count = errors.count

    def limits(self, policy: str, budget: float = 0) -> Limits:
        floors = (0.0, 0.0)
        if policy != "exact":
            floors = _floors(self._runs[0].dtype, self._count, self._oracle is not None)
        worst, rms = floors[0] + WORST_FACTOR * self._worst, floors[1] + RMS_FACTOR * self._rms
        return Limits(max(budget, worst), max(budget, rms))

    def _pieces(self, other: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Yields where the baseline is defined, and the baseline, the oracle and `other` in one wide dtype."""
        for first, second, wide, theirs in pieces(
            *self._runs, self._runs[0] if self._oracle is None else self._oracle, other
        ):
            baseline = _widened(first)
            yield [defined(first, second, self._is_noisy), baseline, wide.to(baseline.dtype), _widened(theirs)]

    def special_fault(self, got: torch.Tensor) -> str:
        """Names a NaN or an infinity that only one side has."""
        for mask, baseline, wide, candidate in self._pieces(got):
            overflows = baseline.isnan() | baseline.isposinf()
            # Next to an overflow of the baseline, a candidate may overflow too.
            if self._specials == "none" and overflows.any():
                continue
            if self._specials != "all":
                mask &= baseline.isfinite() if self._specials == "none" else ~baseline.isnan()
            # Where only the narrow run overflowed, a finite result is no worse.
            excused = ~baseline.isfinite() & wide.isfinite() & candidate.isfinite()
            special = mask & ~(baseline.isfinite() & candidate.isfinite()) & ~_equal(baseline, candidate) & ~excused
            if special.any():
                return f"holds {float(candidate[special][0])} where the baseline holds {float(baseline[special][0]):g}"
        return ""

    def errors(self, other: torch.Tensor) -> Errors:
        """The errors of another version, where both it and the baseline are finite."""
        errors = Errors()
        for mask, baseline, wide, theirs in self._pieces(other):
            mask &= baseline.isfinite()
            reference = torch.where(mask, torch.where(wide.isfinite(), wide, baseline), 0)
            scale = _scale(reference, self._runs[0].dtype)
            if self._cancels:
                scale = scale + torch.where(mask, baseline - reference, 0).abs().max()
            mask &= theirs.isfinite()
            errors.add(torch.where(mask, (theirs - reference) / scale, 0), reference / scale, int(mask.sum()))
        return errors


def is_within_floors(baseline: torch.Tensor, got: torch.Tensor) -> bool:
    """Whether a result is so near the baseline's that it would pass against any oracle, so that none need be run."""
    if not baseline.is_floating_point():
        return False
    result, eps = FloatResult((baseline, baseline), None), torch.finfo(baseline.dtype).eps
    floors = _floors(baseline.dtype, 1, False) if baseline.element_size() >= 4 else (eps, eps / 16)
    return Limits(*floors).excess(result.errors(got)) <= 1 and not result.special_fault(got)


class IntegerResult:
    """One integer result of the baseline. Computed from floats, some of its elements may hang on rounding."""

    def __init__(self, runs: tuple[torch.Tensor, torch.Tensor], quantized: bool) -> None:
        self._first, self._quantized = runs[0], quantized
        self._is_defined = runs[0] == runs[1]
        self._is_unstable = torch.zeros_like(self._is_defined)
        self._most_changed = 0

    def allow(self, own: torch.Tensor) -> None:
        """Counts the elements that differ in another result of the baseline as unstable."""
        self._is_unstable |= (changed := own != self._first)
        self._most_changed = max(self._most_changed, int(changed.sum()))

    def fault(self, got: torch.Tensor) -> str:
        got = got.to(self._first.device)
        wrong = self._is_defined & (self._first != got)
        if not (changed := int(wrong.sum())):
            return ""
        is_rare = self._quantized and changed <= QUANTIZED_SHARE * got.numel()
        if is_rare and int((self._first[wrong].short() - got[wrong].short()).abs().max()) == 1:
            return ""
        # A few draws cannot show every unstable element.
        on_stable = int((wrong & ~self._is_unstable).sum())
        is_noise = changed <= 2 * self._most_changed and on_stable <= changed // 10
        return "" if is_noise else f"differs in {changed} of {got.numel()} places"
