"""The baseline worker's side of a check: it alone holds the expected results, and it alone compares."""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import tolerance
from .exchange import Exchange
from .memory import poison_value, same_bits
from .replay import Observation, Replay
from .reshape import UndefinedProbeError

# By capture: the results that the workload's own call leaves partly unwritten. Other probes may do so too.
_unwritten: dict[str, set[str]] = {}


def _suspect(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return any(bool(piece.float().isnan().any()) for (piece,) in tolerance.pieces(tensor))
    return bool((tensor == poison_value(tensor.dtype, 0)).any())


class Expected:
    """Raises `UndefinedProbeError` unless the baseline is well defined on the probe."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        probe = request["probe"]
        self._is_real = probe["values"] == "captured" and not probe["sizes"] and probe["layout"] == "captured"
        self.first = self._run(poison=0)
        if not self.first.tensors:
            raise UndefinedProbeError("the baseline returns no tensor and changes none")
        if any(map(_suspect, self.first.tensors.values())):
            self.confirm()

    def _run(self, poison: int) -> Observation:
        observation = Replay(self._request, poison).observe()
        if not observation.in_bounds and not self._is_real:
            raise UndefinedProbeError("the baseline writes out of bounds")
        return observation

    @functools.cached_property
    def _second(self) -> dict[str, torch.Tensor]:
        second = self._run(poison=1)
        return second.unchanged | second.tensors

    def confirm(self) -> None:
        """Run again on other poison. What differs came from memory that nothing wrote, or from a race."""
        first = self.first.tensors
        if any(name not in self._second or self._second[name].shape != first[name].shape for name in first):
            raise UndefinedProbeError("two runs of the baseline give different shapes")
        undefined = {name: tolerance.undefined_count(tensor, self._second[name]) for name, tensor in first.items()}
        if all(undefined[name] == tensor.numel() for name, tensor in first.items()):
            raise UndefinedProbeError("two runs of the baseline agree nowhere")
        names = {name for name, count in undefined.items() if count}
        allowed = _unwritten.setdefault(self._request["probe"]["capture"], set())
        if self._is_real:
            allowed |= names
        elif names - allowed:
            raise UndefinedProbeError(f"the baseline leaves {min(names - allowed)} undefined")

    def written_bytes(self) -> int:
        """A floor on the bytes that any correct call writes: its largest result in memory of its own."""
        unwritten = _unwritten.get(self._request["probe"]["capture"], set())
        own = {name for name, fact in self.first.facts.items() if "sharing" not in fact}
        sizes = [each.nbytes for name, each in self.first.tensors.items() if name in own - unwritten]
        return max(sizes, default=0)

    @functools.cached_property
    def _oracle(self) -> dict[str, torch.Tensor]:
        """The baseline on widened inputs, if it takes them."""
        try:
            wide = Replay(self._request, oracle=True).observe()
        except Exception:
            return {}
        return wide.tensors if wide.in_bounds else {}

    def compare(self, results: dict[str, Any], exchange: Exchange, policy: str, budget: float) -> dict[str, Any]:
        outcome: dict[str, Any] = {"fault": self._contract_fault(results), "oracles": [], "worst_error": 0.0}
        for name, first in self.first.tensors.items():
            if outcome["fault"]:
                break
            got = exchange.receive(results["places"][name], first)
            if all(same_bits(*piece) for piece in tolerance.pieces(first, got)):
                outcome["oracles"].append("the baseline's own bits")
                continue
            self.confirm()
            fault = self._compare_tensor(name, got, policy, budget, outcome)
            outcome["fault"] = fault and f"{name} {fault}"
        return outcome

    def _contract_fault(self, results: dict[str, Any]) -> str:
        if not results["in_bounds"] and self.first.in_bounds:
            return "it writes outside a tensor's bounds"
        if not results["reads_in_bounds"] and self.first.reads_in_bounds:
            return "it reads outside a tensor's bounds"
        ours, theirs = self.first.facts, results["facts"]
        # A candidate may keep state of its own, such as a cache.
        for name in [*ours, *(name for name in theirs if not name.startswith("state "))]:
            if ours.get(name) != theirs.get(name):
                return f"{name}: {theirs.get(name, 'missing')}, where the baseline has {ours.get(name, 'none')}"
        if overwritten := sorted(self.first.unchanged.keys() & results["places"].keys()):
            return f"it changes {overwritten[0]}, which the baseline leaves alone"
        for name, tensor in self.first.tensors.items():
            if results["places"].get(name, (0, -1))[1] != tensor.numel() * tensor.element_size():
                return f"it does not write {name}, which the baseline does"
        return ""

    def _compare_tensor(self, name: str, got: torch.Tensor, policy: str, budget: float, outcome: dict[str, Any]) -> str:
        runs = (self.first.tensors[name], self._second[name])
        if got.is_complex():
            runs, got = (torch.view_as_real(runs[0]), torch.view_as_real(runs[1])), torch.view_as_real(got)
        if not got.is_floating_point():
            from_floats = any(each.is_floating_point() for each in self.first.unchanged.values())
            quantized = got.dtype in (torch.int8, torch.uint8) and from_floats and policy != "exact"
            outcome["oracles"].append("the baseline's integers")
            return tolerance.compare_integers(runs, got, quantized)
        oracle = None if policy == "exact" else self._oracle.get(name)
        if oracle is not None and (oracle.shape != got.shape or not _tracks(runs[0], oracle)):
            oracle = None
        widened = oracle is not None and oracle.element_size() > got.element_size()
        outcome["oracles"].append("the baseline on widened inputs" if widened else "the baseline, within its rounding")
        fault, error = tolerance.compare_floats(runs, oracle if widened else None, got, policy, budget)
        outcome["worst_error"] = max(outcome["worst_error"], error)
        return fault


def _tracks(baseline: torch.Tensor, oracle: torch.Tensor) -> bool:
    """A kernel that reinterprets bits computes something else on wider inputs. That is no oracle."""
    strays = sum(
        int((~tolerance.defined(ours.double(), wide.double())).sum())
        for ours, wide in tolerance.pieces(baseline, oracle)
    )
    return strays <= 0.02 * baseline.numel()
