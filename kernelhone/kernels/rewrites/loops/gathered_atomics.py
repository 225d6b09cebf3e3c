"""Accumulates in registers what a loop adds to one address, and makes a single atomic add after the loop."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Access, Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import (
    argument,
    assignment,
    changed,
    expression,
    replaced,
    statements,
    with_argument,
)
from kernelhone.kernels.transforms.loop_invariants import Invariants
from kernelhone.kernels.transforms.predication import masked

NAME = "gathered-atomics"


class GatheredAtomics(BodyRewrite):
    name, suffix, purpose, keeps_bits = NAME, "gathered", "with one atomic for all passes of its loop", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._loops = [loop for loop in self.flow.innermost if loop.ascends and self._invariant_atomics(loop)]
        require(self._loops, "no loop repeats an atomic add to one address with its result unused")

    def _invariant_atomics(self, loop: Loop) -> list[Access]:
        flow, invariants = self.flow, Invariants(self.flow, loop)
        adds = [access for access in flow.accesses if access.kind == "atomic_add" and flow.is_discarded(access)]
        touched = {name for access in flow.accesses if access not in adds for name in access.address.pointers}
        return [
            add
            for add in adds
            if add.around[-1:] == (loop.node,)
            and add.base not in {"", *touched}
            and invariants.holds(with_argument(add.call, 1, "val", ast.Constant(0)))
        ]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        return replaced(self.body, {loop.node: self._gather(loop, patch) for loop in self._loops})

    def _gather(self, loop: Loop, patch: PatchBuilder) -> list[ast.stmt]:
        invariants, language = Invariants(self.flow, loop), self.language
        before, after, sums = list(map(invariants.hoisted, invariants.statements)), [], {}
        for atomic in self._invariant_atomics(loop):
            total, kind = patch.name("gathered"), f"{atomic.base}.dtype.element_ty"
            before.append(assignment(total, f"{language}zeros([{', '.join(atomic.address.shape)}], {kind})"))
            statement = next(
                statement for statement in loop.node.body if getattr(statement, "value", None) is atomic.call
            )
            value = ast.unparse(argument(atomic.call, 1, "val") or atomic.call)
            sums[statement] = statements(f"{total} += {language}cast({value}, {kind})")
            call = with_argument(atomic.call, 1, "val", expression(total))
            after.append(changed(statement, value=masked(atomic, call, invariants.runs) if invariants.runs else call))
        rest = [statement for statement in loop.node.body if statement not in invariants.statements]
        return [*before, changed(loop.node, body=replaced(rest, sums)), *after]

    def title(self, config: Config) -> str:
        return "one atomic for the whole loop"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Every iteration of every program adds to the same addresses, where the atomics queue up.",
            preconditions=["Nothing reads the atomics' results or their target", "Address and mask never change"],
            changed_relation="Ownership: a program keeps its own sum until its loop ends.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost="Registers for the sums, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, GatheredAtomics)
