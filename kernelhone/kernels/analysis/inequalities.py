"""Decides a comparison of indices for a whole tile at once, from the extremes of the tile's elements."""

import ast
import functools
import itertools
from collections.abc import Iterator

import sympy

from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import BLOCK_POINTER, PROGRAMS, Loop, Value

# For each comparison, the sign and the offset that turn `left - right` into its margin.
_MARGINS = {"Lt": (-1, -1), "LtE": (-1, 0), "Gt": (1, -1), "GtE": (1, 0)}
# These give a concave function under that sign, which is the least of one function for each operand.
_CONCAVE = {"min": 1, "minimum": 1, "max": -1, "maximum": -1}
_CHOICES = ("where", "IfExp", "either")
# These give integers if their operands are integers.
_INTEGRAL = {*_CONCAVE, "FloorDiv", "Mod", "cdiv", "USub", "abs", "num_programs", "Mult", "carried", "after", "part"}


class Inequalities:
    """The arithmetic of one kernel's comparisons.

    The *margin* of a comparison is a formula that is zero or more exactly where the comparison has a given outcome.
    What follows from a margin holds for all values of the kernel's arguments, provided that tile sizes and the divisors
    of indices are positive.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        sizes = (extent for extent in flow.extents.values() if not extent.is_Add)
        self._positive = {symbol for size in sizes for symbol in size.free_symbols}
        self._is_integer, self._extremes = functools.cache(self._has_integers), functools.cache(self._find_extremes)

    def margin(self, comparison: Value, outcome: bool) -> sympy.Expr | None:
        """The margin of that outcome, or None unless the value is an ordering of integers."""
        kind, given = self._flow.terms.get(comparison.formula, ("", ()))
        # On a third axis, two different indices may have the same symbol.
        if kind not in _MARGINS or len(comparison.shape) > 2 or not all(map(self._is_integer, given)):
            return None
        sign, offset = _MARGINS[kind]
        margin = sign * (given[0].formula - given[1].formula) + offset
        return sympy.expand(margin if outcome else -margin - 1)

    def margins(self, nodes: list[ast.AST]) -> Iterator[tuple[ast.Compare, bool, sympy.Expr]]:
        """Both outcomes of each ordering of integers among the nodes, with their margins."""
        for node, outcome in itertools.product(nodes, (True, False)):
            is_comparison = isinstance(node, ast.Compare) and node in self._flow.values
            if is_comparison and (margin := self.margin(self._flow[node], outcome)) is not None:
                assert isinstance(node, ast.Compare)
                yield node, outcome, margin

    def ceilings(self, margin: sympy.Expr) -> list[sympy.Expr]:
        """Bounds of the margin over a tile. If any one is negative, no element has the outcome."""
        return self._extremes(margin, 1)

    def floors(self, margin: sympy.Expr) -> list[sympy.Expr]:
        """Bounds of the margin over a tile. If none is negative, every element has the outcome."""
        return self._extremes(margin, -1)

    def outcomes(self, nodes: list[ast.AST], negative: sympy.Expr) -> dict[ast.AST, bool]:
        """The comparisons that have one outcome for all elements wherever that scalar formula is negative."""
        return {
            node: outcome
            for node, outcome, margin in self.margins(nodes)
            if all(self.is_nonnegative(floor + negative + 1) for floor in self.floors(margin))
        }

    def is_nonnegative(self, formula: sympy.Expr) -> bool:
        """Whether the formula is sure to be zero or more."""
        shifted = sympy.expand(formula.xreplace({size: size + 1 for size in self._positive}))
        has_no_minus = all(factor >= 0 for factor in shifted.as_coefficients_dict().values())
        return has_no_minus and all(map(self._is_count, shifted.free_symbols))

    def sign(self, formula: sympy.Expr) -> int:
        """The formula's sign, or 0 if that is not known."""
        return next((sign for sign in (1, -1) if self.is_nonnegative(sign * formula - 1)), 0)

    def slope(self, ceiling: sympy.Expr, loop: Loop) -> sympy.Expr | None:
        """How much the bound grows when the loop's variable grows by one, if that is an integer of known sign."""
        growth = self._flow.slope(ceiling, loop.counter)
        if growth is None or self.sign(loop.step.formula) <= 0:
            return None
        slope = sympy.cancel(growth / loop.step.formula)
        return slope if sympy.denom(slope) == 1 and self.sign(slope) else None

    def stop(self, ceiling: sympy.Expr, slope: sympy.Expr, loop: Loop) -> sympy.Expr:
        """For a falling bound, a value of the loop's variable from which on it is negative."""
        at_zero = ceiling.xreplace({loop.counter: sympy.Integer(0)}) - slope * loop.start.formula
        return self._flow.quotient(sympy.expand(at_zero + 1), -slope, "cdiv")

    def lead(self, ceiling: sympy.Expr, loop: Loop) -> tuple[sympy.Expr, sympy.Expr]:
        """For a rising bound, `a` and `b` such that it is negative in the first `max(a, 0) // b` iterations."""
        growth = ceiling.coeff(loop.counter)
        return sympy.expand(growth - 1 - ceiling.xreplace({loop.counter: sympy.Integer(0)})), growth

    def _is_count(self, symbol: sympy.Symbol) -> bool:
        kind, given = self._flow.terms.get(symbol, ("", ()))
        if symbol in {*self._positive, *PROGRAMS, *(loop.counter for loop in self._flow.loops)}:
            return True
        return kind in ("FloorDiv", "Mod") and self._is_divisor(given[1]) and self.is_nonnegative(given[0].formula)

    def _is_divisor(self, value: Value) -> bool:
        return not value.shape and (self._flow.number(value.formula) or 0) > 0

    def _has_integers(self, value: Value) -> bool:
        return BLOCK_POINTER not in value.sources and all(map(self._is_integral, value.formula.free_symbols))

    def _is_integral(self, symbol: sympy.Symbol) -> bool:
        flow = self._flow
        if symbol not in flow.terms:
            is_index = symbol in flow.elements or self._is_count(symbol)
            return is_index or flow.number(symbol) is not None
        kind, given = flow.terms[symbol]
        if kind == "load":
            return bool(given[0].pointers) and not any(flow.launch.tensors[name].is_float for name in given[0].pointers)
        if kind in _CHOICES:
            return all(map(self._is_integer, given[-2:]))
        return (kind in _INTEGRAL or kind in flow.kernel.helpers) and all(map(self._is_integer, given))

    def _find_extremes(self, formula: sympy.Expr, side: int) -> list[sympy.Expr]:
        """Splits the formula into parts of which it is the least, and gives each one's greatest or least value."""
        summands = [self._summand_extremes(part, side) for part in sympy.Add.make_args(sympy.expand(formula))]
        return [sympy.expand(sum(choice)) for choice in itertools.product(*summands)]

    def _summand_extremes(self, summand: sympy.Expr, side: int) -> list[sympy.Expr]:
        """A summand that cannot be bounded stays as it is. It then has no known sign, and no scalar code."""
        flow = self._flow
        varying = [symbol for symbol in summand.free_symbols if self._is_expandable(symbol)]
        if len(varying) != 1 or not (sign := self.sign(factor := summand / varying[0])):
            return [summand]
        if varying[0] in flow.elements:
            return [factor * (flow.extents[flow.elements[varying[0]]] - 1) if sign == side else sympy.Integer(0)]
        kind, given = flow.terms[varying[0]]
        operands = [operand.formula for operand in given]
        if kind == "FloorDiv" and self._is_divisor(given[1]):
            inner = self._extremes(operands[0], side * sign)
            return [factor * self._quotient(inner[0], operands[1])] if len(inner) == 1 else [summand]
        if kind == "Mod" and self._is_divisor(given[1]) and all(map(self.is_nonnegative, self.floors(operands[0]))):
            return [factor * (operands[1] - 1) if sign == side else sympy.Integer(0)]
        if kind == "USub":
            operands = [-operands[0]]
        elif kind == "abs" and sign < 0:
            operands = [operands[0], -operands[0]]
        elif _CONCAVE.get(kind) != sign:
            return [summand]
        return [extreme for operand in operands for extreme in self._extremes(factor * operand, side)]

    def _is_expandable(self, symbol: sympy.Symbol) -> bool:
        kind, given = self._flow.terms.get(symbol, ("", ()))
        is_tile = any(operand.shape for operand in given) and kind in (*_CONCAVE, "FloorDiv", "Mod", "abs")
        return symbol in self._flow.elements or kind == "USub" or is_tile

    def _quotient(self, dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        """The formula of `dividend // divisor`, which for the last index of a whole number of groups is plain."""
        groups = sympy.cancel((dividend + 1) / divisor)
        is_last_of_a_group = sympy.denom(groups) == 1 and self.is_nonnegative(dividend)
        return sympy.expand(groups - 1) if is_last_of_a_group else self._flow.quotient(dividend, divisor)
