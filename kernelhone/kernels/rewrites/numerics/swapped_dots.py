"""Computes a matmul of few rows as its transpose. Hopper's wgmma needs 64 rows, but takes as few as 8 columns."""

import ast

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import argument, changed, expression, walk, with_argument
from kernelhone.kernels.source.module import calls, last_name

NAME = "swapped-dots"
# The matrix instructions of Hopper, and those of Blackwell for data centres, need 64 rows.
_GENERATIONS = (9, 10)
_WGMMA_ROWS = 64
_WARP_GROUP = 4


class SwappedDots(Rewrite):
    """`a @ b` is the transpose of `b.T @ a.T`. A sum that a loop only adds to stays transposed until the loop ends."""

    name, suffix, keeps_bits = NAME, "swap_dots", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        require(site_view.device.generation in (None, *_GENERATIONS), "this GPU has no matrix instruction of 64 rows")
        dots = [call for call in calls(self.call_site.kernel.body, "dot") if call not in instance.left_out]
        self._dots = [dot for dot in dots if dot in self.flow.values and self._is_short_and_wide(dot)]
        require(self._dots, f"no matmul has under {_WGMMA_ROWS} rows and at least as many columns")
        require(self.compiled.matrix_instructions, "the matmuls do not run on the tensor cores")
        require(
            not any(inner is not dot and inner in self._dots for dot in self._dots for inner in calls(dot)),
            "one matmul is written inside another",
        )
        self.vary_warps()
        if "num_warps" in self.search_space:
            self.search_space["num_warps"] = [_WARP_GROUP, 2 * _WARP_GROUP]
            self.seeds = [{"num_warps": _WARP_GROUP}]
        else:
            require(self.compiled.num_warps % _WARP_GROUP == 0, "wgmma needs four warps")

    def _is_short_and_wide(self, dot: ast.Call) -> bool:
        shapes = [self.flow[tile].shape for tile in dot.args[:2]]
        if [len(shape) for shape in shapes] != [2, 2] or self.flow.kernel.helper(dot.func):
            return False
        rows, columns = self.flow.number(shapes[0][0]), self.flow.number(shapes[1][1])
        return bool(rows and columns and rows < _WGMMA_ROWS <= columns)

    def _sum_of(self, dot: ast.Call) -> tuple[Loop, str] | None:
        """The loop and the variable, if all that the loop does with the variable is to add this matmul to it."""
        for loop in self.flow.loops:
            for statement in loop.node.body:
                match statement:
                    case ast.AugAssign(ast.Name(name), ast.Add(), value) if value is dot and not _accumulator(dot):
                        uses = 1
                    case ast.Assign([ast.Name(name)], value) if value is dot and _name(_accumulator(dot)) == name:
                        uses = 2
                    case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add(), value)) if value is dot:
                        uses = 2 if old == name and not _accumulator(dot) else 0
                    case _:
                        continue
                is_matrix = name in loop.rebound and len(loop.rebound[name][0].shape) == 2
                if is_matrix and [*map(_name, walk(loop.node.body))].count(name) == uses:
                    return loop, name
        return None

    def _transposed(self, tile: ast.expr) -> ast.expr:
        match tile:
            case ast.Attribute(inner, "T"):
                return inner
            case ast.Call() if last_name(tile) == "trans" and len(given := self.flow.operands(tile).args) == 1:
                return given[0]
        return expression(f"{self.language}trans({ast.unparse(tile)})")

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        flag = patch.tunable_constant("SWAP_DOTS", "True", "False")
        for dot in self._dots:
            swapped = changed(dot, args=[*map(self._transposed, reversed(dot.args[:2])), *dot.args[2:]])
            if found := self._sum_of(dot):
                loop, total = found
                turn = f"{total} = {self.language}trans({total})"
                turn = turn if flag == "True" else f"if {flag}:\n    {turn}"
                patch.kernel.insert_before(loop.node, turn)
                patch.kernel.insert_after(loop.node, turn)
                code = ast.unparse(swapped)
            else:
                if given := _accumulator(dot):
                    swapped = with_argument(swapped, 2, "acc", self._transposed(given))
                code = ast.unparse(self._transposed(swapped))
            if flag != "True":
                code = f"{code} if {flag} else {ast.unparse(dot)}"
                is_whole_value = any(getattr(statement, "value", None) is dot for statement in self.flow.known)
                code = code if is_whole_value else f"({code})"
            patch.kernel.replace(dot, code)

    def title(self, config: Config) -> str:
        return f"compute the transposed product{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"A matmul of under {_WGMMA_ROWS} rows cannot use wgmma, so its tiles go through registers.",
            preconditions=[f"The other side of the product has {_WGMMA_ROWS} columns or more"],
            changed_relation="Layout: the wide side becomes the rows of the product.",
            predicted_evidence=[self.expects("matrix_instructions", "!=")],
            new_cost="A change of layout wherever the product is transposed back.",
        )


def _accumulator(dot: ast.Call) -> ast.expr | None:
    return argument(dot, 2, "acc")


def _name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, SwappedDots)
