"""Ends a loop where its body's one branch stops being taken. Without the branch, the compiler can pipeline it."""

import ast
import contextlib

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.rewrites.mask_rewrite import MaskRewrite, all_of
from kernelhone.kernels.source.ast_builders import assigned, walk

NAME = "tight-loops"


class TightLoops(MaskRewrite):
    name, suffix = NAME, "tight_loop"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        innermost = [loop for loop in self.loops if loop in self.flow.innermost]
        self._limits = [(loop, limit) for loop in innermost if (limit := self._limit(loop))]
        require(self._limits, "no loop has a branch that only tests its counter against a bound")
        self.vary_warps()
        self.vary_stages()

    def _limit(self, loop: Loop) -> str:
        """The code of the loop variable's first value for which the branch is not taken."""
        flow, (*lead, branch) = self.flow, loop.node.body
        if not (isinstance(branch, ast.If) and isinstance(branch.test, ast.Compare) and loop.ascends):
            return ""
        only_assigns = all(isinstance(statement, ast.Assign) for statement in lead)
        is_idle = only_assigns and not any(map(flow.access, walk(lead))) and not assigned(lead) & loop.carried
        if branch.test not in self.editable or branch.orelse or not is_idle or not flow[branch.test].below:
            return ""
        ((index, limit),) = flow[branch.test].below
        bound = sympy.expand(limit - index + loop.start.formula + loop.step.formula * loop.counter)
        with contextlib.suppress(DeclinedError):
            if flow.slope(bound, loop.counter) == 0:
                return self.code_at(loop.node, branch.test).of(bound)
        return ""

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        switch = self.switch(patch)
        for loop, limit in self._limits:
            stop, branch = loop.bounds[1], loop.node.body[-1]
            assert isinstance(branch, ast.If)
            end = f"{self.language}minimum({patch.kernel.text(stop)}, {limit})"
            if switch:
                patch.kernel.replace(stop, f"{end} if {all_of(switch)} else {patch.kernel.operand(stop)}")
                patch.kernel.replace(branch.test, f"{all_of(switch)} or {patch.kernel.text(branch.test)}")
            else:
                patch.kernel.replace(stop, end)
                patch.kernel.unnest(branch)

    def title(self, config: Config) -> str:
        return f"end the loop where its work ends{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="The loop's loads are under a branch, so none can start before its own iteration.",
            preconditions=[
                "Once the test fails, it fails in every later iteration",
                "Those iterations do nothing else",
            ],
            changed_relation="Control: the test becomes the loop's bound.",
            predicted_evidence=[
                self.expects("async_copies", ">")
                if self.call_site.kernel.has_dot
                else self.expects("memory_stalls", "<")
            ],
            new_cost="Shared memory for whatever the compiler now pipelines.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, TightLoops)
