"""Adds tiles elementwise inside a loop, and reduces them once, after it."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assignment, changed, expression, replaced, statements
from kernelhone.kernels.source.module import last_name

NAME = "deferred-sums"


def _sums(flow: Flow, loop: Loop) -> dict[ast.AugAssign, ast.Call]:
    values = {add: add.value for adds in loop.totals.values() for add in adds}
    sums = {add: call for add, call in values.items() if isinstance(call, ast.Call) and last_name(call) == "sum"}
    return {add: call for add, summed in sums.items() if (call := flow.operands(summed)).args}


def _summing_loops(flow: Flow) -> list[Loop]:
    return [loop for loop in flow.innermost if _sums(flow, loop) and (flow.iterations(loop) or 2) > 1]


def _lines(flow: Flow) -> set[int]:
    return {add.lineno for loop in _summing_loops(flow) for add in _sums(flow, loop)}


class DeferredSums(BodyRewrite):
    name, suffix, purpose, keeps_bits = NAME, "deferred", "with its lanes summed after the loop", False
    never_loses = keeps_flags_open = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._loops = _summing_loops(self.flow)
        require(self._loops, "no loop adds a tile's sum to a total that it never reads")

    def applies_to(self, flow: Flow) -> bool:
        # A sum in a branch that the workload leaves out could be neither timed nor, perhaps, checked.
        return bool(_lines(flow)) and _lines(flow) == _lines(self.instance.as_compiled[0])

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        return replaced(self.body, {loop.node: self._defer(loop, patch) for loop in self._loops})

    def _defer(self, loop: Loop, patch: PatchBuilder) -> list[ast.stmt]:
        before, after, adds = [], [], {}
        for add, call in _sums(self.flow, loop).items():
            total, tile = ast.unparse(add.target), call.args[0]
            elements, shape = patch.name(f"{total}_lanes"), ", ".join(self.flow[tile].shape)
            before.append(assignment(elements, f"{self.language}zeros([{shape}], {total}.dtype)"))
            adds[add] = changed(add, target=ast.Name(elements, ast.Store()), value=tile)
            after += statements(f"{total} += {ast.unparse(changed(call, args=[expression(elements), *call.args[1:]]))}")
        return [*before, replaced(loop.node, adds), *after]

    def title(self, config: Config) -> str:
        return "reduce the tile after the loop"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each iteration sums across all warps, which meet at a barrier before the next loads start.",
            preconditions=["The loop never reads its total"],
            changed_relation="Order of the sum: over iterations first, and over the tile last.",
            predicted_evidence=[self.expects("barrier_stalls", "<")],
            new_cost="A tile of partial sums in registers.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, DeferredSums)
