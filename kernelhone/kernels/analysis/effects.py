"""Finds what a block of a kernel still changes once the outcomes of some of its tests are known.

It folds constants through the block. Data is taken to be finite, so that `0 * x` is 0 and `x - inf` is `-inf`.
"""

import ast
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from kernelhone.kernels.analysis import operations
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.source.ast_builders import argument, assigned, bindings
from kernelhone.kernels.source.module import is_text, last_name, loads, stores

# A number for a tile that is the same everywhere, a name for what that variable held before the block, or a tuple of
# an operation and its operands. Equal terms have equal values.
Term = Hashable
# A masked score of this size has no weight in a softmax.
_HUGE = 1e4
_FOLDED: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_EXPONENTIALS = ("exp", "exp2", "fast_expf")
# Of a tile that is the same everywhere, these give that same value.
_UNIFORM = ("max", "min", "trans", "permute", "reshape", "broadcast_to", "expand_dims", "float", "constexpr")


def is_infinite(term: Term) -> bool:
    return isinstance(term, float) and math.isinf(term)


def is_nan(term: Term) -> bool:
    return isinstance(term, float) and math.isnan(term)


class Effects:
    """The values of a block's variables after `run`, and whether it changed memory or returned.

    `outcomes` holds the known tests. With `rounds_fills`, a huge number that replaces masked elements counts as
    infinite. The names in `finite` are taken to differ from any infinity that they are compared with. `helper` is the
    function that holds the code, if the kernel does not.
    """

    def __init__(
        self,
        flow: Flow,
        outcomes: Mapping[ast.AST, bool],
        rounds_fills: bool = False,
        finite: frozenset[str] = frozenset(),
        helper: Kernel | None = None,
    ) -> None:
        self._helper = helper
        self._flow, self._outcomes, self._rounds_fills, self._finite = flow, outcomes, rounds_fills, finite
        self.values: dict[str, Term] = {}
        self.writes = self.may_return = False
        # Those of `finite` that were compared with an infinity, each with that infinity.
        self.compared: dict[str, Term] = {}

    def run(self, block: list[ast.stmt]) -> "Effects":
        for statement in block:
            match statement:
                case ast.AugAssign(ast.Name(name) as target, sign, value):
                    self.values[name] = self._arithmetic(sign, target, value)
                case ast.Assign() if pairs := bindings(statement):
                    for bound, term in [(bound, self.term(given)) for bound, given in pairs]:
                        is_whole = isinstance(bound, ast.Name)
                        self.values |= {name: term if is_whole else ((bound, name), term) for name in stores(bound)}
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self.values[name] = self.term(value)
                case ast.If():
                    self._branch(statement)
                case ast.For(_, bounds, body):
                    self.term(bounds)
                    self._forget(statement, "during")
                    self.run(body)._forget(statement, "after")
                case ast.Expr(value):
                    self.term(value)
                case ast.Return():
                    self.may_return = True
                case _:
                    self.writes |= not isinstance(statement, ast.Pass | ast.Assert)
        return self

    def term(self, node: ast.expr) -> Term:
        if node in self._outcomes:
            return self._outcomes[node]
        match node:
            case ast.Constant(value):
                return value if isinstance(value, int | float) else ("constant", value)
            case ast.Name(name):
                return self.values[name] if name in self.values else self._earlier(name)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._arithmetic(sign, left, right)
            case ast.IfExp(test, body, orelse):
                return _choice(self.term(test), self.term(body), self.term(orelse))
            case ast.Call():
                return self._call(node)
            case ast.Attribute(ast.Name("math"), "inf"):
                return math.inf
        parts = [self.term(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        match node, parts:
            case ast.UnaryOp(ast.USub()), [int() | float() as number]:
                return -number
            case ast.UnaryOp(ast.Not() | ast.Invert()), [bool() as truth]:
                return not truth
            case ast.Subscript() | ast.Attribute(attr="T"), [int() | float() as number, *_]:
                return number
            case ast.BoolOp(joint), _ if any(part is isinstance(joint, ast.Or) for part in parts):
                return isinstance(joint, ast.Or)
        return (getattr(node, "attr", type(getattr(node, "op", node)).__name__), *parts)

    def _earlier(self, name: str) -> Term:
        """A variable from before the block, or its number if it is a constant of the kernel or of its module."""
        kernel = self._flow.kernel
        if name not in kernel.variables:
            constant = self._flow.launch.constants.get(name)
            return constant if isinstance(constant, int | float) else name
        given = kernel.definitions.get(name)
        term = self.term(given) if given and not loads(given) & kernel.variables else name
        return term if isinstance(term, int | float) else name

    def _forget(self, loop: ast.For, when: str) -> None:
        self.values |= {name: (loop, when, name) for name in assigned([loop])}

    def _branch(self, statement: ast.If) -> None:
        if isinstance(test := self.term(statement.test), bool):
            self.run(statement.body if test else statement.orelse)
            return
        before, arms = self.values, []
        for arm in (statement.body, statement.orelse):
            self.values = dict(before)
            arms.append(self.run(arm).values)
        self.values = {name: _choice(test, *(arm.get(name, name) for arm in arms)) for name in arms[0] | arms[1]}

    def _arithmetic(self, sign: ast.AST, first: ast.expr, second: ast.expr) -> Term:
        left, right = self.term(first), self.term(second)
        if isinstance(left, int | float) and isinstance(right, int | float) and type(sign) in _FOLDED:
            folded: Term = _FOLDED[type(sign)](left, right)
            return folded
        if is_nan(left) or is_nan(right):
            return math.nan if isinstance(sign, ast.Add | ast.Sub | ast.Mult | ast.Div) else (sign, left, right)
        for number, other, node in ((left, right, second), (right, left, first)):
            is_first = node is second
            match sign:
                case ast.Add() if number == 0 or is_infinite(other):
                    return other
                case ast.Sub() if not is_first and (number == 0 or is_infinite(other)):
                    return other
                case ast.Mult() | ast.BitAnd() if number == 0:
                    return number
                case ast.Mult() if number == 1:
                    return other
                case ast.Div() if is_first and number == 0:
                    return 0
                case ast.Div() if not is_first and number == 1:
                    return other
                case ast.Mult() | ast.Div() if is_infinite(number) and (is_first or isinstance(sign, ast.Mult)):
                    if self._is_scale(node, other):
                        return number
                case ast.BitOr() if number is True:
                    return True
                case ast.BitOr() if number is False:
                    return other
                case ast.cmpop() if is_infinite(number) and type(sign) in _FOLDED and other in self._finite:
                    self.compared[str(other)] = number
                    return bool(_FOLDED[type(sign)](*((number, 0) if is_first else (0, number))))
        if left == right and isinstance(sign, ast.Sub | ast.Div):
            return 0 if isinstance(sign, ast.Sub) else 1
        return (type(sign).__name__, left, right)

    def _is_scale(self, node: ast.expr, term: Term) -> bool:
        """Whether the factor of an infinite score is positive. For a scalar, anything else would make the sum NaN."""
        if isinstance(term, int | float):
            return term > 0
        is_negated = any(isinstance(inner, ast.USub) for inner in ast.walk(node))
        return node in self._flow.values and not self._flow[node].shape and not is_negated

    def _call(self, node: ast.Call) -> Term:
        call, name = self._flow.operands(node, self._helper), last_name(node)
        given = [self.term(passed) for passed in call.args]
        named = {keyword.arg: self.term(keyword.value) for keyword in call.keywords}

        def passed(position: int | None, keyword: str) -> Term:
            return given[position] if position is not None and position < len(given) else named.get(keyword)

        if self._flow.kernel.helper(node.func):
            return self._helper_call(node, given, named)
        if operations.is_access(name):
            # A descriptor's method has its arguments in other places.
            mask = passed(operations.mask_position(name), "mask") if call is node else None
            if name == "load":
                other = passed(2, "other")
                return self._fill(other) if mask is False and other is not None else (name, passed(0, "pointer"), mask)
            value = passed(1 if call is node else 2, "value" if name == "store" else "val")
            restores = name == "store" and value == ("load", passed(0, "pointer"), mask)
            self.writes |= not (mask is False or restores or (name == "atomic_add" and value == 0))
            return (node,)
        self.writes |= name in ("store_tensor_descriptor", "scatter", "inline_asm_elementwise", "device_print")
        match name, given:
            case "float", [("constant", str() as text)]:
                return float(text)
            case (("zeros" | "zeros_like"), _):
                return 0
            case "full", _ if isinstance(value := passed(1, "value"), int | float):
                return value
            case "where", [test, first, second]:
                return _choice(test, self._fill(first), self._fill(second))
            case "dot", [first, second, *_]:
                product, total = 0 if 0 in (first, second) else (name, first, second), passed(2, "acc")
                return product if total is None else total if product == 0 else ("Add", total, product)
            case (("maximum" | "minimum"), [first, second]):
                neutral = -math.inf if name == "maximum" else math.inf
                if neutral in (first, second) or first == second:
                    return second if first == neutral else first
            case "sum", [0, *_]:
                return 0
            case _, [value] if name in _EXPONENTIALS and (value in (0, -math.inf) or is_nan(value)):
                return math.exp(value)  # type: ignore[arg-type]
            case _, [value, *_] if name in operations.CASTS | operations.HINTS and _keeps_its_value(call, value):
                return value
            case _, [int() | float() as value, *_] if name in _UNIFORM and _is_of_one_tile(node, named):
                return value
        return (name, *given, *named.items())

    def _fill(self, term: Term) -> Term:
        is_huge = self._rounds_fills and isinstance(term, int | float) and abs(term) >= _HUGE
        return math.copysign(math.inf, term) if is_huge else term  # type: ignore[arg-type]

    def _helper_call(self, node: ast.Call, given: list[Term], named: dict[str | None, Term]) -> Term:
        """Looks into a helper that only returns an expression, such as a library's own `exp`."""
        helper = self._flow.kernel.helper(node.func)
        assert helper
        self.writes |= not operations.is_elementwise(helper.operations)
        match [statement for statement in helper.node.body if not is_text(statement)]:
            case [ast.Return(ast.expr() as value)] if len(given) == len(helper.parameters) and not helper.helpers:
                inner = Effects(self._flow, {}, helper=helper)
                inner.values = {name: (helper.symbol, name) for name in loads(value)}
                inner.values |= zip(helper.parameters, given, strict=True)
                return inner.term(value)
        return (helper.symbol, *given, *named.items())


def _choice(test: Term, first: Term, second: Term) -> Term:
    if isinstance(test, int):
        return first if test else second
    return first if first == second else ("where", test, first, second)


def _keeps_its_value(cast: ast.Call, value: Term) -> bool:
    """Whether a cast or a hint leaves the value as it is. Rounding to another float does not count as a change."""
    is_to_integer = any("int" in last_name(passed) for passed in [*cast.args[1:], *(k.value for k in cast.keywords)])
    return value == 0 or not (argument(cast, None, "bitcast") or (is_to_integer and value != 1))


def _is_of_one_tile(call: ast.Call, named: dict[str | None, Term]) -> bool:
    """Whether the call is neither Python's `min` or `max` of several values, nor a reduction that gives indices."""
    return not (isinstance(call.func, ast.Name) and len(call.args) > 1) and "return_indices" not in named
