"""Starts a loop after the elements that store nothing, such as a row's header, where that saves an iteration."""

import ast
from typing import Any

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.analysis.facts import Loop, Value
from kernelhone.kernels.launch.overrides import grid_mentions
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assignment, changed, expression, operand, rebuilt, replaced

NAME = "skipped-headers"


class SkippedHeaders(BodyRewrite):
    name, suffix, purpose, is_evident = NAME, "skipping", "with its loop past the header", True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        outer = [loop for loop in flow.loops if loop.node in self.body and loop.start.formula == 0 and not loop.carried]
        require(
            len(outer) == 1 and not self.call_site.kernel.crosses_elements,
            "the kernel has no single elementwise loop along a row",
        )
        self._loop = outer[0]
        stepping = [
            element for element, block in flow.elements.items() if self._loop.step.formula == sympy.Symbol(block)
        ]
        require(len(stepping) == 1, "the loop does not advance by one block")
        element, stop = stepping[0], self._loop.stop.formula
        self._block = flow.elements[element]
        inside, targets = flow.inside(self._loop), written(flow) or set()
        require(
            not any(access.is_atomic or (not access.writes and access.base in targets | {""}) for access in inside),
            "the loop reads what the kernel writes",
        )
        self._column = element + self._loop.counter * self._loop.step.formula
        headers = [self._lower_bounds(access.mask) for access in inside if access.writes]
        if not headers or not (shared := set.intersection(*headers)):
            raise DeclinedError("the row's first elements are stored too")
        self._header = max(shared)
        size = self._saving_block(flow.number(stop) or 0)
        block = operand(self.host_argument(self._block))
        if size != self.launch.scalars[self._block]:
            block, self.search_space, self.seeds = str(size), {self._block: [size]}, [{self._block: size}]
        self.conditions.append(f"0 < {operand(self.on_host(stop))} % {block} <= {self._header}")
        self.vary_warps(size)

    def _saving_block(self, length: int) -> int:
        """The widest block size at which the header costs an iteration.

        A block that was widened to take in the header hides that cost, so narrower ones are tried too.
        """
        size = self.launch.scalars[self._block]
        given = self.call_site.arguments.get(self._block)
        may_narrow = given and self.kernel.strides_loop(self._block) and not grid_mentions(self.call_site, given)
        least = min(size, self.site_view.device.warp_size) if may_narrow else size
        while size >= least:
            if 0 < length % size <= self._header:
                return size
            size //= 2
        raise DeclinedError("no iteration would be saved")

    def _lower_bounds(self, mask: Value | None) -> set[int]:
        """The constant lower bounds that the mask puts on an element's column."""
        kind, given = self.flow.terms.get(mask.formula, ("", ())) if mask else ("", ())
        if kind == "BitAnd":
            return self._lower_bounds(given[0]) | self._lower_bounds(given[1])
        least = sympy.expand(self._column - given[0].formula + given[1].formula) if kind == "GtE" else None
        return {int(least)} if least is not None and least.is_Integer and least > 0 else set()

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        loop, first = self._loop, patch.name("first")
        if self._block in config:
            patch.give(self._block, str(config[self._block]))
        return replaced(self.body, {loop.node: self._shifted(loop, first)})

    def _shifted(self, loop: Loop, first: str) -> ast.For:
        flow, (start, stop, step) = self.flow, loop.bounds

        def is_met(node: ast.expr) -> bool:
            return isinstance(node, ast.Compare) and self._lower_bounds(flow[node]) == {self._header}

        def simplified(old: ast.AST, new: Any) -> Any:
            """Drops the header's test and offset.

            The compiler vectorizes only under plain bounds, at aligned offsets.
            """
            if not isinstance(old, ast.BinOp) or old not in flow.values:
                return new
            if isinstance(old.op, ast.BitAnd) and (is_met(old.left) or is_met(old.right)):
                return new.right if is_met(old.left) else new.left
            is_shifted_column = flow[old].formula == self._column - self._header
            return expression(f"{first} + {self.language}arange(0, {self._block})") if is_shifted_column else new

        body = rebuilt(loop.node.body, simplified)
        bounds = changed(loop.call, args=[start, expression(f"{operand(stop)} - {self._header}"), step])
        shift = assignment(ast.unparse(loop.node.target), f"{first} + {self._header}")
        return changed(loop.node, target=ast.Name(first, ast.Store()), iter=bounds, body=[shift, *body])

    def title(self, config: Config) -> str:
        block = f", {self._block}={config[self._block]}" if self._block in config else ""
        return f"start the loop after the header{block}{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"The loop's first {self._header} elements store nothing. They misalign every store, and add a "
                "last iteration that is almost wholly masked."
            ),
            preconditions=["Every store in the loop is masked off for those elements", "No element depends on another"],
            changed_relation="Columns to tiles: the first tile starts at the first column that is stored.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost="A test on the host, and a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, SkippedHeaders)
