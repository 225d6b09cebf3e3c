"""Gives each expression of a kernel its `Value`."""

import ast
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy

from kernelhone.evidence import Launch
from kernelhone.kernels.analysis import operations
from kernelhone.kernels.analysis.facts import BLOCK_POINTER, LOADED, PROGRAMS, Access, Value, broadcast
from kernelhone.kernels.source.ast_builders import argument, changed, expression
from kernelhone.kernels.source.module import first_name, last_name

if TYPE_CHECKING:
    from kernelhone.kernels.analysis.kernel import Kernel

_POLYNOMIAL: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_FOLDED: dict[str, Callable[..., int]] = {
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "minimum": min,
}
_MAX_SUMMANDS = 64


class Expressions:
    """The part of the dataflow analysis that evaluates expressions. `Flow` adds the statements."""

    def __init__(self, kernel: "Kernel", launch: Launch) -> None:
        self.kernel, self.launch = kernel, launch
        self.values: dict[ast.AST, Value] = {}
        # The size of each `arange`, by its symbol.
        self.elements: dict[sympy.Symbol, str] = {}
        # The formula of each of those sizes.
        self.extents: dict[str, sympy.Expr] = {}
        # Each opaque term, which is one that is not a polynomial, with its operation and operands.
        self.terms: dict[sympy.Symbol, tuple[str, tuple[Value, ...]]] = {}
        # False once something was met whose shape or effect is not known.
        self.is_followed = kernel.has_only_elementwise_helpers
        self._transposes = False
        self._accesses: dict[ast.Call, Access] = {}
        self._interned: dict[object, sympy.Symbol] = {}
        self._around: tuple[ast.stmt, ...] = ()
        self._numbers = {sympy.Symbol(name): value for name, value in launch.scalars.items()}
        self._scope: dict[str, Value] = {}
        for name in kernel.parameters:
            symbol, pointers = sympy.Symbol(name), frozenset({name} & launch.tensors.keys())
            self._scope[name] = Value(symbol, sources=frozenset([symbol]), pointers=pointers)

    def __getitem__(self, node: ast.AST) -> Value:
        return self.values[node]

    @property
    def is_understood(self) -> bool:
        """Whether all shapes and effects are known, and each element index stays on its axis."""
        return self.is_followed and not self._transposes

    def number(self, formula: sympy.Expr | str) -> int | None:
        """The formula's value in this launch, if that is the same for all programs and elements."""
        if isinstance(formula, str):
            sizes = (value.formula for node, value in self.values.items() if ast.unparse(node) == formula)
            return int(formula) if formula.isdigit() else self.number(next(sizes, LOADED))
        found = sympy.sympify(formula.xreplace(self._numbers))
        return int(found) if found.is_Integer else None

    def operands(self, call: ast.Call, inside: "Kernel | None" = None) -> ast.Call:
        """Spells a method call as the function call that it stands for: `x.sum(0)` as `sum(x, 0)`.

        `inside` is the helper that holds the call, if the kernel itself does not.
        """
        owner, root = call.func.value if isinstance(call.func, ast.Attribute) else None, first_name(call.func)
        if owner is None or (root and root not in (inside or self.kernel).variables):
            return call
        return changed(call, func=expression(f"{self.kernel.language}{last_name(call)}"), args=[owner, *call.args])

    def is_reduction(self, node: ast.AST) -> bool:
        is_builtin = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in ("min", "max")
        return isinstance(node, ast.Call) and last_name(node) in operations.REDUCTIONS and not is_builtin

    def quotient(self, dividend: sympy.Expr, divisor: sympy.Expr, kind: str = "FloorDiv") -> sympy.Expr:
        """The formula of `dividend // divisor` for two scalars, or with the kind `cdiv`, of that function."""
        exact = sympy.expand(dividend / divisor)
        is_exact = sympy.denom(sympy.together(exact)) == 1
        return exact if is_exact else self._term(kind, Value(dividend), Value(divisor)).formula

    def _term(self, name: str, *operands: Value, key: object = None, **fields: Any) -> Value:
        """The value of an opaque operation. The same name, key and operands always give the same symbol."""
        formulas = tuple(operand.formula for operand in operands)
        symbol = self._interned.setdefault((name, key, formulas), sympy.Symbol(f"<{name} {len(self._interned)}>"))
        self.terms[symbol] = (name, operands)
        numbers: list[Any] = [self.number(formula) for formula in formulas] if name in _FOLDED else []
        if len(numbers) == 2 and None not in numbers and numbers[1]:
            self._numbers[symbol] = _FOLDED[name](*numbers)
        sources = frozenset().union(*(operand.sources for operand in operands))
        pointers = frozenset().union(*(operand.pointers for operand in operands))
        return dataclasses.replace(
            Value(symbol, broadcast(*(operand.shape for operand in operands)), sources, pointers), **fields
        )

    def _read(self, node: ast.expr) -> Value:
        self.values[node] = self._evaluate(node)
        return self.values[node]

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int() as number):
                return Value(sympy.Integer(int(number)))
            case ast.Name(name):
                return self._scope.get(name) or Value(sympy.Symbol(name))
            case ast.BinOp(
                ast.BinOp(ast.Name() as size, ast.FloorDiv(), ast.Name(unit)), ast.Mult(), ast.Name(again)
            ) if unit == again and self._only_hints(size, unit):
                self._arithmetic(node.op, self._read(node.left), self._read(node.right))
                return self[size]
            case ast.BinOp(left, sign, right):
                return self._arithmetic(sign, self._read(left), self._read(right))
            case ast.Compare(left, [sign], [right]):
                return self._comparison(sign, self._read(left), self._read(right))
            case ast.Call():
                return self._call(node)
            case ast.Subscript(owner, index) if self._read(owner).shape:
                return self._expanded(self[owner], index)
        parts = [self._read(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Attribute):
            self.is_followed &= not (parts[0].shape and node.attr in ("shape", "numel"))
            if node.attr == "T":
                return self._transposed(node.attr, parts[0])
            return self._term(node.attr, *parts, shape=(), sources=frozenset(), pointers=frozenset())
        kind = node.op if isinstance(node, ast.UnaryOp | ast.BoolOp) else node
        return self._term(type(kind).__name__, *parts, key=ast.unparse(node))

    def _only_hints(self, size: ast.Name, unit: str) -> bool:
        """Whether `size // unit * unit` only tells the compiler of a multiple, and leaves the size as it is."""
        sizes = self.launch.scalars
        return unit in self.kernel.constexprs and bool(sizes.get(unit)) and sizes.get(size.id, -1) % sizes[unit] == 0

    def _arithmetic(self, sign: ast.operator, left: Value, right: Value) -> Value:
        value = self._term(type(sign).__name__, left, right)
        if isinstance(sign, ast.BitAnd):
            return dataclasses.replace(value, below=left.below | right.below)
        # Products of loaded tiles are data, and would only make long polynomials.
        is_data = isinstance(sign, ast.Mult) and any(side.is_loaded and side.shape for side in (left, right))
        summands = [len(sympy.Add.make_args(side.formula)) for side in (left, right)]
        is_too_long = isinstance(sign, ast.Mult) and math.prod(summands) > _MAX_SUMMANDS
        if type(sign) not in _POLYNOMIAL or is_data or is_too_long:
            return value
        return dataclasses.replace(value, formula=sympy.expand(_POLYNOMIAL[type(sign)](left.formula, right.formula)))

    def _comparison(self, sign: ast.cmpop, left: Value, right: Value) -> Value:
        value = self._term(type(sign).__name__, left, right, pointers=frozenset())
        if isinstance(sign, ast.Is | ast.IsNot):
            return Value(value.formula)
        pairs = {ast.Lt: [(left.formula, right.formula)], ast.Gt: [(right.formula, left.formula)]}
        return dataclasses.replace(value, below=frozenset(pairs.get(type(sign), [])))

    def _expanded(self, value: Value, index: ast.expr) -> Value:
        """The value of `x[:, None]`. An element index that moves to another axis gets a new, primed symbol."""
        entries = [ast.unparse(entry) for entry in (index.elts if isinstance(index, ast.Tuple) else [index])]
        if set(entries) - {":", "None"} or entries.count(":") != len(value.shape):
            self.is_followed = False
            return self._term("index", value, key=index)
        sizes = iter(value.shape)
        shape = tuple(next(sizes) if entry == ":" else "1" for entry in entries)
        primes = "'" * (len(entries) - 1 - "".join(entry[0] for entry in entries).rindex(":"))
        # The primes are capped at the rank, or a loop that reduces and expands would find new indices forever.
        moved = {
            element: element if element.name.endswith("'" * len(shape)) else sympy.Symbol(element.name + primes)
            for element in value.sources & self.elements.keys()
        }
        self.elements |= {new: self.elements[old] for old, new in moved.items()}

        def move_formula(formula: sympy.Expr) -> sympy.Expr:
            inside = {term: self.terms[term] for term in formula.free_symbols if term in self.terms}
            terms = {
                symbol: self._term(name, *map(move_sources, given), key=(symbol, primes)).formula
                for symbol, (name, given) in inside.items()
                if primes and any(operand.sources & moved.keys() for operand in given)
            }
            return formula.xreplace(moved | terms)

        def move_sources(old: Value) -> Value:
            return dataclasses.replace(old, sources=frozenset(moved.get(source, source) for source in old.sources))

        below = frozenset((move_formula(index), move_formula(limit)) for index, limit in value.below)
        return dataclasses.replace(move_sources(value), formula=move_formula(value.formula), shape=shape, below=below)

    def _call(self, node: ast.Call) -> Value:
        call, name = self.operands(node), last_name(node)
        given = [self._read(passed) for passed in [*call.args, *(keyword.value for keyword in call.keywords)]]
        if self.kernel.helper(node.func):
            return self._term(name, *given)
        if name in ("program_id", "arange") and given:
            return self._index(name, call, given)
        if operations.is_access(name) and given:
            return self._access(node, call, name, given)
        if name in operations.CASTS | operations.HINTS and call.args and not argument(call, None, "bitcast"):
            return given[0]
        if name in operations.MAKERS and isinstance(shape := argument(call, 0, "shape"), ast.Tuple | ast.List):
            return self._term(name, *given, shape=tuple(map(ast.unparse, shape.elts)))
        if self.is_reduction(node) and given:
            return self._term(f"{name} of elements", *given, shape=self._reduced(call, given[0].shape))
        if name == "dot" and len(given) > 1:
            return self._term(name, *given, shape=given[0].shape[:-1] + given[1].shape[-1:])
        if name == "trans" and len(given) == 1 and len(given[0].shape) == 2:
            return self._transposed(name, given[0])
        self.is_followed &= name not in operations.UNFOLLOWED | operations.MAKERS
        value = self._term(name, *given)
        if name in operations.BLOCK_POINTERS:
            return dataclasses.replace(value, sources=value.sources | {BLOCK_POINTER})
        return value

    def _transposed(self, name: str, tile: Value) -> Value:
        self._transposes |= bool(tile.shape)
        return self._term(name, tile, shape=tile.shape[::-1])

    def _index(self, name: str, call: ast.Call, given: list[Value]) -> Value:
        if name == "program_id":
            self.is_followed &= bool(given[0].formula.is_Integer)
            symbol = PROGRAMS[(self.number(given[0].formula) or 0) % 3]
            return Value(symbol, (), frozenset([symbol]))
        end = argument(call, 1, "end") or call
        size = ast.unparse(end) if given[0].formula == 0 else f"{ast.unparse(end)} - ({ast.unparse(call.args[0])})"
        symbol = sympy.Symbol(f"<element of {size}>")
        self.elements[symbol] = size
        self.extents[size] = self[end].formula - given[0].formula if end in self.values else symbol
        return Value(symbol + given[0].formula, (size,), frozenset([symbol]))

    def _access(self, node: ast.Call, call: ast.Call, name: str, given: list[Value]) -> Value:
        mask = argument(call, operations.mask_position(name), "mask")
        address = self[argument(call, 0, "pointer") or call.keywords[0].value]
        is_masked = mask is not None and ast.unparse(mask) != "None"
        self._accesses[node] = Access(node, name, address, self[mask] if mask and is_masked else None, self._around)
        self.is_followed &= call is node and bool(call.args)
        value = self._term(name, *given, key=node, pointers=frozenset())
        return dataclasses.replace(value, sources=value.sources | {LOADED})

    def _reduced(self, call: ast.Call, shape: tuple[str, ...]) -> tuple[str, ...]:
        axis, keep_dims = argument(call, 1, "axis"), argument(call, None, "keep_dims")
        number = None if axis is None else {"0": 0, "1": 1, "2": 2, "-1": len(shape) - 1}.get(ast.unparse(axis))
        self.is_followed &= len(call.args) <= 2 and not argument(call, None, "return_indices")
        self.is_followed &= number is not None or axis is None or ast.unparse(axis) == "None"
        if keep_dims and ast.unparse(keep_dims) == "True":
            return tuple("1" if number in (None, position) else size for position, size in enumerate(shape))
        return tuple(size for position, size in enumerate(shape) if number not in (None, position))
