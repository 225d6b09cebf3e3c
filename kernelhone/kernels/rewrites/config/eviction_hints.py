"""Tells the caches which loaded data will be read again, and which will not."""

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import PROGRAMS, Access
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning

NAME = "eviction-hints"
_SET_BY_THE_AUTHOR = {"eviction_policy", "cache_modifier", "volatile"}


class EvictionHints(Rewrite):
    name, suffix = NAME, "hinted"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        accesses = [access for access in self.flow.accesses if access.call not in instance.left_out]
        self._loads = [access for access in accesses if not access.writes and access.address.shape and access.base]
        unhinted = [
            load
            for load in self._loads
            if len(load.call.args) <= 3 and not _SET_BY_THE_AUTHOR & {keyword.arg for keyword in load.call.keywords}
        ]
        self._reused = [load for load in unhinted if self._is_reused(load)]
        self._streamed = [load for load in unhinted if load not in self._reused]
        require(self._streamed, "the kernel loads no tile that is read only once")
        require(self.compiled.moved_bytes > site_view.device.l2_bytes, "the kernel's data fits in the L2 cache")

    def _is_reused(self, load: Access) -> bool:
        """Whether another program, or a later loop of this one, loads the same data."""
        axes = {program for program, count in zip(PROGRAMS, self.launch.grid, strict=False) if count > 1}
        later = self._loads[self._loads.index(load) + 1 :]
        loops = self.flow.loops_around(load)
        return bool(axes - load.address.sources) or any(
            other.base == load.base and self.flow.loops_around(other) not in ([], loops) for other in later
        )

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        for name, policy, loads in (
            ("STREAMED", "evict_first", self._streamed),
            ("REUSED", "evict_last", self._reused),
        ):
            code = patch.tunable_constant(name, repr(policy), "''") if loads else ""
            for load in loads:
                patch.kernel.add_argument(load.call, "eviction_policy", code)

    def title(self, config: Config) -> str:
        return "evict streamed loads first"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Lines that are read once stay in the caches as long as those that are reused.",
            preconditions=["None: a hint changes no value"],
            changed_relation="Lifetime: streamed lines leave the caches first, and reused ones last.",
            predicted_evidence=[self.expects("eviction_hints", ">")],
            new_cost="A later kernel finds less of the streamed input in the L2.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, EvictionHints)
