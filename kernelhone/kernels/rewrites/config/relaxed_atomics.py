"""Relaxes the memory ordering of atomics that only accumulate a result."""

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import argument

NAME = "relaxed-atomics"
_COMMUTING = {f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor")}


class RelaxedAtomics(Rewrite):
    name, suffix = NAME, "relaxed"
    never_loses = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        atomics = [access for access in flow.accesses if access.is_atomic]
        plain = [access for access in flow.accesses if not access.is_atomic]
        self._ordered = [
            atomic for atomic in atomics if not (argument(atomic.call, 3, "sem") or atomic.call in instance.left_out)
        ]
        require(self._ordered and flow.is_understood, "the kernel has no atomic with the default ordering")
        for atomic in atomics:
            require(atomic.kind in _COMMUTING and atomic.base, "an atomic does not commute, or its target is unknown")
            require(flow.is_discarded(atomic), "an atomic's result is used")
            require(
                not any(atomic.base in access.address.pointers for access in plain), "the target is also read or stored"
            )
            is_data = self.launch.tensors[atomic.base].is_float
            require(is_data or not any(access.writes for access in plain), "a counter may announce the kernel's stores")

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        ordering = patch.tunable_constant("ORDERING", "'relaxed'", "None")
        for atomic in self._ordered:
            patch.kernel.add_argument(atomic.call, "sem", ordering)

    def title(self, config: Config) -> str:
        return "relax the atomics' ordering"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each atomic acquires and releases, so it waits for every access before it.",
            preconditions=["Nothing reads an atomic's result or its target before the kernel ends"],
            changed_relation="Ordering: the atomics are ordered by the kernel's end alone.",
            predicted_evidence=[self.expects("sass_instructions", "<")],
            new_cost="None.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, RelaxedAtomics)
