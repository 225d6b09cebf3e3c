"""Makes logits that predict their targets well, as a trained model's do and random ones never do."""

from __future__ import annotations

import math

import torch

from .perturb import UndefinedProbeError, resize

# The rows take these in turn as the odds against their targets. At such odds `p - 1` keeps few of its bits if `p` is
# rounded to half precision, and enough of them in fp32. Each puts `p` about halfway between two values of fp16.
_ODDS = (2.3e-4, 2.2e-3, 7.2e-4, 8.1e-3)
# A matmul's logits cannot be put at zero, so fp32 keeps fewer bits of `p - 1`, and the odds are this much higher.
_HEAD_ODDS_FACTOR = 7
_SCALE_STEPS = 6
_PIECE_ELEMENTS = 1 << 22


def _by_row(rows: torch.Tensor, targets: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's target, and the margin by which its logit is to beat the others. Padding gets any target."""
    leading = rows.shape[:-1]
    if targets.numel() != math.prod(leading) and targets.dim() == len(leading) and targets.numel():
        # A sequence's last position has logits and no target.
        targets = resize(targets, leading)
    if targets.numel() != math.prod(leading) or not targets.numel() or classes < 2:
        raise UndefinedProbeError("its targets do not fit the sizes")
    margins = resize(-torch.tensor(_ODDS, dtype=torch.float32, device=rows.device).log(), [targets.numel()])
    return targets.reshape(-1, 1).to(rows.device).long().clamp(0, classes - 1), margins[:, None]


def _rest(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.scatter(1, targets, -math.inf).logsumexp(1, keepdim=True)


def confident_logits(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The logits with each row's target far ahead. It is put at zero, where fp32 arithmetic loses least."""
    targets, margins = _by_row(logits, targets, logits.shape[-1])
    rows = logits.reshape(len(targets), -1).float()
    rows = (rows - _rest(rows, targets).nan_to_num(0, 0, 0) - margins).scatter(1, targets, 0.0)
    return rows.view(logits.shape).to(logits.dtype)


def _scales(logits: torch.Tensor, targets: torch.Tensor, margins: torch.Tensor) -> torch.Tensor:
    """The factor that gives each row its margin, for logits that are one at their targets."""
    scales = margins
    for _ in range(_SCALE_STEPS):
        # Where another logit is above one, no factor is enough.
        scales = (margins + _rest(logits * scales, targets)).minimum(4 * margins).maximum(margins)
    return scales


def confident_states(states: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Hidden states that point at their targets' rows of the weight, so that `states @ weight.T` is confident."""
    targets, margins = _by_row(states, targets, len(weight))
    margins = margins - math.log(_HEAD_ODDS_FACTOR)
    # Unlike fp32, fp64 gives every worker the same product, whatever precision flags are set.
    weight, rows, pieces = weight.to(states.device).double(), max(1, _PIECE_ELEMENTS // len(weight)), []
    for own_targets, own_margins in zip(targets.split(rows), margins.split(rows), strict=True):
        directions = weight[own_targets[:, 0]]
        directions /= directions.square().sum(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        pieces.append(directions * _scales(directions @ weight.T, own_targets, own_margins))
    return torch.cat(pieces).view(states.shape).to(states.dtype)
