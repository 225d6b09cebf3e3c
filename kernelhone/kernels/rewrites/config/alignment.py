"""Tells the compiler that sizes are multiples of a power of two.

By itself, Triton specializes only on multiples of 16.
"""

import math

import sympy

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand

NAME = "alignment"
_SPECIALIZED = 16


class Alignment(Rewrite):
    name, suffix = NAME, "aligned"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, scalars, terms = instance.whole_flow, self.launch.scalars, []
        unspecialized = self.call_site.kernel.unspecialized
        for access in (access for access in flow.accesses if access.call not in instance.left_out):
            if elements := flow.contiguous_elements(access):
                terms += [term for term in access.offset.as_ordered_terms() if not term.has(elements)]
                terms += [limit for index, limit in access.below if index.has(elements)]
            elif access.address.shape:
                # The compiler also finds adjacent addresses behind a quotient and a remainder.
                terms += [limit for _, limit in access.below if str(limit) in unspecialized]
        sizes = {self._roundest_factor(term) for term in terms} - {*flow.kernel.constexprs, *flow.kernel.assigned}
        sizes &= {name for name, size in scalars.items() if size % _SPECIALIZED or name in unspecialized}
        self._sizes = [name for name in self.call_site.kernel.parameters if name in sizes]
        self._unit = math.gcd(_SPECIALIZED, *(scalars[name] for name in self._sizes))
        require(self._sizes, "the compiler already knows that the sizes are aligned")
        require(self._unit > 1, "a size is odd")
        given = [operand(self.host_argument(name)) for name in self._sizes]
        if unspecialized.isdisjoint(self._sizes):
            self.conditions.append(f"{given[0]} % {_SPECIALIZED} != 0")
        self.conditions += [f"{size} % {self._unit} == 0" for size in given]
        self.vary_warps()

    def _roundest_factor(self, term: sympy.Expr) -> str:
        """The argument in the term that is a multiple of the largest power of two."""
        scalars = self.launch.scalars
        names = sorted({symbol.name for symbol in term.free_symbols} & scalars.keys())
        return max(names, key=lambda name: math.gcd(_SPECIALIZED, scalars[name]), default="")

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        unit = patch.tunable_constant("ALIGN", str(self._unit), "1")
        lines = [f"{name} = {name} // {unit} * {unit}" for name in self._sizes]
        lines[0] += "  # the same value, in a form that lets accesses be vectors"
        patch.kernel.insert_before(self.call_site.kernel.first_statement, "\n".join(lines))

    def title(self, config: Config) -> str:
        return f"declare sizes to be multiples of {self._unit}{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        listed = ", ".join(f"`{name}` is {self.launch.scalars[name]}" for name in self._sizes)
        return Reasoning(
            bad_relation=f"{listed}: not a known multiple of {_SPECIALIZED}, so accesses are not vectorized.",
            preconditions=[f"The guard tests that each is a multiple of {self._unit}"],
            changed_relation=f"Elements to threads: one instruction moves {self._unit} adjacent elements.",
            predicted_evidence=[self.expects("vector_bytes", ">")],
            new_cost="One more compiled variant.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, Alignment)
