"""Gives each iteration of a loop to a program of its own, on a new axis of the grid."""

import ast

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.dependence import iterations_are_independent
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import MAX_PROGRAMS, BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import replaced
from kernelhone.kernels.transforms.shared_loop import share_of

NAME = "loop-to-grid"


def _divisible_loop(flow: Flow) -> Loop:
    outer = [loop for loop in flow.loops if loop.node in flow.kernel.node.body]
    require(len(outer) == 1, "the kernel has no single outer loop")
    loop = outer[0]
    require(loop.only_advances, "the loop carries a value from one iteration to the next")
    require(loop.ascends, "the loop does not count upwards")
    require(iterations_are_independent(flow, loop), "an iteration may touch what another stores")
    inside = flow.inside(loop)
    stored = {access.base for access in inside if access.writes}
    outside = [access for access in flow.accesses if access not in inside]
    is_repeatable = not any(access.writes or access.address.pointers & stored for access in outside)
    require(is_repeatable, "code outside the loop stores, or reads what the loop stores")
    has_tiles = 1 < (flow.iterations(loop) or 0) <= MAX_PROGRAMS and flow.widest_in(loop.node.body) > 1
    require(has_tiles, "the loop has no tiles to divide among programs")
    return loop


class LoopToGrid(BodyRewrite):
    """The loop stays, and strides by the number of programs. With one program on the new axis it is the old loop."""

    name, suffix, purpose = NAME, "split", "with a program for each pass of its loop"
    has_neutral_count = keeps_flags_open = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, self._axis = self.flow, len(self.call_site.grid_sizes)
        require(self._axis < 3, "the grid has no free axis")
        self._loop = loop = _divisible_loop(flow)
        self._iterations = flow.iterations(loop)
        self._length, self._step = (
            self.on_host(formula) for formula in (loop.stop.formula - loop.start.formula, loop.step.formula)
        )
        self.vary_warps(flow.widest)

    def is_as_fast_with_a_count_of_one(self) -> bool:
        """A loop whose bounds are known when it is compiled can be unrolled, which the new loop cannot."""
        return not any(all(map(self.flow.is_static, loop.call.args)) for loop in self.flow.loops)

    def applies_to(self, flow: Flow) -> bool:
        try:
            return _divisible_loop(flow).node.lineno == _divisible_loop(self.instance.as_compiled[0]).node.lineno
        except DeclinedError:
            return False

    def _programs(self, patch: PatchBuilder) -> str:
        """The host's code for the size of the new axis."""
        count = self._length if self._step == "1" else patch.ceil_div(self._length, self._step)
        count = f"min({count}, {MAX_PROGRAMS})"
        # A length that is a difference may be negative, which a grid must not be.
        count = count if self._loop.stop.formula.is_Symbol and self._loop.start.formula == 0 else f"max({count}, 0)"
        return count if self.has_own_launch else patch.guard.choose(count, "1")

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        patch.regrid({self._axis: self._programs(patch)})
        number, count = (f"{self.language}{name}({self._axis})" for name in ("program_id", "num_programs"))
        return replaced(self.body, {self._loop.node: share_of(self._loop, number, count)})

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
