"""Estimates how often an inequality holds in a launch. The estimate only says whether an edit is worth timing."""

from typing import Any

import numpy as np
import sympy

from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import PROGRAMS, Loop
from kernelhone.kernels.analysis.trip_counts import evaluated

_SAMPLES = 512


class Samples:
    """Random programs of a launch, each in a random iteration of every loop.

    A loaded value may be anything up to `longest`, or else up to the longest side of a tensor.
    """

    def __init__(self, flow: Flow, longest: int = 0) -> None:
        self._flow, self._random = flow, np.random.default_rng(0)
        sides = (side for tensor in flow.launch.tensors.values() for side in tensor.shape)
        self._longest = longest or max(sides, default=1)
        sizes = zip(PROGRAMS, [*flow.launch.grid, 1, 1, 1], strict=False)
        self._drawn: dict[sympy.Symbol, Any] = {
            program: self._random.integers(max(1, size), size=_SAMPLES) for program, size in sizes
        }

    def share(self, negative: list[sympy.Expr], loop: Loop | None = None) -> float:
        """The share of the programs, or of the loop's iterations, in which one of the formulas is negative."""
        weights = np.ones(_SAMPLES) * (self.trip_counts(loop) if loop else 1)
        hits = sum(self._value(formula) < 0 for formula in negative) > 0
        return float((weights * hits).sum() / max(1, weights.sum()))

    def trip_counts(self, loop: Loop) -> Any:
        length = self._value(sympy.expand(loop.stop.formula - loop.start.formula))
        step = self._value(loop.step.formula)
        return np.maximum(0, -(-length // np.where(step, step, 1)))

    def _value(self, formula: sympy.Expr) -> Any:
        with np.errstate(divide="ignore"):
            return evaluated(self._flow, formula, self._draw)

    def _draw(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self._drawn:
            fractions = self._random.random(_SAMPLES)
            if loop := next((loop for loop in self._flow.loops if loop.counter == symbol), None):
                self._drawn[symbol] = (fractions * self.trip_counts(loop)).astype(int)
            elif symbol.name in self._flow.launch.constants:
                self._drawn[symbol] = int(bool(self._flow.launch.constants[symbol.name]))
            else:
                self._drawn[symbol] = (self._longest**fractions).astype(int)
        return self._drawn[symbol]
