"""An operation of a package, with its inputs and its reference in plain PyTorch."""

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
    """The angles of a rotary embedding."""
    return torch.arange(positions, device=DEVICE)[:, None] * 1e4 ** -(torch.arange(pairs, device=DEVICE) / pairs)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies a rotary embedding. `cos` and `sin` are half as wide as a head."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rms_normed(x: Tensor) -> Tensor:
    """Applies RMSNorm in fp32, with no weight."""
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)


@dataclass
class Operation:
    """An operation to time. `call` is the package's version and `reference` is the same in PyTorch; both take `inputs`.

    If `incoming` holds a gradient for each output, the backward pass runs too.
    """

    call: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: list[Tensor]
    incoming: list[Tensor] = field(default_factory=list)
    # The first so many inputs get gradients. None stands for all.
    trained: int | None = None
    # The indices of trained inputs that the backward has no need to read again.
    once: list[int] = field(default_factory=list)
    # Those of the inputs and incoming gradients that the package writes to.
    overwritten: list[Tensor] = field(default_factory=list)
    replays_graph: bool = True
    # Calls a step, for an operation whose bytes say little of its time.
    calls: int | None = None

    def prepared(self, restored: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Prepares one call on copies of `restored`, which are made now.

        The call returns the outputs, then the gradients.
        """

        def own(tensor: Tensor) -> Tensor:
            # A leaf that outlived its call would tie a graph's backward to the stream that warmed it up.
            return tensor.clone() if any(tensor is other for other in restored) else tensor.detach()

        return functools.partial(
            self._run, [own(tensor) for tensor in self.inputs], [own(tensor) for tensor in self.incoming]
        )

    def fresh(self) -> Callable[[], list[Tensor]]:
        return self.prepared(self.inputs + self.incoming)

    def _run(self, inputs: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.requires_grad_() for tensor in inputs[: self.trained]] if incoming else []
        result = self.call(*inputs)
        outputs = [output for output in (result if isinstance(result, tuple) else [result]) if output is not None]
        gradients = torch.autograd.grad(outputs, leaves, incoming) if incoming else ()
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    def least_bytes(self, results: list[Tensor]) -> int:
        """The bytes that a call must move: each input, each result, and the trained inputs again in a backward pass."""
        trained = self.inputs[: self.trained] if self.incoming else []
        again = [tensor for index, tensor in enumerate(trained) if index not in self.once]
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.incoming, *results, *again))


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() else tensor.float()


def difference(got: list[Tensor], expected: list[Tensor], order: float = 2) -> float:
    """The largest relative error over the tensors, in the norm of that order. A NaN counts as infinite."""
    if [(tensor.shape, tensor.dtype) for tensor in got] != [(tensor.shape, tensor.dtype) for tensor in expected]:
        return torch.inf
    ratios = [
        torch.linalg.vector_norm(_widened(actual) - _widened(wanted), order)
        / torch.linalg.vector_norm(_widened(wanted), order)
        for actual, wanted in zip(got, expected, strict=True)
    ]
    return float(torch.stack(ratios).nan_to_num(torch.inf, torch.inf).max())
