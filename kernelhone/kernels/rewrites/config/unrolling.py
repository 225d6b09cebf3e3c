"""Unrolls a loop that loads and does not store, so that the loads of several iterations are in flight at once."""

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.transforms.loop_options import set_option, streaming_loops

NAME = "unrolling"


class Unrolling(Rewrite):
    name, suffix = NAME, "unrolled"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        # The compiler moves no load above a store, and so could overlap nothing.
        self._loops = [
            loop
            for loop in streaming_loops(instance, instance.whole_flow, "loop_unroll_factor")
            if not any(access.writes for access in instance.whole_flow.inside(loop))
        ]
        require(self._loops, "no loop loads without also storing")
        require(not self.compiled.async_copies, "the compiler already pipelines the loads")
        self.search_space, self.seeds = {"factor": [2, 4, 8]}, [{"factor": 4}]

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        factor = patch.tunable_constant("UNROLL", str(config["factor"]), "None")
        for loop in self._loops:
            set_option(patch, self.language, loop, "loop_unroll_factor", factor)

    def title(self, config: Config) -> str:
        return f"unroll the loop {config['factor']} times"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Only one iteration's loads are in flight, and each iteration pays for its own test and jump.",
            preconditions=["None: the iterations keep their order"],
            changed_relation=f"Time: {config['factor']} iterations run as one loop body.",
            predicted_evidence=[self.expects("sass_instructions", ">")],
            new_cost=f"Up to {config['factor']} times the loop's code, and registers for its loads.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, Unrolling)
