"""What only a second call can show: results that it overwrites, and results that come out otherwise."""

from __future__ import annotations

from typing import Any

import torch

from .leaves import leaves
from .memory import same_bits
from .replay import Observation, Replay

_RUNS = 3


def overwritten_results(request: dict[str, Any]) -> list[str]:
    """Results that lie in memory which a later call, on other inputs, writes again."""
    result, gradients = Replay(request).prepare(Observation())()
    named = [*leaves(result, "output"), *((f"gradient of {name}", each) for name, each in gradients.items())]
    held = {name: (each, each.detach().clone()) for name, each in named if isinstance(each, torch.Tensor)}
    Replay(request | {"probe": request["probe"] | {"values": "shifted"}}).prepare(Observation())()
    return [name for name, (tensor, before) in held.items() if not same_bits(tensor, before)]


def unsteady_results(request: dict[str, Any]) -> list[str]:
    first, unsteady = Replay(request).observe().tensors, set()
    for _ in range(_RUNS - 1):
        again = Replay(request).observe().tensors
        unsteady |= {name for name in first if name not in again or not same_bits(first[name], again[name])}
    return sorted(unsteady)
