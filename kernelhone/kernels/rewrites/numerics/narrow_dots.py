"""Multiplies 16-bit tiles as they were loaded, not widened to fp32. The accumulator stays fp32."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand
from kernelhone.kernels.source.module import calls

NAME = "narrow-dots"
# Triton multiplies 16-bit tiles only if they are this deep. It takes shallower ones in fp32.
_MIN_DEPTH = 16


class NarrowDots(Rewrite):
    """The product of two loaded 16-bit values is exact in fp32. A computed operand is rounded, which needs `fast`."""

    name, suffix, keeps_bits = NAME, "narrow", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, body = self.flow, self.call_site.kernel.body
        casts = [call for call in calls(body, "to", "cast") if call in flow.values and "float32" in ast.unparse(call)]
        self._widened = {flow[cast].formula for cast in casts}
        # For each operand, the pointer that has its narrow dtype, and the axis that is summed over.
        self._operands: dict[ast.expr, tuple[str, int]] = {}
        dots = [call for call in calls(body, "dot") if call in flow.values and call not in instance.left_out]
        for dot in (dot for dot in dots if len(dot.args) > 1):
            bases = [load.base for tile in dot.args[:2] if (load := self._source(tile))]
            if len(bases) == 2 or (bases and site_view.policy == "fast"):
                self._operands |= {dot.args[0]: (bases[0], -1), dot.args[1]: (bases[0], -2)}
                first, last = (operand(self.host_argument(base)) for base in (bases[0], bases[-1]))
                self.conditions += [f"{first}.element_size() == 2", f"{first}.is_floating_point()"]
                if first != last:
                    self.conditions.append(f"{first}.dtype == {last}.dtype")
                require(len({self.launch.tensors[base].dtype for base in bases}) == 1, "the operands' types differ")
        require(self._operands, "no matmul widens 16-bit loads that the policy allows to stay narrow")
        self.vary_warps()

    def _source(self, node: ast.expr) -> Access | None:
        """The load of 16-bit floats whose widened values the operand holds, if there is one."""
        formula = self.flow[node].formula
        while (term := self.flow.terms.get(formula)) and term[0] in ("trans", "T"):
            formula = term[1][0].formula
        return self.flow.narrow_load(formula) if formula in self._widened else None

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        narrow = patch.tunable_constant("NARROW", "True", "False")
        for node, (base, axis) in self._operands.items():
            given = operand(node)
            applies = f"{narrow} and {given}.shape[{axis}] >= {_MIN_DEPTH}"
            patch.kernel.replace(node, f"{given}.to({base}.dtype.element_ty) if {applies} else {given}")

    def title(self, config: Config) -> str:
        return f"multiply in 16 bits{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="16-bit tiles are widened before `dot`, which halves the tensor cores' rate, or worse.",
            preconditions=["The operands come from tensors of one 16-bit type"],
            changed_relation="Representation: the operands keep their 16 bits; the sum stays in fp32.",
            predicted_evidence=[self.expects("matrix_instructions", "!=")],
            new_cost="One more compiled variant.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, NarrowDots)
