"""Lets the compiler drop a bounds mask where the block divides the size."""

import ast

import sympy

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import PROGRAMS
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand
from kernelhone.kernels.source.module import last_name

NAME = "dropped-masks"


class DroppedMasks(Rewrite):
    """The kernel compares its block with a divisor of the size, so it stays right when the block is tuned again."""

    name, suffix = NAME, "unmasked"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._tests: dict[ast.Compare, tuple[str, str]] = {}
        for node, value in self.flow.values.items():
            bounds_a_tile = value.shape and len(value.below) == 1
            if isinstance(node, ast.Compare) and bounds_a_tile and node not in instance.left_out:
                ((index, limit),) = value.below
                if block := self._dividing_block(index, limit):
                    self._tests[node] = (block, limit.name)
        require(self._tests, "no mask is known to hold for whole blocks")
        self._divisors: dict[str, int] = {}
        for block, size in self._tests.values():
            self._divisors[size] = max(self._divisors.get(size, 0), self.launch.scalars[block])
        for size, divisor in self._divisors.items():
            self.conditions += [
                f"{operand(self.host_argument(size))} > 0",
                f"{operand(self.host_argument(size))} % {divisor} == 0",
            ]

    def _dividing_block(self, index: sympy.Expr, limit: sympy.Expr) -> str:
        """The block that the index runs through, if it starts below the limit at a multiple of its size.

        Otherwise "".
        """
        flow, scalars = self.flow, self.launch.scalars
        elements = index.free_symbols & flow.elements.keys()
        if len(elements) != 1 or not limit.is_Symbol or limit.name in self.call_site.kernel.constexprs:
            return ""
        block = flow.elements[element := elements.pop()]
        if not {block, limit.name} <= scalars.keys() or scalars[limit.name] % scalars[block]:
            return ""
        number = sympy.expand((index - element) / sympy.Symbol(block))
        loops = [loop for loop in flow.loops if loop.counter == number and flow.walks(loop, limit, block)]
        starts_below_limit = number == 0 or loops or (number in PROGRAMS and self._is_tiled(number, limit, block))
        return block if starts_below_limit else ""

    def _is_tiled(self, program: sympy.Symbol, limit: sympy.Symbol, block: str) -> bool:
        """Whether the grid is `cdiv(limit, block)` on that axis, so that no program starts past the limit."""
        grid, axis, given = self.call_site.grid, PROGRAMS.index(program), self.call_site.arguments
        match self.call_site.value(grid.elts[axis]) if grid and axis < len(grid.elts) else None:
            case ast.Call(args=[size, part]) as call if last_name(call) == "cdiv" and limit.name in given:
                parts = [f"{self.call_site.grid_parameter}[{block!r}]", ast.unparse(given.get(block, call))]
                return ast.unparse(size) == ast.unparse(given[limit.name]) and ast.unparse(part) in parts
        return False

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        names = {
            size: patch.tunable_constant(f"{size.upper()}_DIVISOR", str(divisor), "0")
            for size, divisor in self._divisors.items()
        }
        for test, (block, size) in self._tests.items():
            code = f"({ast.unparse(test)}) | ({block} <= {names[size]})"
            patch.kernel.replace(test, f"({code})" if patch.kernel.text(test).startswith("(") else code)

    def title(self, config: Config) -> str:
        return f"drop the masks on {', '.join(self._divisors)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Every element is tested against a bound that always holds, and accesses wait for that test.",
            preconditions=["Each block starts below the bound, at a multiple of its size, and divides the bound"],
            changed_relation="Control: the test is made once, on the host.",
            predicted_evidence=[self.expects("sass_instructions", "<")],
            new_cost="One more compiled variant.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, DroppedMasks)
