"""Stops a kernel from being compiled or autotuned again for each value of a length that the workload varies."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.measure.recompilation import MIN_VALUES
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import argument
from kernelhone.kernels.source.module import calls, loads
from kernelhone.records import Condition

NAME = "fewer-recompiles"
_NEED_CONSTANTS = ("arange", "static_range", "static_assert", "zeros", "full", "reshape", "next_power_of_2")


def _needed_at_compile_time(kernel: Kernel) -> set[str]:
    """The names that size a tile or an unrolled loop, define a constant, or go to a helper that has constants."""
    needed = set[str]().union(*map(loads, calls(kernel.body, *_NEED_CONSTANTS)))
    for node in ast.walk(kernel.body):
        if isinstance(node, ast.AnnAssign) or (isinstance(node, ast.keyword) and node.arg == "block_shape"):
            needed |= loads(node)
        elif isinstance(node, ast.Call) and (helper := kernel.helper(node.func)):
            given = (argument(node, helper.parameters.index(name), name) for name in helper.constexprs)
            needed = needed.union(*map(loads, filter(None, given)))
    return needed


class FewerRecompiles(Rewrite):
    """A constant length becomes an ordinary argument. In an autotuner's key, the next power of two takes its place."""

    name, skips_the_tuner = NAME, True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        require(site_view.site.recompiles, "no kernel is compiled or tuned again for each value of a varying size")
        kernel, lengths = self.call_site.kernel, self._varying_lengths()
        self._constants = sorted((lengths & set(kernel.constexprs)) - _needed_at_compile_time(kernel))
        key = argument(kernel.autotune, 1, "key") if isinstance(kernel.autotune, ast.Call) else None
        entries = {entry.value: entry for entry in getattr(key, "elts", []) if isinstance(entry, ast.Constant)}
        # Another caller would have to pass the rounded length too.
        self._keys = {
            name: entries[name] for name in sorted(lengths & entries.keys()) if not self.call_site.other_users
        }
        require(self._constants or self._keys, "the varying size shapes a tile, or other callers share the autotuner")
        require(not (self.call_site.other_users - site_view.reach), "the kernel has callers outside the site")

    def _varying_lengths(self) -> set[str]:
        launches = self.captured_launches
        values = {name: {launch.scalars.get(name, 0) for launch in launches} for name in self.launch.scalars}
        # Powers of two are block sizes, or lengths that have been rounded already.
        return {
            name
            for name, seen in values.items()
            if len(seen) >= MIN_VALUES and any(value.bit_count() > 1 for value in seen)
        }

    def full_guard(self, guard: Guard) -> Guard:
        return Guard()

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        for name in self._constants:
            patch.kernel.remove_annotation(self.call_site.kernel.node, name)
        has_triton = "triton" in self.site_view.code[self.call_site.file].imports
        for name, entry in self._keys.items():
            length = self.host_argument(name)
            rounded = f"triton.next_power_of_2({length})" if has_triton else f"1 << ({length} - 1).bit_length()"
            added = patch.parameter(
                f"{name}_BUCKET" if name.isupper() else f"{name}_bucket", rounded, is_constant=False
            )
            patch.kernel.replace(entry, patch.kernel.text(entry).replace(name, added))

    def title(self, config: Config) -> str:
        names = dict.fromkeys([*self._constants, *self._keys])
        verbs = [verb for verb, applies in (("compiling", self._constants), ("tuning", self._keys)) if applies]
        return f"stop {' and '.join(verbs)} for each value of {', '.join(f'`{name}`' for name in names)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each new length costs a compilation or a round of autotuning, and the workload has many.",
            preconditions=["The length sizes no tile"],
            changed_relation="Specialization: one compiled kernel and one tuned choice serve many lengths.",
            predicted_evidence=[Condition(metric="recompiles", relation="<", value=1, of_baseline=True)],
            new_cost="The compiler no longer knows the length.",
            falsifier=Condition(metric="recompiles", relation=">=", value=1, of_baseline=True),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, FewerRecompiles)
