"""The dataflow analysis of a kernel. It follows the statements through both arms of each branch and each loop."""

import ast
import functools
import math
from collections.abc import Set
from typing import TYPE_CHECKING

import sympy

from kernelhone.evidence import Launch
from kernelhone.kernels.analysis.expressions import Expressions
from kernelhone.kernels.analysis.facts import Access, Loop, Value
from kernelhone.kernels.source.ast_builders import argument, assigned, exposed, walk
from kernelhone.kernels.source.module import last_name, loads, stores

if TYPE_CHECKING:
    from kernelhone.kernels.analysis.kernel import Kernel


class Flow(Expressions):
    """The values, memory accesses and loops of a kernel.

    The launch only says which arguments are tensors, and gives `number` its values.
    """

    def __init__(self, kernel: "Kernel", launch: Launch) -> None:
        super().__init__(kernel, launch)
        self._loops: dict[ast.For, Loop] = {}
        # The names that exist before each statement, with their values.
        self.scopes: dict[ast.stmt, dict[str, Value]] = {}
        # For each branch: the names that exist before it and that it changes, with their values before and after.
        self.rebound: dict[ast.If, dict[str, tuple[Value, Value]]] = {}
        self._run(kernel.node.body, [])

    @functools.cached_property
    def known(self) -> dict[ast.stmt, frozenset[str]]:
        """The names that exist before each statement."""
        return {statement: frozenset(scope) for statement, scope in self.scopes.items()}

    @property
    def accesses(self) -> list[Access]:
        return list(self._accesses.values())

    @property
    def loops(self) -> list[Loop]:
        return list(self._loops.values())

    @property
    def rank(self) -> int:
        return max((len(value.shape) for value in self.values.values()), default=0)

    @property
    def widest(self) -> int:
        """The number of elements in the kernel's largest tile."""
        return self.widest_in(self.kernel.node.body)

    def widest_in(self, block: list[ast.stmt]) -> int:
        return max((math.prod(self.number(size) or 1 for size in shape) for shape in self.shapes_in(block)), default=1)

    def shapes_in(self, block: list[ast.stmt]) -> set[tuple[str, ...]]:
        return {self[node].shape for node in walk(block) if node in self.values}

    @property
    def reduces(self) -> bool:
        return any(map(self.is_reduction, self.values))

    def axis_of(self, call: ast.Call) -> int | None:
        """The grid axis that a call of `program_id` or `num_programs` asks about."""
        given = argument(call, 0, "axis")
        return self.number(self[given].formula) if given else None

    @property
    def innermost(self) -> list[Loop]:
        return [loop for loop in self.loops if not any(loop.node in other.around for other in self.loops)]

    def access(self, node: ast.AST) -> Access | None:
        return self._accesses.get(node) if isinstance(node, ast.Call) else None

    def is_discarded(self, access: Access) -> bool:
        """Whether nothing reads what the access returns."""
        return any(isinstance(statement, ast.Expr) and statement.value is access.call for statement in self.known)

    def item_bytes(self, access: Access) -> int:
        """The size of one element of the accessed tensor, or 0 if the tensor is not known."""
        return self.launch.tensors[access.base].item_bytes if access.base else 0

    def narrow_load(self, formula: sympy.Expr) -> Access | None:
        """The load of 16-bit floats whose values have that formula, if there is one."""
        load = next((access for access in self.accesses if self[access.call].formula == formula), None)
        return load if load and self.item_bytes(load) == 2 and self.launch.tensors[load.base].is_float else None

    def loop(self, node: ast.stmt) -> Loop | None:
        return self._loops.get(node) if isinstance(node, ast.For) else None

    def inside(self, loop: Loop) -> list[Access]:
        return [access for access in self.accesses if loop.node in access.around]

    def statement_of(self, access: Access) -> ast.stmt:
        holders = [
            statement
            for statement in self.known
            if statement not in access.around and access.call in ast.walk(statement)
        ]
        return holders[-1]

    def loops_around(self, access: Access) -> list[Loop]:
        return [loop for statement in access.around if (loop := self.loop(statement))]

    def walks(self, loop: Loop, size: sympy.Expr, block: str) -> bool:
        """Whether the loop makes one iteration for each block of the size."""
        bounds = (loop.start.formula, loop.stop.formula, loop.step.formula)
        kind, given = self.terms.get(bounds[1], ("", ()))
        counts_blocks = kind == "cdiv" and [operand.formula for operand in given] == [size, sympy.Symbol(block)]
        return bounds == (0, size, sympy.Symbol(block)) or (counts_blocks and bounds[::2] == (0, 1))

    def contiguous_elements(self, access: Access) -> sympy.Symbol | None:
        """The element index along which the access's addresses are consecutive."""
        slopes = {
            element: self.slope(access.offset, element) for element in self.elements if access.offset.has(element)
        }
        return next(
            (element for element, slope in slopes.items() if slope is not None and self.number(slope) == 1), None
        )

    def only_bounds(self, mask: Value | None) -> bool:
        """Whether the mask says what its `below` says, and no more."""
        kind, given = self.terms.get(mask.formula, ("", ())) if mask else ("Lt", ())
        return kind in ("Lt", "Gt") or (kind == "BitAnd" and all(map(self.only_bounds, given)))

    def is_static(self, node: ast.AST) -> bool:
        """Whether the compiler knows the expression's value."""
        return all(source.name in self.kernel.constexprs for source in self[node].sources)

    def sources_of(self, node: ast.AST) -> set[sympy.Symbol]:
        """The symbols that the node depends on. An element index is named as on the axis that `arange` gave it."""
        if node in self.values:
            return {sympy.Symbol(source.name.rstrip("'")) for source in self[node].sources}
        return {source for child in ast.iter_child_nodes(node) for source in self.sources_of(child)}

    def depends(self, node: ast.AST, symbols: Set[sympy.Symbol]) -> bool:
        """Whether the node depends on one of the symbols, through any variables and loads."""
        return not self.sources_of(node).isdisjoint(symbols)

    def mentions(self, formula: sympy.Expr, symbol: sympy.Symbol) -> bool:
        """Whether the formula holds the symbol, even inside an opaque term."""
        operands = (operand for term in formula.free_symbols & self.terms.keys() for operand in self.terms[term][1])
        wanted = self.terms[symbol][1][0].sources if symbol in self.terms else {symbol}
        return formula.has(symbol) or any(
            wanted <= operand.sources and self.mentions(operand.formula, symbol) for operand in operands
        )

    def slope(self, formula: sympy.Expr, symbol: sympy.Symbol) -> sympy.Expr | None:
        """How much the formula grows when the symbol grows by one, or None unless that is always the same."""
        hidden = (operand for term in formula.free_symbols & self.terms.keys() for operand in self.terms[term][1])
        slope = formula.coeff(symbol)
        is_linear = not sympy.expand(formula - slope * symbol).has(symbol)
        return slope if is_linear and not any(symbol in operand.sources for operand in hidden) else None

    def iterations(self, loop: Loop) -> int | None:
        """The loop's trip count, if that is the same in every program."""
        length, step = self.number(loop.stop.formula - loop.start.formula), self.number(loop.step.formula)
        return -(-length // step) if length is not None and step else None

    def _run(self, block: list[ast.stmt], later: list[ast.stmt]) -> None:
        for position, statement in enumerate(block):
            self.scopes[statement] = dict(self._scope)
            match statement:
                case ast.Assign(targets, value):
                    self._bind(targets, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._bind([target], value)
                case ast.AugAssign(ast.Name(name) as target, sign, value):
                    self._scope[name] = self._arithmetic(sign, self._read(target), self._read(value))
                    self.values[statement] = self._scope[name]
                case ast.Expr(value):
                    self._read(value)
                case ast.If():
                    self._follow_branch(statement, block[position + 1 :] + later)
                case ast.For(ast.Name(), ast.Call(args=[_, *_]) as call, _, []) if last_name(call).endswith("range"):
                    self._follow_loop(statement, call, block[position + 1 :] + later)
                case ast.Pass() | ast.Return(None):
                    pass
                case _:
                    self.is_followed = False

    def _bind(self, targets: list[ast.expr], node: ast.expr) -> None:
        value = self._read(node)
        for target in targets:
            if isinstance(target, ast.Tuple) and isinstance(node, ast.Tuple) and len(target.elts) == len(node.elts):
                pairs = [(name_node, self[given]) for name_node, given in zip(target.elts, node.elts, strict=True)]
            elif isinstance(target, ast.Tuple):
                pairs = [(name_node, self._term("part", value, key=name_node)) for name_node in target.elts]
            else:
                pairs = [(target, value)]
            for bound, given in pairs:
                self.values[bound] = given
                self._scope |= dict.fromkeys(stores(bound), given)

    def _follow_branch(self, statement: ast.If, later: list[ast.stmt]) -> None:
        test, before, arms = self._read(statement.test), self._scope, []
        self._around += (statement,)
        for arm in (statement.body, statement.orelse):
            self._scope = dict(before)
            self._run(arm, later)
            if not (arm and isinstance(arm[-1], ast.Return)):
                arms.append(self._scope)
        self._around = self._around[:-1]
        self._scope = {}
        for name in {name: None for arm in arms for name in arm}:
            options = list(dict.fromkeys(arm[name] for arm in arms if name in arm))
            self._scope[name] = options[0] if len(options) == 1 else self._term("either", test, *options)
        self.rebound[statement] = {
            name: (first, last) for name, first in before.items() if (last := self._scope.get(name, first)) != first
        }

    def _follow_loop(self, node: ast.For, call: ast.Call, later: list[ast.stmt]) -> None:
        counter = self._interned.setdefault(node, sympy.Symbol(f"<position in loop {len(self._interned)}>"))
        changing, before = assigned(node.body) & self._scope.keys(), self._scope
        after = exposed(later) & changing
        zero = Value(sympy.Integer(0))
        loop = Loop(node, counter, zero, zero, zero, self._around, exposed(node.body) & changing | after, after)
        loop.start, loop.stop, loop.step = map(self._read, loop.bounds)
        self._loops[node] = loop
        self._classify(loop)
        count = Value(counter, (), frozenset([counter]))
        carried = {name: before[name] for name in changing}
        self._around += (node,)
        # What a name depends on grows with each iteration, until it has met all that the loop touches.
        while True:
            self._scope = before | {
                name: self._term("carried", count, value, key=name) for name, value in carried.items()
            }
            self._scope |= dict.fromkeys(stores(node.target), self._advanced(loop.start, loop.step, count))
            for name, advance in loop.inductions.items():
                self._scope[name] = self._advanced(before[name], self._read(advance.value), count)
            self._run(node.body, node.body + later)
            if all(self._scope[name].sources <= value.sources | {counter} for name, value in carried.items()):
                break
            carried = {name: self._term("either", value, self._scope[name]) for name, value in carried.items()}
        self._around = self._around[:-1]
        loop.rebound = {name: (before[name], self._scope[name]) for name in sorted(changing)}
        for name, (first, last) in loop.rebound.items():
            sources = (first.sources | last.sources | loop.start.sources | loop.stop.sources) - {counter}
            settled = Value(last.formula, last.shape, sources, last.pointers)
            self._scope[name] = self._term("after", settled, key=(node, name))

    def _advanced(self, first: Value, step: Value, count: Value) -> Value:
        return self._arithmetic(ast.Add(), first, self._arithmetic(ast.Mult(), step, count))

    def _classify(self, loop: Loop) -> None:
        """Sorts the names that a loop carries into inductions, totals and bitwise accumulators."""
        body = loop.node.body
        varying = assigned([loop.node])
        for name in sorted(loop.carried):
            writes = [
                node for node in walk(body) if isinstance(node, ast.Assign | ast.AugAssign) and name in stores(node)
            ]
            updates = [write for write in writes if isinstance(write, ast.AugAssign)]
            signs = {type(update.op) for update in updates}
            if len(updates) < len(writes):
                continue
            is_read = any(name in loads(statement) for statement in body)
            if signs in ({ast.BitOr}, {ast.BitXor}) and not is_read:
                loop.words[name] = updates
            if signs != {ast.Add}:
                continue
            amount = updates[0].value
            is_invariant = not (loads(amount) & varying or any(last_name(node) == "load" for node in ast.walk(amount)))
            if is_read and len(updates) == 1 and updates[0] in body and is_invariant:
                loop.inductions[name] = updates[0]
            elif not is_read:
                loop.totals[name] = updates
