"""Makes a small size a compile-time constant, where every element of a tile is divided by it."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand

NAME = "constant-divisors"
# These bound the number of compiled variants, in case the size is a length that varies between calls.
_UNIT, _MOST = 16, 256


class ConstantDivisors(Rewrite):
    name, suffix = NAME, "sized"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, kernel = self.flow, self.call_site.kernel
        divisors = [
            flow[node.right]
            for node, value in flow.values.items()
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod) and value.shape
        ]
        names = {
            source.name
            for divisor in divisors
            if not (divisor.shape or divisor.is_loaded)
            for source in divisor.sources
        }
        names &= self.launch.scalars.keys() - {*kernel.constexprs, *kernel.assigned}
        self._sizes = [name for name in kernel.parameters if name in names and self._is_small_and_constant(name)]
        require(self._sizes, "no tile is divided by a small size that is the same in all calls")
        for given in (operand(self.host_argument(name)) for name in self._sizes):
            self.conditions += [f"{given} % {_UNIT} == 0", f"{given} <= {_MOST}"]

    def _is_small_and_constant(self, name: str) -> bool:
        launches = self.captured_launches
        size = self.launch.scalars[name]
        return 0 < size <= _MOST and size % _UNIT == 0 and all(launch.scalars.get(name) == size for launch in launches)

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        for name in self._sizes:
            known = patch.tunable_constant(name.upper(), self.host_argument(name), "0", is_literal=False)
            patch.kernel.insert_before(self.call_site.kernel.first_statement, f"if {known}:\n    {name} = {known}")

    def title(self, config: Config) -> str:
        return f"compile for the value of {', '.join(self._sizes)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each index is divided by a size unknown to the compiler, so loads are not vectorized.",
            preconditions=["The size is the same in all of the workload's calls"],
            changed_relation="Constants: the division becomes shifts or a multiplication, and accesses can be vectors.",
            predicted_evidence=[self.expects("sass_instructions", "<")],
            new_cost=f"A compiled variant for each value that a caller uses: at most {_MOST // _UNIT} for a size.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, ConstantDivisors)
