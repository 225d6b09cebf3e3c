"""Covers a row with a half block and a smaller one, where a single power-of-two block would be largely padding."""

import ast

import sympy

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand
from kernelhone.kernels.transforms.split_tile import SplitTile, single_block, uses_as_size

NAME = "covered-width"
_MIN_BLOCK = 256


class CoveredWidth(BodyRewrite):
    name, suffix, purpose = NAME, "covered", "with two blocks that fit its row closely"
    reorders_sums = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow = self.flow
        self._block, (element,) = single_block(flow), flow.elements
        self._ranges, self._sizes = uses_as_size(flow, self._block)
        bounds = [
            {limit for index, limit in access.below if index == element}
            for access in flow.accesses
            if access.address.shape
        ]
        widths = set.intersection(*bounds) if bounds else set[sympy.Expr]()
        require(len(widths) == 1, "the vectors are not all masked by one width")
        self._elements, self._columns = self.launch.scalars[self._block], flow.number(width := widths.pop()) or 0
        parts = [
            part
            for part in (16, 8, 4)
            if self._elements // 2 < self._columns <= self._elements // 2 + self._elements // part
        ]
        require(parts, "the block already fits the row")
        require(self._elements >= _MIN_BLOCK, "the block is small")
        self._part, self.keeps_bits, block = parts[0], not flow.reduces, operand(self.host_argument(self._block))
        self.conditions += [
            f"{block} >= {_MIN_BLOCK}",
            f"{self.on_host(width)} <= {block} // {self._part} * {self._part // 2 + 1}",
        ]
        self.vary_warps(self._elements / 4)

    def elements(self, config: Config) -> float:
        return self._elements // 2 + self._elements // self._part

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        head, tail = f"{self._block} // 2", f"{self._block} // {self._part}"
        first: dict[ast.AST, str] = dict.fromkeys(self._sizes, head)
        second: dict[ast.AST, str] = dict.fromkeys(self._sizes, tail)
        first |= dict.fromkeys(self._ranges, f"{self.language}arange(0, {head})")
        second |= dict.fromkeys(self._ranges, f"{head} + {self.language}arange(0, {tail})")
        return SplitTile(self.flow, patch, "tail", first, second).block(self.body)

    def title(self, config: Config) -> str:
        head, tail = self._elements // 2, self._elements // self._part
        return f"cover the row with {head} + {tail} elements{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"A block of {self._elements} holds {self._columns} columns. "
                f"The idle {1 - self._columns / self._elements:.0%} "
                "take registers and arithmetic like the rest."
            ),
            preconditions=["Every vector access is masked by the row's width", "Each reduction is a sum, max or min"],
            changed_relation=f"Columns to tiles: {self.elements(config):.0f} elements in two blocks.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost="Each reduction is taken twice, in a second kernel.",
            falsifier=self.expects("requested_bytes", ">="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, CoveredWidth)
