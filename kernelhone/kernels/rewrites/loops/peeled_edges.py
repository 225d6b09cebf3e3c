"""Handles the misaligned head and tail of a row separately, so that everything between them moves in whole vectors."""

import ast

import sympy

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import PROGRAMS, Access
from kernelhone.kernels.analysis.operations import MAKERS
from kernelhone.kernels.analysis.printing import printed
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assigned, assignment, bindings, operand, walk
from kernelhone.kernels.source.module import calls
from kernelhone.kernels.transforms.split_tile import SplitTile, single_block

NAME = "peeled-edges"
# In elements: a whole number of vectors for every type.
_UNIT = 16
_MIN_WIDTH = 256
_MINUS_INFINITY = ("float('-inf')", "-float('inf')", "-math.inf")
_LOWEST = "-3.4028234e38"


def _index_code(around: tuple[ast.stmt, ...], elements: str) -> str:
    """The code for a column's index within the aligned part of the row."""
    return " + ".join([*(ast.unparse(outer.target) for outer in around if isinstance(outer, ast.For)), elements])


class PeeledEdges(BodyRewrite):
    """The aligned addresses are computed as multiples, not declared to be, so a misaligned tensor is only slower."""

    name, suffix, purpose = NAME, "peeled", "with its rows' misaligned ends taken apart"
    reorders_sums = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        self._block, (self._element,) = single_block(flow), flow.elements
        vectors = [access for access in flow.accesses if access.address.shape]
        widths = {limit for access in vectors for _, limit in access.below}
        require(len(widths) == 1 and min(widths).is_Symbol, "the vectors are not all masked by one width")
        self._width = widths.pop()
        require(self._width.name not in assigned(self.body), "the kernel assigns to the width")
        self._starts = {access.call: self._start(access) for access in vectors}
        self._row = next((start for start in self._starts.values() if start != 0), sympy.Integer(0))
        self._aligned = [access for access in vectors if self._is_aligned_alike(self._starts[access.call])]
        steps = [self._width, *(self._row.coeff(program) for program in PROGRAMS)]
        odd = [step for step in steps if (flow.number(step) or 0) % (_UNIT // 2)]
        require(odd and (flow.number(self._width) or 0) >= _MIN_WIDTH, "the rows are aligned, or short")
        self._bounds = self._bound_tests()
        self._check_indices()
        self.keeps_bits = not flow.reduces
        self.conditions += [
            f"{self.on_host(self._width)} >= {_MIN_WIDTH}",
            f"{operand(self.on_host(odd[0]))} % {_UNIT} != 0",
        ]
        require(
            flow.loops or self.launch.scalars[self._block] >= (flow.number(self._width) or 0),
            "one block does not cover the row",
        )
        self.vary_warps()

    def _column(self, around: tuple[ast.stmt, ...]) -> sympy.Expr:
        loops = [loop for outer in around if (loop := self.flow.loop(outer))]
        return self._element + sum(loop.counter for loop in loops) * sympy.Symbol(self._block)

    def _start(self, access: Access) -> sympy.Expr:
        """The offset, within its tensor, of the row that the access reads or writes."""
        column = self._column(access.around)
        require(access.base and (column, self._width) in access.below, "an access is not masked by the width")
        start = sympy.expand(access.offset - column)
        is_plain = all(symbol in PROGRAMS or symbol.name in self.launch.scalars for symbol in start.free_symbols)
        require(is_plain, "a row does not start at a fixed offset")
        return start

    def _is_aligned_alike(self, start: sympy.Expr) -> bool:
        zero = dict.fromkeys(PROGRAMS, 0)
        pairs = [(start.coeff(program), self._row.coeff(program)) for program in PROGRAMS]
        pairs.append((start.xreplace(zero), self._row.xreplace(zero)))
        pairs = [(own, first) for own, first in pairs if own != first]
        if any(self.flow.number(sympy.sympify(own - first)) != 0 for own, first in pairs):
            return False
        self.conditions += [f"{self.on_host(own)} == {self.on_host(first)}" for own, first in pairs]
        return True

    def _bound_tests(self) -> dict[ast.AST, tuple[ast.stmt, ...]]:
        """Each test of a column against the width, with the loop around it."""
        flow, tests = self.flow, dict[ast.AST, tuple[ast.stmt, ...]]()
        for loop in flow.loops:
            is_flat = not any(map(flow.loop, loop.around)) and loop.step.formula == sympy.Symbol(self._block)
            require(is_flat and flow.walks(loop, self._width, self._block), "a loop does not step along the row")
            require(all(loop.rebound[name][0].shape for name in loop.inductions), "a loop advances a scalar")
            require(all(access.address.shape for access in flow.inside(loop)), "a loop loads or stores scalars")
        for node, value in flow.values.items():
            if isinstance(node, ast.Compare) and {self._element, self._width} <= value.sources and not value.is_loaded:
                around = tuple(loop.node for loop in flow.loops if node in walk(loop.node.body))
                require(value.below == {(self._column(around), self._width)}, "the width is tested in another way")
                tests[node] = around
        return tests

    def _check_indices(self) -> None:
        """Requires that no column index or loop counter is used as data, since the rewrite changes their order."""
        flow, counted = self.flow, {self._element, *(loop.counter for loop in self.flow.loops)}
        for parent, value in flow.values.items():
            children = [flow[child] for child in ast.iter_child_nodes(parent) if child in flow.values]
            is_address = flow.access(parent) or (isinstance(parent, ast.Compare) and value.shape)
            if any(child.formula.free_symbols & counted for child in children) and not is_address:
                require(value.formula.free_symbols & counted, "a column's index is used as data")
        sized: list[ast.AST] = [*calls(flow.kernel.body, "arange", *MAKERS), *(loop.call for loop in flow.loops)]
        sized += [advance for loop in flow.loops for advance in loop.inductions.values()]
        require({*flow.kernel.uses_of(self._block)} <= {*walk(sized)}, "the block is used as a number")

    def _running_maxima(self) -> list[ast.AST]:
        """The initial values of running maxima, which must become finite.

        The aligned part may be all -inf where the row is not, and -inf minus -inf is NaN.
        """
        loops = [loop for loop in self.flow.loops if calls(loop.node, "exp", "exp2")]
        carried = {name for loop in loops for name in loop.carried}
        pairs = [pair for statement in self.body for pair in bindings(statement)]
        return [
            value for name, value in pairs if ast.unparse(name) in carried and ast.unparse(value) in _MINUS_INFINITY
        ]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        flow, language, width = self.flow, self.language, self._width.name
        row, head, body, edge, elements = map(patch.name, ("row_start", "head", "body", "edge", "lanes"))
        ids = {program: f"{language}program_id({axis}).to({language}int64)" for axis, program in enumerate(PROGRAMS)}
        start = printed(flow, self._row, lambda symbol: ids.get(symbol, symbol.name))
        new = [
            assignment(row, start),
            assignment(head, f"(-{row} & {_UNIT - 1}).to({language}int32)"),
            assignment(body, f"({width} - {head}) // {_UNIT} * {_UNIT}"),
            assignment(elements, f"{language}arange(0, {self._block})"),
            assignment(edge, f"{language}arange(0, {2 * _UNIT})"),
            assignment(edge, f"{language}where({edge} < {head}, {edge}, {edge} + {body})"),
        ]
        bases = {name: patch.name(f"{name}_body") for name in dict.fromkeys(access.base for access in self._aligned)}
        new += [assignment(own, f"{name} + ({row} + {head}) // {_UNIT} * {_UNIT}") for name, own in bases.items()]
        ranges = calls(flow.kernel.body, "arange")
        sizes = [use for use in flow.kernel.uses_of(self._block) if use in walk(calls(flow.kernel.body, *MAKERS))]
        first: dict[ast.AST, str] = dict.fromkeys(ranges, f"{head} + {elements}")
        first |= {test: f"{_index_code(around, elements)} < {body}" for test, around in self._bounds.items()}
        first |= {
            access.call.args[0]: f"{bases[access.base]} + {_index_code(access.around, elements)}"
            for access in self._aligned
        }
        first |= {loop.bounds[1]: body for loop in flow.loops}
        first |= dict.fromkeys(self._running_maxima(), _LOWEST)
        second: dict[ast.AST, str] = {**dict.fromkeys(ranges, edge), **dict.fromkeys(sizes, str(2 * _UNIT))}
        return new + SplitTile(flow, patch, "edge", first, second, in_turn=True).block(self.body)

    def title(self, config: Config) -> str:
        return f"peel the rows' misaligned ends{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"Rows of {self.flow.number(self._width)} elements start or end inside a vector, so the compiler moves "
                "every element by itself."
            ),
            preconditions=[
                "Every vector access is masked by the row's width, which a block or a loop covers",
                "The order of columns does not matter",
            ],
            changed_relation=f"Columns to tiles: an aligned body, and at most {2 * _UNIT - 2} elements beside it.",
            predicted_evidence=[self.expects("vector_bytes", ">")],
            new_cost="One more short iteration for each loop, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, PeeledEdges)
