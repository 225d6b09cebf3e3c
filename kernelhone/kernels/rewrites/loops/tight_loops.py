"""Ends a loop where its body's one branch stops being taken. Without the branch, the compiler can pipeline it."""

import ast

import sympy

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.analysis.printing import in_kernel
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assigned, changed, expression, replaced, walk

NAME = "tight-loops"


class TightLoops(BodyRewrite):
    name, suffix, purpose = NAME, "tight", "with its loop's test in the loop's bound"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._limits = {loop.node: (loop, limit) for loop in self.flow.innermost if (limit := self._limit(loop))}
        require(self._limits, "no loop has a branch that only tests its counter against a bound")
        self.vary_warps()
        self.vary_stages()

    def _limit(self, loop: Loop) -> str:
        """The code of the loop variable's first value for which the branch is not taken."""
        flow, (*lead, branch) = self.flow, loop.node.body
        if not (isinstance(branch, ast.If) and isinstance(branch.test, ast.Compare) and loop.ascends):
            return ""
        is_idle = all(isinstance(statement, ast.Assign) for statement in lead) and not any(map(flow.access, walk(lead)))
        skips_everything = is_idle and not branch.orelse and not assigned(lead) & loop.carried
        if loop.is_unrolled or not skips_everything or not flow[branch.test].below:
            return ""
        ((index, limit),) = flow[branch.test].below
        bound = sympy.expand(limit - index + loop.start.formula + loop.step.formula * loop.counter)
        return in_kernel(flow, bound, loop.node, {}) if flow.slope(bound, loop.counter) == 0 else ""

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        loops = {}
        for node, (loop, limit) in self._limits.items():
            (start, stop, step), (*lead, branch) = loop.bounds, node.body
            assert isinstance(branch, ast.If)
            end = expression(f"{self.language}minimum({ast.unparse(stop)}, {limit})")
            bounds = [end] if len(loop.call.args) == 1 else [start, end, step][: len(loop.call.args)]
            loops[node] = changed(node, iter=changed(loop.call, args=bounds), body=lead + branch.body)
        return replaced(self.body, loops)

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
            new_cost="Shared memory for whatever the compiler now pipelines, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, TightLoops)
