"""An operation of a package, with its inputs and its twin in plain PyTorch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


def size(on_gpu: int, interpreted: int) -> int:
    return on_gpu if HAS_GPU else interpreted


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def angles(positions: int, pairs: int) -> Tensor:
    """Those of a rotary embedding."""
    return torch.arange(positions, device=DEVICE)[:, None] * 1e4 ** -(torch.arange(pairs, device=DEVICE) / pairs)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are half as wide as a head."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rms_normed(x: Tensor) -> Tensor:
    """In fp32."""
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)


@dataclass
class Operation:
    """`call` and `twin` take the `inputs`. With `incoming`, a gradient for each output, the backward runs too."""

    call: Callable[..., Any]
    twin: Callable[..., Any]
    inputs: list[Tensor]
    incoming: list[Tensor] = field(default_factory=list)
    # The first so many inputs get gradients. None stands for all.
    trained: int | None = None
    # The places of trained inputs that the backward has no need to read again.
    once: list[int] = field(default_factory=list)
    # Those of the inputs and incoming gradients that the package writes to.
    overwritten: list[Tensor] = field(default_factory=list)
    replays_graph: bool = True
    # Calls a step, for an operation whose bytes say little of its time.
    calls: int | None = None

    def prepared(self, restored: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """One call, on copies of `restored`, which are made now. It returns the outputs, then the gradients."""

        def own(tensor: Tensor) -> Tensor:
            # A leaf that outlived its call would tie a graph's backward to the stream that warmed it up.
            return tensor.clone() if any(tensor is each for each in restored) else tensor.detach()

        return functools.partial(self._run, [own(each) for each in self.inputs], [own(each) for each in self.incoming])

    def fresh(self) -> Callable[[], list[Tensor]]:
        return self.prepared(self.inputs + self.incoming)

    def _run(self, inputs: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
        leaves = [each.requires_grad_() for each in inputs[: self.trained]] if incoming else []
        result = self.call(*inputs)
        outputs = [each for each in (result if isinstance(result, tuple) else [result]) if each is not None]
        gradients = torch.autograd.grad(outputs, leaves, incoming) if incoming else ()
        return [each.detach() for each in (*outputs, *gradients)]

    def least_bytes(self, results: list[Tensor]) -> int:
        """Each input is read and each result written. A backward reads the trained inputs again."""
        trained = self.inputs[: self.trained] if self.incoming else []
        again = [each for place, each in enumerate(trained) if place not in self.once]
        return sum(each.nbytes for each in (*self.inputs, *self.incoming, *results, *again))


def difference(got: list[Tensor], expected: list[Tensor], order: float = 2) -> float:
    """The largest over the tensors, in that norm, relative to the expected one's. A NaN counts as infinite."""
    if [(each.shape, each.dtype) for each in got] != [(each.shape, each.dtype) for each in expected]:
        return torch.inf
    ratios = [
        torch.linalg.vector_norm(ours.float() - theirs.float(), order) / torch.linalg.vector_norm(theirs.float(), order)
        for ours, theirs in zip(got, expected, strict=True)
    ]
    return float(torch.stack(ratios).nan_to_num(torch.inf, torch.inf).max())
