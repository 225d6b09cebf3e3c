"""Describes a captured call's inputs, from which the orchestrator infers their domain."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime.pytree import leaves
from . import race_check
from .call import Replay
from .perturb import is_data, sample
from .scalars import by_name

_MAX_INTEGERS = 1 << 16
_MAX_ROWS = 64
_MAX_RANGES = 256
_MAX_OPTIONS = 256


def _normalised(rows: torch.Tensor, dtype: torch.dtype) -> str:
    totals = {"probabilities": rows.sum(1), "log_probabilities": rows.exp().sum(1), "unit_norm": rows.square().sum(1)}
    if rows.min() < 0:
        del totals["probabilities"]
    slack = 4 * torch.finfo(dtype).eps + 1e-4
    return next((name for name, total in totals.items() if (total - 1).abs().max() < slack), "")


def _values(tensor: torch.Tensor) -> dict[str, Any]:
    if not tensor.numel() or tensor.is_complex():
        return {}
    width = tensor.shape[-1] if tensor.dim() else 1
    if not tensor.is_floating_point():
        integers = tensor.reshape(-1, width)[: max(1, _MAX_INTEGERS // width), :_MAX_INTEGERS].long()
        found = {"lowest": int(integers.min()), "highest": int(integers.max()), "rows": integers.tolist()}
        if tensor.dtype in (torch.int32, torch.int64):
            found |= {"lowest": int(tensor.min()), "highest": int(tensor.max())}
        return found | {"is_sorted": bool((integers.diff() >= 0).all())}
    sampled = sample(tensor)
    if not (ordinary := sampled[is_data(sampled, tensor.dtype)]).numel():
        return {}
    rows = tensor.reshape(-1, width)[:_MAX_ROWS].cpu().double()
    return {
        "lowest": float(ordinary.min()),
        "highest": float(ordinary.max()),
        "is_sorted": bool((rows.diff() >= 0).all()),
        "normalised": _normalised(rows, tensor.dtype) if width > 1 and tensor.element_size() > 1 else "",
    }


def _as_option(value: Any) -> Any:
    """The value as a probe would state it, or `...` if it cannot."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.dtype):
        return str(value)
    is_plain = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return value if is_plain else ...


def _scalars(replay: Replay, call: dict[str, Any]) -> dict[str, Any]:
    """The numbers among the arguments. They are part of the tuning cache's key, so their order must not change."""
    given = replay.defaults() if replay.request["kind"] == "function" else {}
    given |= dict(zip(replay.request["parameters"], call["args"], strict=False)) | call["kwargs"]
    return {name: value for name, value in given.items() if type(value) in (bool, int, float) and abs(value) < 1e18}


def _is_described(value: Any, name: str, described: set[str]) -> bool:
    """Whether the tensors and options of those names make up the whole value."""
    if isinstance(value, (list, tuple)) and value:
        return all(_is_described(item, f"{name}[{index}]", described) for index, item in enumerate(value))
    return name in described


def observed_inputs(replay: Replay) -> dict[str, Any]:
    call, tensors = replay.load()
    named = replay.named_leaves(call)
    names = {id(value): name for name, value in reversed(named)}
    passed = {*replay.request["parameters"][: len(call["args"])], *call["kwargs"]}
    defaults = [leaf for name, value in replay.defaults().items() if name not in passed for leaf in leaves(value, name)]
    arguments = [(name, value) for name, value in named if name not in replay.request["restored_globals"]]
    # Those nearest to the top are the likeliest to be options.
    options = sorted([*arguments, *defaults], key=lambda leaf: leaf[0].count("."))
    options = [(name, value) for name, value in options if _as_option(value) is not ...][:_MAX_OPTIONS]

    def described(index: int, tensor: torch.Tensor) -> dict[str, Any]:
        own = names.get(id(tensor), f"tensor {index}")
        aliases = [name for name, value in arguments if value is tensor and name != own]
        return {"name": own, "aliases": aliases, "requires_grad": tensor.requires_grad} | _values(tensor.detach())

    known = {name for name, _ in options} | {names[id(tensor)] for tensor in tensors if id(tensor) in names}
    # A default of which nothing is described is simply left to the function.
    given = {name: value for name, value in replay.defaults().items() if known & dict(leaves(value, name)).keys()}
    given |= by_name(call, replay.request["parameters"])
    return {
        "tensors": [described(index, tensor) for index, tensor in enumerate(tensors)],
        "options": {name: _as_option(value) for name, value in options},
        "scalars": _scalars(replay, call),
        "members": {
            name: [member.name for member in type(value)] for name, value in options if isinstance(value, enum.Enum)
        },
        "undescribed": [name for name, value in given.items() if not _is_described(value, name, known)],
    }


def ignored(request: dict[str, Any], sees_loads: bool) -> list[tuple[int, list[list[int]]]]:
    """Guesses at the parts of float tensors that the call ignores, each as a tensor's index and ranges of elements.

    They are the parts that a mask, a padding index or a length rules out, and those that the interpreter never loads.
    """
    replay = Replay(request)
    tensors = replay.load()[1]
    with race_check.collecting_loads() as loads:
        if sees_loads:
            replay.observe()
    found: list[tuple[int, list[list[int]]]] = []
    for index, tensor in enumerate(tensors):
        if not (tensor.is_floating_point() and tensor.is_contiguous() and tensor.element_size() > 1):
            continue
        pairs = zip(tensors, request["domains"], strict=False)
        masks = [mask for integers, domain in pairs for mask in _ruled_out(tensor, integers, domain)]
        for mask in [*masks, *([_never_loaded(tensor, loads)] if loads else [])]:
            if mask.any() and not mask.all():
                edges = torch.nn.functional.pad(mask.reshape(-1).char(), (1, 1)).diff().nonzero().view(-1, 2)
                ranges = (edges[:_MAX_RANGES] * (tensor.numel() // mask.numel())).tolist()
                found += [] if (index, ranges) in found else [(index, ranges)]
    return found


def _ruled_out(tensor: torch.Tensor, integers: torch.Tensor, domain: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yields masks over the tensor's leading axes, for what those integers may say is padding."""
    if not integers.dim() or tensor.shape[: integers.dim()] != integers.shape:
        return
    if domain["kind"] == "flags":
        yield from (integers == 0, integers != 0)
    elif domain["special"]:
        yield torch.isin(integers, integers.new_tensor(domain["special"]))
    elif domain["kind"] == "lengths" and integers.dim() == 1:
        for axis in (axis for axis in range(1, tensor.dim()) if tensor.shape[axis] >= integers.max()):
            past_the_end = torch.arange(tensor.shape[axis], device=integers.device) >= integers[:, None]
            yield past_the_end.view(len(integers), *[1] * (axis - 1), -1).expand(tensor.shape[: axis + 1])


def _never_loaded(tensor: torch.Tensor, loads: list[Any]) -> torch.Tensor:
    addresses = torch.cat([torch.from_numpy(load) for load in loads])
    elements = (addresses - tensor.data_ptr()) // tensor.element_size()
    is_unread = torch.ones(tensor.numel(), dtype=torch.bool)
    is_unread[elements[(elements >= 0) & (elements < tensor.numel())]] = False
    return is_unread
