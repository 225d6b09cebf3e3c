"""Loads the tiles of a loop's next iterations while the current one computes."""

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.dependence import iterations_are_independent
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.transforms.loop_options import set_option, streaming_loops

NAME = "pipelining"


def _pipelinable_loops(instance: LaunchInstance, flow: Flow) -> list[Loop]:
    return [
        loop
        for loop in streaming_loops(instance, flow, "num_stages")
        if iterations_are_independent(flow, loop) and any(access.address.shape for access in flow.inside(loop))
    ]


class Pipelining(Rewrite):
    name, suffix = NAME, "pipelined"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        require(not self.call_site.kernel.has_dot, "the launch's `num_stages` already pipelines a matmul's operands")
        self._loops = _pipelinable_loops(instance, instance.whole_flow)
        # What stands in the way may lie in a branch that this launch leaves out.
        if not self._loops and (count := len(_pipelinable_loops(instance, instance.as_compiled[0]))):
            flow, conditions = instance.with_fewest_flags(lambda flow: len(_pipelinable_loops(instance, flow)) == count)
            self._loops = _pipelinable_loops(instance, flow)
            self.require_flags(conditions)
        require(self._loops, "no loop loads tiles in independent iterations")
        self.search_space, self.seeds = {"stages": [2, 3, 4, 6]}, [{"stages": 3}]
        self.vary_warps()

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        stages = patch.tunable_constant("STAGES", str(config["stages"]), "None")
        for loop in self._loops:
            set_option(patch, self.language, loop, "num_stages", stages)

    def title(self, config: Config) -> str:
        return f"pipeline the loop in {config['stages']} stages{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each iteration loads its tile and waits for it, so no load is in flight while it computes.",
            preconditions=["No iteration loads what another stores"],
            changed_relation=f"Time: loads run {config['stages'] - 1} iterations ahead, into shared memory.",
            predicted_evidence=[self.expects("async_copies", ">"), self.expects("shared_bytes", ">")],
            new_cost=f"Shared memory for the tiles of {config['stages'] - 1} iterations.",
            falsifier=self.expects("async_copies", "<="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, Pipelining)
