"""Recognises a loop that keeps a running maximum, and rescales its sums whenever that maximum grows."""

import contextlib
import functools
import math
import operator
from dataclasses import dataclass

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.effects import Effects, Term
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.source.ast_builders import assigned

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv}
_NEW_PEAK, _LOG_2 = sympy.Symbol("<new peak>"), sympy.Symbol("<log 2>")
_AS_COLUMN = ("Tuple", ("Slice",), ("constant", None))


@dataclass(frozen=True)
class OnlineSoftmax:
    """Each of `sums` is a plain sum times `exponential(-scale * peak)`. `scale` is code, and may be "1"."""

    peak: str
    sums: list[str]
    exponential: str
    scale: str


def online_softmax(flow: Flow, loop: Loop) -> OnlineSoftmax | None:
    """The loop's maximum and sums, if it carries nothing else but inductions."""
    state = sorted(loop.carried - loop.inductions.keys())
    if loop not in flow.innermost or not loop.read_later <= {*state}:
        return None
    values = Effects(flow, {}).run(loop.node.body).values
    for peak in state:
        with contextlib.suppress(DeclinedError):
            return _Recurrences(flow, loop, {name: values.get(name, name) for name in state}, peak).softmax()
    return None


class _Recurrences:
    """Reads what one iteration makes of each variable as a formula. A sum or a matmul is a factor in it."""

    def __init__(self, flow: Flow, loop: Loop, values: dict[str, Term], peak: str) -> None:
        self._flow, self._loop, self._values, self._peak = flow, loop, values, peak
        # A maximum of one element is broadcast as a scalar is.
        self._shape = () if (shape := loop.rebound[peak][0].shape) == ("1",) else shape
        self._opaque = functools.cache(lambda term: sympy.Dummy())
        self._reads_state = functools.cache(self._search_state)

    def softmax(self) -> OnlineSoftmax:
        match self._values[self._peak]:
            case ("maximum", first, second) if self._peak in (first, second):
                require(not self._reads_state(second if first == self._peak else first), "the scores follow the sums")
            case _:
                raise DeclinedError("it is no running maximum")
        sums = [name for name in self._values if name != self._peak]
        rates = {self._rate(name) for name in sums}
        require(len(rates) == 1, "the sums are rescaled in different ways")
        is_binary = (rate := rates.pop()).has(_LOG_2)
        scale = rate / _LOG_2 if is_binary else rate
        scalars = {name for name, value in self._flow.scopes[self._loop.node].items() if not value.shape}
        fixed = set(map(sympy.Symbol, scalars - assigned([self._loop.node])))
        require(scale.free_symbols <= fixed and scale != 0, "the scale is not a fixed scalar")
        return OnlineSoftmax(self._peak, sums, "exp2" if is_binary else "exp", str(scale))

    def _rate(self, name: str) -> sympy.Expr:
        """The `r` for which an iteration only adds to `name * exp(r * peak)`, whatever that and the peak are."""
        shape = self._loop.rebound[name][0].shape
        require(shape[:1] == self._shape[:1] or not self._shape, "a sum has other rows than the maximum")
        total, peak = sympy.Symbol(name), sympy.Symbol(self._peak)
        new = self._formula(self._values[name])
        decay = new.diff(total)
        require(decay != 0, "a variable is overwritten")
        rate = sympy.cancel(decay.diff(peak) / decay)
        added = sympy.expand(new * sympy.exp(rate * _NEW_PEAK) - total * sympy.exp(rate * peak))
        require(not added.has(_NEW_PEAK, *map(sympy.Symbol, self._values)), "a variable is no rescaled sum")
        return rate

    def _search_state(self, term: Term) -> bool:
        return any(map(self._reads_state, term[1:])) if isinstance(term, tuple) else term in self._values

    def _formula(self, term: Term) -> sympy.Expr:
        match term:
            case _ if term == self._values[self._peak]:
                return _NEW_PEAK
            case str():
                return sympy.Symbol(term)
            case int() | float() if math.isfinite(term):
                return sympy.Rational(str(float(term)))
            case (str() as kind, left, right) if kind in _ARITHMETIC and (kind == "Mult" or self._reads_state(term)):
                return _ARITHMETIC[kind](self._formula(left), self._formula(right))
            case _ if not self._reads_state(term):
                return self._opaque(term)
            case ("Subscript", tile, index) if index == _AS_COLUMN or not self._shape:
                return self._formula(tile)
            case ("exp" | "exp2" | "fast_expf" as kind, exponent):
                return sympy.exp(self._formula(exponent) * (_LOG_2 if kind == "exp2" else 1))
            case ("sum", tile, *_):
                return self._opaque(term) * self._formula(tile)
            case ("dot", left, right):
                return self._opaque(term) * self._formula(left) * self._formula(right)
            case ("where", ("Eq" | "NotEq" | "Gt" as kind, tested, limit), first, second) if (
                limit == -math.inf and tested in (self._peak, self._values[self._peak])
            ):
                # The other arm is for a maximum that is still infinite.
                return self._formula(second if kind == "Eq" else first)
            case ("where", test, first, second) if not self._reads_state(test):
                return self._opaque(test) * self._formula(first) + self._opaque(term) * self._formula(second)
        raise DeclinedError("a variable is no rescaled sum")
