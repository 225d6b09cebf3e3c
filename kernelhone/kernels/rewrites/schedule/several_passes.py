"""Runs several iterations of a loop side by side, as a new first axis of its tiles. A scalar loop is vectorized."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.dependence import iterations_are_independent
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import MAX_ELEMENTS, BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, nearest
from kernelhone.kernels.source.ast_builders import (
    assigned,
    assignment,
    changed,
    expression,
    operand,
    replaced,
    statements,
    substituted,
    times,
)
from kernelhone.kernels.transforms.vectorize import Vectorizer

NAME = "several-passes"
_SMALL_TILE = 2048
_REDUCTIONS = {ast.Add: ("+", "sum"), ast.BitOr: ("|", "reduce_or"), ast.BitXor: ("^", "xor_sum")}


def has_small_iterations(flow: Flow, loop: Loop) -> bool:
    """Whether the loop's iterations are independent and work on tiles small enough to stack."""
    shapes = flow.shapes_in(loop.node.body)
    moving = [access for access in flow.inside(loop) if loop.counter in access.address.sources]
    # If the loop advances by a block, a larger block does the same.
    steps = [flow.slope(access.offset, loop.counter) for access in moving]
    strides_block = any(str(step) in flow.elements.values() for step in steps)
    return bool(
        moving
        and loop.only_gathers
        and loop.ascends
        and (flow.iterations(loop) or 2) > 1
        and all(len(shape) <= 1 for shape in shapes)
        and flow.widest_in(loop.node.body) <= _SMALL_TILE
        and not strides_block
        and iterations_are_independent(flow, loop)
    )


def _is_strided(flow: Flow, loop: Loop) -> bool:
    """Whether adjacent addresses belong to adjacent iterations, and not to adjacent elements of a tile."""
    vectors = (access for access in flow.inside(loop) if access.address.shape and not flow.contiguous_elements(access))
    return any(flow.number(flow.slope(access.offset, loop.counter) or "0") == 1 for access in vectors)


class SeveralPasses(BodyRewrite):
    name, suffix, purpose = NAME, "wide", "with several passes of its loop at once"
    has_neutral_count = reorders_sums = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        fitting = [loop for loop in flow.innermost if has_small_iterations(flow, loop)]
        require(fitting, "no loop has small, independent iterations that only accumulate")
        self._width = min(flow.widest_in(loop.node.body) for loop in fitting)
        self._loops = [loop for loop in fitting if flow.widest_in(loop.node.body) == self._width]
        self._rank = int(any(flow.shapes_in(self._loops[0].node.body)))
        self.is_evident = not self._rank
        self.keeps_bits = not any(loop.totals for loop in self._loops) and not (self._rank and flow.reduces)
        strided = [flow.iterations(loop) or 16 for loop in self._loops if _is_strided(flow, loop)]
        self._swaps_axes = bool(strided)
        if self._rank:
            counts = [count for count in (2, 4, 8, 16, 32) if count * self._width <= MAX_ELEMENTS]
            ideals = [max(2, 4 * self.warp_elements / self._width, *(min(16, iterations) for iterations in strided))]
            self.keep_blocks_small()
        else:
            counts, iterations = [32, 64, 128, 256, 512, 1024], flow.iterations(self._loops[0])
            ideals = [iterations] if iterations else [32, 256]
        self.search_space, self.seeds = {"passes": counts}, [{"passes": nearest(counts, ideal)} for ideal in ideals]
        self.vary_warps(None if self._rank else max(flow.widest, self.elements(self.seeds[0])))

    def elements(self, config: Config) -> float:
        return self._width * config["passes"]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        count, _ = self.count("PASSES", config["passes"], patch)
        return replaced(self.body, {loop.node: self._widened(loop, count, patch) for loop in self._loops})

    def _widened(self, loop: Loop, count: str, patch: PatchBuilder) -> list[ast.stmt]:
        vectorizer, language = Vectorizer(self.flow, patch, loop.counter, count, self._rank), self.language
        before, after = [], []
        for name, advance in loop.inductions.items():
            before.append(assignment(name, f"{name} + {times(vectorizer.elements, advance.value)}"))
            vectorizer.replacements[advance.value] = times(count, advance.value)
        for name, adds in loop.gathered.items():
            first, elements = loop.rebound[name][0], patch.name(f"{name}_lanes")
            require(first.shape == loop.rebound[name][1].shape, f"`{name}` changes its shape")
            vectorizer.totals |= dict.fromkeys(adds, elements)
            before.append(assignment(elements, f"{language}zeros({vectorizer.shape(first)}, {name}.dtype)"))
            sign, reduction = _REDUCTIONS[type(adds[0].op)]
            # `reduce_or` has no default for its axis.
            every_axis = ", axis=None" if sign == "|" else ""
            axis = ", axis=0" if first.shape else every_axis
            after += statements(f"{name} {sign}= {language}{reduction}({elements}{axis})")
        start, stop, step = loop.bounds
        target, first_index, active = ast.unparse(loop.node.target), patch.name("first"), patch.name("in_range")
        # Triton would take a name from before the loop to be carried through it, and so to keep its shape.
        own = {*loop.rebound}
        if loop.is_unrolled:
            # Its names outlive it, and a later branch could not give them another shape.
            own |= assigned(loop.node.body) & assigned(replaced(self.body, {loop.node: ast.Pass()}))
        renamed = {name: patch.name(f"{name}_inner") for name in sorted(own - loop.carried)}
        if target == "_" or target in self.flow.known[loop.node]:
            renamed[target] = patch.name("index")
        body = [
            assignment(target, f"{first_index} + {times(vectorizer.elements, step)}"),
            assignment(active, f"{target} < {operand(stop)}"),
            *vectorizer.block(loop.node.body, active),
        ]
        bounds = changed(loop.call, args=[start, stop, expression(times(count, step))])
        node = changed(
            loop.node, target=ast.Name(first_index, ast.Store()), iter=bounds, body=substituted(body, renamed)
        )
        return [*before, node, *after]

    def title(self, config: Config) -> str:
        return f"{config['passes']} iterations of the loop at once{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        scalar = "The loop takes one element at a time, and every thread of the program does the same work."
        small = f"An iteration loads only {self._width} elements, and the next one starts when it has ended."
        strided = "Adjacent addresses belong to different iterations, so a warp uses a fraction of each line."
        grows = self.expects("vector_bytes" if self._swaps_axes else "registers", ">")
        return Reasoning(
            bad_relation=strided if self._swaps_axes else small if self._rank else scalar,
            preconditions=[
                "No iteration touches what another stores",
                "The loop carries only sums, bitwise accumulators and constant increments",
            ],
            changed_relation=f"Iterations to tile elements: {config['passes']} iterations run side by side.",
            predicted_evidence=[grows if self._rank else self.expects("memory_stalls", "<")],
            new_cost=f"Tiles of {self.elements(config):.0f} elements.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, SeveralPasses)
