"""A skill's trigger: a condition on the evidence, such as `limit == "latency" or spill_bytes > 0`."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from kernelhone import limits
from kernelhone.evidence import Limit

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


class Signals(BaseModel):
    """What a trigger can test about a site. A comparison with a figure that was not measured is false."""

    measured: bool = False
    limit: Limit = "unknown"
    share: float | None = None
    roof_fraction: float | None = None
    occupancy: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    vector_bytes: int | None = None
    widest_block: int = 0
    excess_lanes: float = 0
    launches_per_call: int = 0
    has_dot: bool = False
    has_reduction: bool = False
    has_loop: bool = False
    has_atomics: bool = False
    has_attention: bool = False
    carries_state: bool = False
    has_indexed_stores: bool = False
    is_eager: bool = False
    low_precision: bool = False
    autotuned: bool = False
    recompiles: bool = False
    host_bound: bool = False
    uses_graphs: bool = False
    uses_torch_compile: bool = False
    policy: str = "safe"
    candidates: int = 0
    wrong_candidates: int = 0


class Trigger:
    """A parsed trigger.

    Its text may hold only signals and literals, compared and joined by `and`, `or` and `not`. Anything else raises
    `ValueError`.
    """

    def __init__(self, text: str) -> None:
        try:
            with limits.parsing(limits.MAX_SOURCE_DEPTH):
                self._tree = ast.parse(" ".join(text.split()), mode="eval").body
        except SyntaxError as error:
            raise ValueError(f"`{text}` is not a condition: {error.msg}") from None
        limits.check_syntax_tree(self._tree)
        _check(self._tree)

    def why(self, signals: Signals) -> str:
        """The clause that holds, with its figures, or "" if the trigger does not fire."""
        tree = self._tree
        clauses = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.Or) else [tree]
        for clause in clauses:
            if _evaluate(clause, signals):
                compared = [
                    child for node in ast.walk(clause) if isinstance(node, ast.Compare) for child in ast.walk(node)
                ]
                figures = {node.id: getattr(signals, node.id) for node in compared if isinstance(node, ast.Name)}
                shown = [
                    f"{name} is {round(value, 3)}" for name, value in figures.items() if isinstance(value, int | float)
                ]
                return ast.unparse(clause) + (f" ({', '.join(shown)})" if shown else "")
        return ""


def _check(node: ast.expr) -> None:
    match node:
        case ast.BoolOp(_, values):
            for value in values:
                _check(value)
        case ast.UnaryOp(ast.Not(), operand):
            _check(operand)
        case ast.Compare(ast.Name(name) as signal, [relation], [ast.Constant(value)]) if type(relation) in _COMPARISONS:
            _check(signal)
            if isinstance(getattr(Signals(), name), str) != isinstance(value, str) or value is None:
                raise ValueError(f"`{name}` cannot be compared with {value!r}")
        case ast.Name(name):
            if name not in Signals.model_fields:
                raise ValueError(f"`{name}` is no signal; the signals are {', '.join(Signals.model_fields)}")
        case _:
            raise ValueError(f"`{ast.unparse(node)}` is not a signal, or a signal compared with a literal")


def _evaluate(node: ast.expr, signals: Signals) -> bool:
    match node:
        case ast.BoolOp(joint, values):
            return (all if isinstance(joint, ast.And) else any)(_evaluate(value, signals) for value in values)
        case ast.UnaryOp(_, operand):
            return not _evaluate(operand, signals)
        case ast.Compare(ast.Name(name), [relation], [ast.Constant(value)]):
            return getattr(signals, name) is not None and _COMPARISONS[type(relation)](getattr(signals, name), value)
    return bool(getattr(signals, ast.unparse(node)))
