"""Computes each program's trip count in a loop whose bounds are loaded, and how long a GPU takes over them all."""

import functools
import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import PROGRAMS, Loop

# Each operation with the number of its operands.
_OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "USub": (1, np.negative),
    "Not": (1, np.logical_not),
    "FloorDiv": (2, np.floor_divide),
    "Mod": (2, np.mod),
    "cdiv": (2, lambda a, b: -(-a // b)),
    "minimum": (2, np.minimum),
    "maximum": (2, np.maximum),
    "And": (2, np.logical_and),
    "Gt": (2, np.greater),
    **dict.fromkeys(("where", "IfExp", "either"), (3, np.where)),
}


@dataclass(frozen=True, order=True)
class LengthLoad:
    """A load of `vector[program_id(axis) + shift]`."""

    vector: str
    axis: int
    shift: int


def entries(flow: Flow, formula: sympy.Expr) -> dict[sympy.Symbol, LengthLoad]:
    """The loads that the formula holds, at any depth."""
    found: dict[sympy.Symbol, LengthLoad] = {}
    for symbol in formula.free_symbols & flow.terms.keys():
        kind, given = flow.terms[symbol]
        if kind != "load":
            found |= {name: entry for operand in given for name, entry in entries(flow, operand.formula).items()}
            continue
        vector = min(given[0].pointers, default="")
        shifts = [flow.number(given[0].formula - sympy.Symbol(vector) - program) for program in PROGRAMS]
        known = [
            LengthLoad(vector, axis, shift) for axis, shift in enumerate(shifts) if shift is not None and shift >= 0
        ]
        if not known or len(given) > 1 or len(given[0].pointers) != 1:
            raise DeclinedError("a bound is not the program's own entry of a vector")
        found[symbol] = known[0]
    return found


def evaluated(flow: Flow, formula: sympy.Expr, unknown: Callable[[sympy.Symbol], Any]) -> Any:
    """The formula's value in this launch, in several programs at once. `unknown` gives what cannot be computed."""
    kind, given = flow.terms.get(formula, ("", ()))
    if (number := flow.number(formula)) is not None:
        return number
    if formula.is_Add or formula.is_Mul:
        return (sum if formula.is_Add else math.prod)(evaluated(flow, part, unknown) for part in formula.args)
    arity, operation = _OPERATIONS.get(kind, (0, None))
    if operation and len(given) == arity:
        return operation(*(evaluated(flow, operand.formula, unknown) for operand in given))
    if kind in ("min", "max") and given:
        values = (evaluated(flow, operand.formula, unknown) for operand in given)
        return functools.reduce(np.minimum if kind == "min" else np.maximum, values)
    return unknown(formula)


def iterations(flow: Flow, loop: Loop, loaded: dict[sympy.Symbol, Any]) -> Any:
    """The loop's trip count in each program along the axis, given the values that each of them loads."""

    def entry(symbol: sympy.Symbol) -> Any:
        require(symbol in loaded, f"`{symbol}` cannot be computed from the capture")
        return loaded[symbol]

    step = flow.number(loop.step.formula)
    if not step:
        raise DeclinedError("its step is not known")
    return np.maximum(0, -(-evaluated(flow, sympy.expand(loop.stop.formula - loop.start.formula), entry) // step))


def finish(costs: Iterable[int], slots: int) -> int:
    """The time at which the last program ends, if each in turn takes the first slot that is free."""
    ends = [0] * slots
    for cost in costs:
        heapq.heapreplace(ends, ends[0] + cost)
    return max(ends)
