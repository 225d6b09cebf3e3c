"""Takes a replayed call's outputs backward."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..runtime.pytree import leaves
from .perturb import gradient_layout, lay_out, redraw

SECOND_BACKWARD = " in a second backward"


class Backward:
    """The backward pass of one probe."""

    def __init__(self, probe: dict[str, Any]) -> None:
        self._mode, self._layout = probe["backward"], gradient_layout(probe)
        # These are kept, so that a timed call does not pay for drawing them.
        self._drawn: dict[int, torch.Tensor] = {}

    def _draw(self, number: int, output: torch.Tensor) -> torch.Tensor:
        if number not in self._drawn or self._drawn[number].shape != output.shape:
            drawn = redraw(torch.ones(output.shape, dtype=output.dtype, device=output.device), "fresh", number)
            strides, _ = lay_out(drawn.shape, drawn.stride(), self._layout)
            if 0 not in strides:
                drawn = torch.empty_strided(drawn.shape, strides, dtype=drawn.dtype, device=drawn.device).copy_(drawn)
            self._drawn[number] = drawn.as_strided(drawn.shape, strides)
        return self._drawn[number]

    def _pairs(self, result: Any, incoming: list[Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each output with its gradient. One that no longer fits its output, as under another option, is drawn."""
        pairs = []
        for number, output in enumerate(result if isinstance(result, tuple) else (result,)):
            gradient = incoming[number] if number < len(incoming) else None
            if not (isinstance(output, torch.Tensor) and output.requires_grad):
                continue
            if gradient is not None and gradient.numel() == output.numel():
                pairs.append((output, gradient if gradient.shape == output.shape else gradient.reshape(output.shape)))
            elif gradient is not None or self._mode == "from every output":
                pairs.append((output, self._draw(number, output)))
        return pairs

    def run(self, result: Any, edges: dict[str, Any], incoming: list[Any] | None, invents: bool) -> dict[str, Any]:
        """The gradient of each edge. If the workload never went backward, it is tried only if `invents` is set."""
        if incoming is not None:
            return self._gradients(self._pairs(result, incoming), edges)
        outputs = [value for _, value in leaves(result, "") if isinstance(value, torch.Tensor) and value.grad_fn]
        # Another caller may go backward, if the baseline allows it.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            pairs = [(output, self._draw(number, output)) for number, output in enumerate(outputs) if invents]
            return self._gradients(pairs, edges)
        return {}

    def _gradients(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], edges: dict[str, Any]) -> dict[str, Any]:
        if not (pairs and edges):
            return {}
        outputs, incoming = zip(*pairs, strict=True)

        def once(retain_graph: bool, incoming: Any, of: Any = outputs, create_graph: bool = False) -> dict[str, Any]:
            found = torch.autograd.grad(
                of, list(edges.values()), incoming, retain_graph, create_graph, allow_unused=True
            )
            return dict(zip(edges, found, strict=True))

        if self._mode == "to the second order":
            # A linear function's gradient depends on nothing else, and a penalty reaches the later layers through it.
            sources = [gradient.detach().requires_grad_() for gradient in incoming]
            first = once(True, [gradient.clone() for gradient in sources], create_graph=True)
            linked = {
                number: gradient
                for number, gradient in enumerate(first.values(), len(outputs))
                if gradient is not None and gradient.requires_grad
            }
            edges = edges | {f"incoming gradient {number}": gradient for number, gradient in enumerate(sources)}
            second = once(False, [self._draw(*pair) for pair in linked.items()], [*linked.values()]) if linked else {}
            return first | {f"{name}, of the second order": gradient for name, gradient in second.items()}
        if self._mode != "twice":
            return once(False, incoming)
        # A backward pass may overwrite the gradients that it receives.
        first = once(True, [gradient.clone() for gradient in incoming])
        first = {name: None if gradient is None else gradient.clone() for name, gradient in first.items()}
        second = once(False, incoming)
        return first | {name + SECOND_BACKWARD: gradient for name, gradient in second.items()}
