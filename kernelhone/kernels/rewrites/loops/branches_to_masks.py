"""Turns a loop's branches into masks, so that its loads need not wait for their tests."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.transforms.predication import Predicator

NAME = "branches-to-masks"


class BranchesToMasks(BodyRewrite):
    name, suffix, purpose = NAME, "masked", "with masks for its loop's branches"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        inside = walk(loop.node for loop in flow.innermost)
        self._branches = [node for node in inside if isinstance(node, ast.If) and not flow.is_static(node.test)]
        require(any(map(flow.access, walk(self._branches))), "no loop has a load or store under a branch")
        require("debug_barrier" not in flow.kernel.operations, "the kernel has a barrier")
        self.vary_warps()
        self.vary_stages()

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        return Predicator(self.flow, patch, self._branches).block(self.body, "")

    def title(self, config: Config) -> str:
        return f"turn the loop's branches into masks{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Accesses are under a branch, so they can be neither batched nor pipelined.",
            preconditions=["The branches hold no loop and no return"],
            changed_relation="Control: both arms run, under masks, and their results are selected.",
            predicted_evidence=[
                self.expects("async_copies", ">")
                if self.call_site.kernel.has_dot
                else self.expects("memory_stalls", "<")
            ],
            new_cost="The arithmetic of both arms in every iteration, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, BranchesToMasks)
