"""One Triton kernel, and what its source says about how it divides its work."""

import ast
import functools
from collections.abc import Iterable

import sympy

from kernelhone.evidence import Launch, Symbol
from kernelhone.kernels.analysis.counted_loops import with_counted_loops, with_only_range_loops
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import BLOCK_POINTER
from kernelhone.kernels.analysis.operations import ACROSS_ELEMENTS, BLOCK_POINTERS, MATMULS, is_elementwise
from kernelhone.kernels.source.ast_builders import argument, bindings, changed, walk
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import calls, first_name, is_text, last_name, loads, parameters, stores


class Kernel:
    """A kernel's definition. What it answers holds for every launch; a `Flow` also knows one launch's values."""

    def __init__(self, code: Codebase, symbol: Symbol, node: ast.FunctionDef) -> None:
        self._code, self.symbol, self.node = code, symbol, node
        self.parameters = parameters(node)
        self.constexprs = [parameter.arg for parameter in node.args.args if "constexpr" in ast.dump(parameter)]
        self.autotune = next(filter(_is_autotuner, node.decorator_list), None)
        self.body = ast.Module(node.body, [])
        self._helpers_by_name: dict[str, Kernel | None] = {}

    @classmethod
    def find(cls, code: Codebase, symbol: Symbol) -> "Kernel | None":
        node = code[symbol.file].kernel(symbol.name)
        return cls(code, symbol, node) if node else None

    def with_body(self, body: list[ast.stmt]) -> "Kernel":
        return Kernel(self._code, self.symbol, changed(self.node, body=body))

    def with_parameters(self, names: list[str]) -> "Kernel":
        given = changed(self.node.args, args=[*self.node.args.args, *map(ast.arg, names)])
        return Kernel(self._code, self.symbol, changed(self.node, args=given))

    @property
    def first_statement(self) -> ast.stmt:
        return next((statement for statement in self.node.body if not is_text(statement)), self.node.body[0])

    @functools.cached_property
    def unspecialized(self) -> set[str]:
        """The parameters that the author told the compiler not to specialize on, even for a multiple of 16."""
        lists = [
            keyword.value
            for decorator in self.node.decorator_list
            for keyword in getattr(decorator, "keywords", [])
            if (keyword.arg or "").startswith("do_not_specialize")
        ]
        listed = [node.value for node in walk(lists) if isinstance(node, ast.Constant)]
        return {name for position, name in enumerate(self.parameters) if name in listed or position in listed}

    @functools.cached_property
    def counted(self) -> ast.Module:
        """The body, with `for` in place of each `while` that only counts."""
        return ast.Module(with_counted_loops(self.node.body), [])

    @functools.cached_property
    def assigned(self) -> set[str]:
        return stores(self.body)

    @functools.cached_property
    def definitions(self) -> dict[str, ast.expr]:
        """The value of each variable that is assigned only once."""
        targets = [node.id for node in ast.walk(self.body) if isinstance(node, ast.Name) and stores(node)]
        pairs = [pair for node in ast.walk(self.body) for pair in bindings(node)]
        pairs += [
            (node.target, node.value) for node in ast.walk(self.body) if isinstance(node, ast.AnnAssign) and node.value
        ]
        found = {target.id: value for target, value in pairs if isinstance(target, ast.Name)}
        return {name: value for name, value in found.items() if [*targets, *self.parameters].count(name) == 1}

    @functools.cached_property
    def inputs(self) -> dict[str, set[str]]:
        """For each variable, the names that its assignments read."""
        found: dict[str, set[str]] = {}
        for node in ast.walk(self.body):
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
                found |= {name: found.get(name, set()) | loads(node) for name in stores(node)}
        return found

    @functools.cached_property
    def variables(self) -> set[str]:
        return {*self.parameters, *self.assigned}

    def helper(self, named: ast.AST) -> "Kernel | None":
        """The repository's Triton function that a name in the body stands for."""
        if not (root := first_name(named)) or root in self.variables:
            return None
        if (name := ast.unparse(named)) not in self._helpers_by_name:
            self._helpers_by_name[name] = self._find_helper(name)
        return self._helpers_by_name[name]

    def _find_helper(self, name: str) -> "Kernel | None":
        symbol = self._code.kernel_named(self.symbol.file, name)
        node = symbol and self._code[symbol.file].definition(symbol.name)
        return Kernel(self._code, symbol, node) if symbol and isinstance(node, ast.FunctionDef) else None

    def reads_alike(self, other: "Kernel", names: set[str]) -> bool:
        """Whether these names of the other kernel's file would mean the same in this kernel's body."""
        here, there = self.symbol.file, other.symbol.file
        return not names & self.variables and (
            here == there or all(self._code.meaning(here, name) == self._code.meaning(there, name) for name in names)
        )

    @functools.cached_property
    def helpers(self) -> dict[str, "Kernel"]:
        """The repository's Triton functions that the kernel names, at any depth."""
        found, pending, seen = dict[str, Kernel](), [self], {self.symbol}
        while pending:
            owner = pending.pop(0)
            for node in ast.walk(owner.body):
                if helper := owner.helper(node):
                    found.setdefault(last_name(node), helper)
                    if helper.symbol not in seen:
                        seen.add(helper.symbol)
                        pending.append(helper)
        return found

    @functools.cached_property
    def operations(self) -> set[str]:
        """The names of all that the kernel and its helpers call, except Python's scalar `min` and `max`."""
        found = [call for kernel in [self, *self.helpers.values()] for call in calls(kernel.body)]
        return {last_name(call) for call in found if ast.unparse(call.func) not in ("min", "max")}

    @property
    def has_only_elementwise_helpers(self) -> bool:
        """Whether every helper computes each element from the same element of its arguments."""
        return all(is_elementwise(helper.operations) for helper in self.helpers.values())

    @property
    def may_wait(self) -> bool:
        """Whether the programs may wait for each other, so that their order and their number matter."""
        spins = any(isinstance(node, ast.While) for node in ast.walk(self.counted))
        return spins or bool(self.operations & {"atomic_cas", "atomic_poll"})

    @property
    def crosses_elements(self) -> bool:
        return bool(self.operations & ACROSS_ELEMENTS)

    @property
    def chooses_its_warps(self) -> bool:
        """Whether a decorator sets `num_warps`, whatever the launch says."""
        return any("num_warps" in ast.dump(decorator) for decorator in self.node.decorator_list)

    @property
    def has_dot(self) -> bool:
        return bool(self.operations & MATMULS)

    @property
    def has_atomics(self) -> bool:
        return any(name.startswith("atomic_") for name in self.operations)

    @property
    def loops(self) -> list[ast.For]:
        return [node for node in ast.walk(self.counted) if isinstance(node, ast.For)]

    @functools.cached_property
    def language(self) -> str:
        """The file's own name for `triton.language`, with its dot."""
        found = (call.func for call in calls(self.body, "arange", "program_id", "load") if not self.helper(call.func))
        return next((ast.unparse(function).removesuffix(last_name(function)) for function in found), "tl.")

    @functools.cached_property
    def _flow(self) -> Flow:
        """The kernel's dataflow with no argument known, followed through every kind of loop."""
        any_launch = Launch(kernel=self.symbol, caller=None, grid=[], scalars={}, tensors={})
        return Flow(self.with_body(with_only_range_loops(self.counted.body)), any_launch)

    def depends(self, expression: ast.AST, *indices: ast.Call) -> bool:
        """Whether an expression of the body depends on one of these calls of `program_id` or `arange`."""
        return self._flow.depends(expression, self._sources_of(indices))

    def _sources_of(self, indices: Iterable[ast.Call]) -> set[sympy.Symbol]:
        return {source for call in indices for source in self._flow.sources_of(call)}

    def uses_of(self, name: str) -> list[ast.Name]:
        return [node for node in ast.walk(self.body) if isinstance(node, ast.Name) and node.id == name]

    def strides_loop(self, block: str) -> bool:
        """Whether a loop advances by the block, or runs once for each block."""
        for loop in self.loops:
            arguments = loop.iter.args if isinstance(loop.iter, ast.Call) else []
            steps = arguments[2:] + [call.args[-1] for bound in arguments[:2] for call in self._divisions(bound)]
            if any(self._flow.depends(step, {sympy.Symbol(block)}) for step in steps):
                return True
        return False

    def _divisions(self, bound: ast.expr) -> list[ast.Call]:
        """The calls of `cdiv` in a loop's bound, or in what is assigned to the bound's variables."""
        assignments = [node for node in ast.walk(self.body) if isinstance(node, ast.Assign)]
        values = [bound, *(assignment.value for assignment in assignments if stores(assignment) & loads(bound))]
        return [call for value in values for call in calls(value, "cdiv") if call.args]

    def offsets_programs(self, block: str, axis: int | None = None) -> bool:
        """Whether a program's first element is its id, on that axis or on any, times the block."""
        ids = [
            call
            for call in calls(self.body, "program_id")
            if axis is None or getattr(argument(call, 0, "axis"), "value", axis) == axis
        ]
        for node in ast.walk(self.body):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                orders = ((node.left, node.right), (node.right, node.left))
                if any(block in loads(factor) and self.depends(other, *ids) for factor, other in orders):
                    return True
        return False

    def shapes_tiles(self, block: str) -> bool:
        """Whether the name is part of the size of a tile."""
        return block in self._tile_sizes

    @functools.cached_property
    def square_sizes(self) -> set[str]:
        """The block sizes that stand twice in one shape, as in `tl.zeros((BLOCK, BLOCK))`."""
        shapes = [node.elts for node in ast.walk(self.body) if isinstance(node, ast.Tuple | ast.List)]
        sides = [[side.id for side in shape if isinstance(side, ast.Name)] for shape in shapes]
        return {name for names in sides for name in names if names.count(name) > 1 and self.shapes_tiles(name)}

    @functools.cached_property
    def _tile_sizes(self) -> set[str]:
        """The names in each `arange` and `block_shape`. A block pointer's strides and whole shape do not count."""
        blocks = [
            argument(call, position, "block_shape")
            for name, position in BLOCK_POINTERS.items()
            for call in calls(self.body, name)
        ]
        return set().union(*map(loads, [*calls(self.body, "arange"), *filter(None, blocks)]))

    @property
    def masks_its_stores(self) -> bool:
        """Whether every store of a tile is masked. The store of a scalar, such as a row's mean, needs no mask."""
        tiles = {BLOCK_POINTER, *self._sources_of(calls(self.body, "arange"))}
        return all(
            len(call.args) > 2 or {"mask", "boundary_check"} & {keyword.arg for keyword in call.keywords}
            for call in calls(self.body, "store")
            if self._flow.depends(argument(call, 0, "pointer") or call, tiles)
        )


def _is_autotuner(decorator: ast.expr) -> bool:
    """Whether the decorator is Triton's autotuner, or one of the repository's own."""
    takes_configs = isinstance(decorator, ast.Call) and argument(decorator, None, "configs") is not None
    return takes_configs or last_name(decorator).endswith("autotune")
