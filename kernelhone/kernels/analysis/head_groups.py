"""Finds the programs that form a group, as the query heads do that share one head of keys and values."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

import sympy

from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import PROGRAMS, Value


@dataclass(frozen=True)
class HeadGroup:
    """`size` heads in a row share their data. The programs of two neighbouring heads are `stride` apart on the axis."""

    axis: int
    stride: sympy.Expr
    size: sympy.Expr

    def is_head_count(self, flow: Flow, formula: sympy.Expr) -> bool:
        """Whether the formula is the count of all heads before this program's."""
        program = PROGRAMS[self.axis]
        return (
            formula == program if self.stride == 1 else _operands(flow, formula, "FloorDiv") == (program, self.stride)
        )

    def moduli(self, flow: Flow, formula: sympy.Expr) -> list[sympy.Expr] | None:
        """What the count of heads is reduced by to give the formula, or None if the formula is something else."""
        if self.is_head_count(flow, formula):
            return []
        if not ((parts := _operands(flow, formula, "Mod")) and self.divides(flow, parts[1])):
            return None
        inner = self.moduli(flow, parts[0])
        return None if inner is None else [*inner, parts[1]]

    def only_picks_a_part(self, flow: Flow, stride: int | None) -> bool:
        """Whether the program's number has no use but to say which of a head's `stride` programs this is."""
        program = PROGRAMS[self.axis]
        terms = (flow.terms[value.formula] for value in flow.values.values() if value.formula in flow.terms)
        uses = [(kind, given[-1]) for kind, given in terms if any(side.formula == program for side in given)]
        is_in_a_sum = any(value.formula.has(program) and value.formula != program for value in flow.values.values())
        return not is_in_a_sum and all(kind == "Mod" and flow.number(last.formula) == stride for kind, last in uses)

    def divides(self, flow: Flow, formula: sympy.Expr) -> bool:
        """Whether the formula is a whole number of groups in this launch."""
        count, size = flow.number(formula), flow.number(self.size)
        return bool(count and size and count % size == 0)


def _operands(flow: Flow, formula: sympy.Expr, kind: str) -> tuple[sympy.Expr, sympy.Expr] | None:
    found, given = flow.terms.get(formula, ("", ()))
    return (given[0].formula, given[1].formula) if found == kind else None


def quotients(flow: Flow) -> Iterator[tuple[ast.BinOp, Value, Value]]:
    """The divisions of one scalar by another that is the same in all programs."""
    for node, value in flow.values.items():
        match node:
            case ast.BinOp(left, ast.FloorDiv(), right) if not value.shape and flow.number(flow[right].formula):
                yield node, flow[left], flow[right]


def head_groups(flow: Flow) -> list[HeadGroup]:
    """Each way in which the kernel divides a head's number by the size of a group."""
    strides = [sympy.Integer(1), *(by.formula for _, whole, by in quotients(flow) if whole.formula in PROGRAMS)]
    found = (
        group
        for _, whole, by in quotients(flow)
        for axis in range(len(PROGRAMS))
        for stride in strides
        if (group := HeadGroup(axis, stride, by.formula)).moduli(flow, whole.formula) is not None
    )
    return [group for group in dict.fromkeys(found) if (flow.number(group.size) or 0) > 1]
