"""PyTorch promises no order among ties in `topk` or a sort, and none at all in `topk(sorted=False)`.

A kernel cannot copy what PyTorch happens to do there, so it may give the stable, sorted order instead.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..replay.perturb import EXTREME, UndefinedProbeError
from .comparison import Comparer
from .expected import Expected
from .shared_memory import SharedResults


def _top_k(tensor: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = (part.narrow(dim, 0, k).contiguous() for part in _sort(tensor, dim, largest))
    return torch.return_types.topk((values, indices))


def _sort(tensor: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return tensor.sort(dim=dim, descending=descending, stable=True)


def _argsort(*args: Any, **kwargs: Any) -> Any:
    return _sort(*args, **kwargs).indices


_STABLE: dict[Any, Any] = {
    getattr(owner, name): stable
    for name, stable in (("topk", _top_k), ("sort", _sort), ("argsort", _argsort))
    for owner in (torch, torch.Tensor)
}
_KEYWORDS = {"k", "dim", "largest", "sorted", "descending", "stable"}
# These values can saturate or flatten a sigmoid or a softmax until only its last places rank it, or make it NaN.
_DEGENERATE = (*EXTREME, "negative", "opposed", "lopsided")
_LAST_PLACES = 4


class _StableOrder(TorchFunctionMode):
    has_changed_an_order = chose_arbitrarily = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        usual = function(*args, **kwargs)
        if not (function in _STABLE and args and args[0].dim() and kwargs.keys() <= _KEYWORDS):
            return usual
        stable = _STABLE[function](*args, **kwargs)
        self.has_changed_an_order |= not torch.equal(_indices(usual), _indices(stable))
        self.chose_arbitrarily |= _STABLE[function] is _top_k and _is_an_arbitrary_choice(*args, **kwargs)
        return stable


def _is_an_arbitrary_choice(
    tensor: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> bool:
    """Whether a value is NaN, or two of the best fp32 values, the runner-up included, are a few last places apart."""
    if (has_nan := bool(tensor.isnan().any())) or tensor.dtype != torch.float32:
        return has_nan
    best = _top_k(tensor.detach(), min(k + 1, tensor.shape[dim]), dim, largest).values.movedim(dim, 0)
    return bool((best.diff(dim=0).abs() < _LAST_PLACES * torch.finfo(torch.float32).eps * best[1:].abs()).any())


def _indices(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result.indices


def _severity(outcome: dict[str, Any]) -> int:
    if not outcome["fault"]:
        return 0
    return 1 if outcome.get("is_rounding") else 2


def compare(
    expected: Expected, policy: str, budget: float, results: dict[str, Any], exchange: SharedResults
) -> dict[str, Any]:
    """Compares with the baseline and, after a fault, with it in the stable order. The milder outcome stands."""
    outcome = Comparer(expected, policy, budget).compare(results, exchange)
    if not outcome["fault"] or policy == "exact":
        return outcome
    with contextlib.suppress(UndefinedProbeError), _StableOrder() as order:
        in_order = Expected(expected.request)
        is_arbitrary = order.chose_arbitrarily and expected.request["probe"]["values"] in _DEGENERATE
        if order.has_changed_an_order or is_arbitrary:
            other = Comparer(in_order, policy, budget, only_specials=is_arbitrary).compare(results, exchange)
            other |= {"oracles": ["the baseline with its sorts and `topk` in stable order"], "has_other_bits": True}
            return min(outcome, other, key=_severity)
    return outcome
