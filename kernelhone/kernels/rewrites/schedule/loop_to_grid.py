"""Gives each iteration of a loop to a program of its own, on a new axis of the grid."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.dependence import iterations_are_independent
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import MAX_PROGRAMS, BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assignment, replaced, statements, times

NAME = "loop-to-grid"


class LoopToGrid(BodyRewrite):
    name, suffix, purpose = NAME, "split", "with a program for each pass of its loop"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, self._axis = self.flow, len(self.call_site.grid_sizes)
        outer = [loop for loop in flow.loops if loop.node in self.body]
        require(len(outer) == 1, "the kernel has no single outer loop")
        require(self._axis < 3, "the grid has no free axis")
        self._loop = loop = outer[0]
        require(loop.only_advances, "the loop carries a value from one iteration to the next")
        require(loop.ascends, "the loop does not count upwards")
        require(iterations_are_independent(flow, loop), "an iteration may touch what another stores")
        inside = flow.inside(loop)
        stored = {access.base for access in inside if access.writes}
        outside = [access for access in flow.accesses if access not in inside]
        is_repeatable = not any(access.writes or access.address.pointers & stored for access in outside)
        require(is_repeatable, "code outside the loop stores, or reads what the loop stores")
        self._iterations = flow.iterations(loop) or 0
        require(
            1 < self._iterations <= MAX_PROGRAMS and flow.widest_in(loop.node.body) > 1,
            "the loop has no tiles to divide among programs",
        )
        self._length, self._step = (
            self.on_host(formula) for formula in (loop.stop.formula - loop.start.formula, loop.step.formula)
        )
        self.conditions.append(f"0 <= {self._length} <= {times(str(MAX_PROGRAMS), self._step)}")
        self.vary_warps(flow.widest)

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        loop, number = self._loop, patch.name("tile")
        patch.regrid({self._axis: self._length if self._step == "1" else patch.ceil_div(self._length, self._step)})
        start, _, step = loop.bounds
        first = f"{ast.unparse(start)} + " if loop.start.formula != 0 else ""
        new = [
            assignment(number, f"{self.language}program_id({self._axis})"),
            assignment(ast.unparse(loop.node.target), first + times(number, step)),
        ]
        for name, advance in loop.inductions.items():
            new += statements(f"{name} += {times(number, advance.value)}")
        return replaced(self.body, {loop.node: new + loop.node.body})

    def title(self, config: Config) -> str:
        return f"a program for each iteration of the loop{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"Each of {self.launch.programs} programs runs {self._iterations} iterations in turn, on a GPU with "
                f"{self.site_view.device.sm_count} SMs, though the iterations are independent."
            ),
            preconditions=["No iteration touches what another stores", "Nothing outside the loop writes"],
            changed_relation="Ownership: a program owns one iteration.",
            predicted_evidence=[self.expects("programs", ">")],
            new_cost=f"{self._iterations} times the programs, each of which repeats the code before the loop.",
            falsifier=self.expects("programs", "<="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, LoopToGrid)
