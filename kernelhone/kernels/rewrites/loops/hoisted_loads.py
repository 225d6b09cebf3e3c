"""Loads once, before a loop, what it would load again in each iteration."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import changed, replaced, statements, walk
from kernelhone.kernels.transforms.loop_invariants import Invariants

NAME = "hoisted-loads"


class HoistedLoads(BodyRewrite):
    name, suffix, purpose = NAME, "hoisted", "with its loop's steady loads made once"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._loops = [loop for loop in self.flow.innermost if loop.ascends and self._invariant_loads(loop)]
        require(self._loops, "no loop repeats a load of memory that the kernel leaves unchanged")

    def _invariant_loads(self, loop: Loop) -> list[ast.Call]:
        """The loop-invariant loads that every iteration makes, without those that are nested in another."""
        invariants = Invariants(self.flow, loop)
        found = [
            access.call
            for access in self.flow.inside(loop)
            if access.around[-1] is loop.node and invariants.holds(access.call)
        ]
        return [call for call in found if not any(call in walk([other]) for other in found if other is not call)]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        return replaced(self.body, {loop.node: self._hoist(loop, patch) for loop in self._loops})

    def _hoist(self, loop: Loop, patch: PatchBuilder) -> list[ast.stmt]:
        invariants = Invariants(self.flow, loop)
        before, names = list(invariants.statements), {}
        for call in self._invariant_loads(loop):
            if call not in walk(invariants.statements):
                names[call] = patch.name("loaded")
                before.append(changed(statements(f"{names[call]} = 0")[0], value=call))
        rest = [statement for statement in loop.node.body if statement not in invariants.statements]
        return [*map(invariants.hoisted, before), changed(loop.node, body=replaced(rest, names))]

    def title(self, config: Config) -> str:
        return "load the loop's constants once"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each iteration loads the same values: the compiler cannot know that no store reaches them.",
            preconditions=["The kernel writes nothing into the tensors that those loads read"],
            changed_relation="Lifetime: the values stay in registers through the loop.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost="Registers for those values, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, HoistedLoads)
