"""Compares a candidate's results with the expected ones, and tells a bug from rounding.

This runs in the baseline's worker, which alone holds the expected results.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime.guarded_memory import same_bits
from . import tolerance
from .expected import Expected
from .shared_memory import SharedResults

_WIDENED = "the baseline on widened inputs"
_ITSELF = "the baseline, within its rounding"
# For each capture and result, whether widened inputs give nearly the same result on ordinary values.
_widens_well: dict[tuple[str, str], bool] = {}
_ORDINARY: dict[str, Any] = {"values": "fresh", "layout": "captured", "only": None, "stale": None}
_OVERFLOWING = ("distant", "far negative", "large", "huge", "tiny", "opposed")
_DRAWS = 8
_FIRST_DRAWS = 2
# A step of one place in a 16-bit input is as much as a dozen roundings, so only a part of its effect is allowed.
_HALF_NOISE_WEIGHT = 0.25
# An error this many times the limit of a 16-bit result can still come from rounding.
_MAX_ROUNDING_EXCESS = 4


class Comparer:
    """One comparison. `budget` is an error that is allowed whatever the baseline's own is.

    With `only_specials`, the results' values matter only where they are NaN or infinite.
    """

    def __init__(self, expected: Expected, policy: str, budget: float, only_specials: bool = False) -> None:
        self._only_specials = only_specials
        self._expected, self._first, self._policy, self._budget = expected, expected.first, policy, budget
        self._probe = expected.request["probe"]
        self._outcome: dict[str, Any] = {"fault": "", "oracles": [], "worst_error": 0.0}

    def compare(self, results: dict[str, Any], exchange: SharedResults) -> dict[str, Any]:
        """The outcome, as a `protocol.Comparison`. A fault that is only rounding does not end the search for a bug."""
        outcome = self._outcome
        if fault := self._contract_fault(results):
            return outcome | {"fault": fault}
        for name, first in self._first.tensors.items():
            got = exchange.receive(results["byte_ranges"][name], first)
            if all(same_bits(*piece) for piece in tolerance.pieces(first, got)):
                outcome["oracles"].append("the baseline's own bits")
                continue
            outcome["has_other_bits"] = True
            if (
                not self._expected.is_captured_call
                and self._policy != "exact"
                and tolerance.is_within_floors(first, got)
            ):
                outcome["oracles"].append(_ITSELF)
                continue
            self._expected.confirm()
            if fault := self._bug_in(name, got):
                self._expected.require_no_effect_of_layout(name)
                return outcome | {"fault": f"{name} {fault}", "is_rounding": False}
        return outcome

    def _contract_fault(self, results: dict[str, Any]) -> str:
        first = self._first
        if not results["in_bounds"] and first.in_bounds:
            return "it writes outside a tensor's bounds"
        if not results["reads_in_bounds"] and first.reads_in_bounds:
            return "it reads outside a tensor's bounds"
        if not results["race_free"] and first.race_free:
            return "its programs race: one stores where another loads or stores, with no atomic between them"
        if effects := [effect for effect in results["side_effects"] if effect not in first.side_effects]:
            return str(effects[0])
        ours, theirs = first.facts, results["facts"]
        # A candidate may keep state of its own, such as a cache.
        for name in [*ours, *(name for name in theirs if not name.startswith("state "))]:
            if ours.get(name) != theirs.get(name):
                return f"{name}: {theirs.get(name, 'missing')}, where the baseline has {ours.get(name, 'none')}"
        if fault := self._strides_fault(results["strides"]):
            return fault
        if overwritten := sorted(first.unchanged.keys() & results["byte_ranges"].keys()):
            return f"it changes {overwritten[0]}, which the baseline leaves alone"
        for name, tensor in first.tensors.items():
            if results["byte_ranges"].get(name, (0, -1))[1] != tensor.numel() * tensor.element_size():
                return f"it does not write {name}, which the baseline does"
        return ""

    def _strides_fault(self, theirs: dict[str, list[int]]) -> str:
        """Under a layout that the workload never had, only an output that was contiguous must keep its strides.

        Any earlier layer can take a gradient that is contiguous, or laid out as its own result was.
        """
        ours = self._first.strides
        for name in self._first.facts:
            matters = self._probe["layout"] == "captured" or (name.startswith("output") and name not in ours)
            like_input = [strides for own, strides in self._first.input_strides.items() if name.startswith(own)]
            if name.startswith("gradient") and theirs.get(name) in [None, *like_input]:
                continue
            if matters and ours.get(name) != theirs.get(name):
                old, new = (
                    f"strides {side[name]}" if name in side else "contiguous strides" for side in (ours, theirs)
                )
                return f"{name} has {new}, where the baseline has {old}"
        return ""

    def _bug_in(self, name: str, got: torch.Tensor) -> str:
        """What is wrong with the result beyond its precision. A lack of that is noted in the outcome."""
        expected = self._expected
        if self._probe["values"] == "nan" and expected.has_nan:
            return self._lost_nan(name, got)
        runs = (_real(self._first.tensors[name]), _real(expected.second[name]))
        if self._only_specials:
            return self._float_result(name, runs).special_fault(_real(got)) if runs[0].is_floating_point() else ""
        if runs[0].is_floating_point():
            return self._bug_in_floats(name, runs, _real(got))
        from_floats = any(tensor.is_floating_point() for tensor in self._first.unchanged.values())
        quantized = got.dtype in (torch.int8, torch.uint8) and from_floats and self._policy != "exact"
        self._outcome["oracles"].append("the baseline's integers")
        result = tolerance.IntegerResult(runs, quantized)
        for own in self._draws(name, range(_DRAWS), 0) if result.fault(got) else ():
            result.allow(own)
        # Where atomics hand out places, the order in which programs happen to run decides the result.
        for own in self._reordered(name) if self._expected.is_noisy and result.fault(got) else ():
            result.allow(own)
        return result.fault(got)

    def _lost_nan(self, name: str, got: torch.Tensor) -> str:
        """A NaN must come out wherever its input matters. How much further it spreads depends on the tiling."""
        first = self._first.tensors[name]
        if name.startswith("gradient") or not first.is_floating_point():
            return ""
        is_lost = first.float().isnan() & got.to(first.device).float().isfinite()
        if is_lost.any() and (is_lost & self._expected.moved_by_the_nans.get(name, False)).any():
            return "is finite, where the baseline passes on a NaN of its input"
        return ""

    def _draws(self, name: str, numbers: range, jitter: float | None) -> Iterator[torch.Tensor]:
        """More results of the baseline. Under `exact`, its inputs never move."""
        for number in numbers:
            own = self._expected.other_run(number, None if self._policy == "exact" else jitter).get(name)
            if own is not None and own.shape == self._first.tensors[name].shape:
                yield _real(own)

    def _bug_in_floats(self, name: str, runs: tuple[torch.Tensor, torch.Tensor], got: torch.Tensor) -> str:
        outcome = self._outcome
        if self._expected.needs_other_kernels and self._policy != "exact":
            # The oracle would need kernels of its own too, so it is asked only if the baseline cannot settle this.
            result = tolerance.FloatResult(runs, None, self._specials, is_noisy=self._expected.is_noisy)
            if not result.special_fault(got) and self._passes(result, result.errors(got), name, range(_FIRST_DRAWS)):
                outcome["oracles"].append(_ITSELF)
                return ""
        result = self._float_result(name, runs)
        if fault := result.special_fault(got):
            return fault
        errors = result.errors(got)
        outcome["worst_error"] = max(outcome["worst_error"], errors.worst)
        if self._passes(result, errors, name, range(_FIRST_DRAWS)):
            return ""
        is_rounding = self._policy != "exact" and self._could_be_rounding(result, errors, name)
        if (is_rounding or self._policy == "exact") and self._passes(result, errors, name, range(_FIRST_DRAWS, _DRAWS)):
            return ""
        if self._policy != "exact" and self._passes_beside_reorderings(result, errors, name):
            return ""
        limits = result.limits(self._policy, self._budget)
        if is_rounding and limits.excess(errors) > outcome.get("excess", 0):
            fault = f"{name} {limits.complaint(errors, self._policy)}"
            outcome |= {"fault": fault, "is_rounding": True, "excess": limits.excess(errors)}
        return "" if is_rounding else limits.complaint(errors, self._policy)

    def _passes(self, result: tolerance.FloatResult, errors: tolerance.Errors, name: str, numbers: range) -> bool:
        """Whether the errors are within the limits, once these have learned from as many more draws as are needed."""
        inputs = [tensor for tensor in self._first.unchanged.values() if tensor.is_floating_point()]
        has_halves = any(tensor.element_size() == 2 for tensor in [*inputs, *self._first.tensors.values()])
        weight = _HALF_NOISE_WEIGHT if has_halves and self._policy != "exact" else 1
        for number in numbers:
            if result.limits(self._policy, self._budget).excess(errors) <= 1:
                break
            for own in self._draws(name, range(number, number + 1), 0):
                result.allow(own, weight)
            for own in self._draws(name, range(number, number + 1), None) if self._expected.is_noisy else ():
                result.allow(own)
        return result.limits(self._policy, self._budget).excess(errors) <= 1

    def _passes_beside_reorderings(self, result: tolerance.FloatResult, errors: tolerance.Errors, name: str) -> bool:
        """Whether the baseline differs from itself as much when it adds in another order. That takes compiling."""
        if errors.is_a_wrong_scale or result.limits(self._policy, self._budget).excess(errors) > _MAX_ROUNDING_EXCESS:
            return False
        # This step is too small to move a 16-bit input, so it shows the noise of the fp32 arithmetic alone.
        nudged = self._draws(name, range(_FIRST_DRAWS), torch.finfo(torch.float32).eps)
        for own in itertools.chain(nudged, self._reordered(name)):
            result.allow(own)
            if result.limits(self._policy, self._budget).excess(errors) <= 1:
                return True
        return False

    def _reordered(self, name: str) -> Iterator[torch.Tensor]:
        for results in self._expected.reordered_runs() if self._policy != "exact" else ():
            if name in results and results[name].shape == self._first.tensors[name].shape:
                yield _real(results[name])

    def _could_be_rounding(self, result: tolerance.FloatResult, errors: tolerance.Errors, name: str) -> bool:
        """Whether computing in bf16 would explain the errors. Moving the inputs by that much shows its effect."""
        if errors.is_a_wrong_scale or errors.worst >= 1:
            return False
        if result.limits(self._policy).excess(errors) <= _MAX_ROUNDING_EXCESS:
            return True
        coarse = copy.copy(result)
        for own in self._draws(name, range(_FIRST_DRAWS), tolerance.COARSE_EPS / 2):
            coarse.allow(own)
        limits = coarse.limits(self._policy)
        floor = tolerance.COARSE_EPS
        return tolerance.Limits(limits.worst + 2 * floor, limits.rms + floor / 2).excess(errors) <= 1

    def _float_result(self, name: str, runs: tuple[torch.Tensor, torch.Tensor]) -> tolerance.FloatResult:
        expected, is_exact = self._expected, self._policy == "exact"
        is_complex = self._first.tensors[name].is_complex()
        oracle, title = (None, _ITSELF) if is_exact or is_complex else self._best_oracle(name)
        cancels = oracle is None and not is_exact and self._cancels(name)
        if cancels:
            oracle, title = expected.oracle("baseline", name, near=False), _WIDENED
        self._outcome["oracles"].append(title)
        return tolerance.FloatResult(runs, oracle, self._specials, cancels, expected.is_noisy)

    @property
    def _specials(self) -> tolerance.Specials:
        if self._expected.is_captured_call:
            return "all"
        return "none" if self._probe["values"] in _OVERFLOWING else "infinities"

    def _best_oracle(self, name: str) -> tuple[torch.Tensor | None, str]:
        expected = self._expected
        reference = expected.request["reference"]
        if reference and (oracle := expected.oracle("reference", name)) is not None:
            return oracle, f"the reference `{reference['name']}`"
        oracle = expected.oracle("baseline", name)
        if oracle is not None and oracle.element_size() > self._first.tensors[name].element_size():
            return oracle, _WIDENED
        return None, _ITSELF

    def _cancels(self, name: str) -> bool:
        """Whether the result is mostly rounding error: widening changes it here, but not on ordinary values."""
        expected = self._expected
        wide = expected.oracle("baseline", name, near=False)
        if wide is None or wide.is_complex() or expected.oracle("baseline", name) is not None:
            return False
        if (key := (self._probe["capture"], name)) not in _widens_well:
            ordinary = Expected(expected.request | {"probe": self._probe | _ORDINARY})
            _widens_well[key] = name in ordinary.first.tensors and ordinary.oracle("baseline", name) is not None
        return _widens_well[key]


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
