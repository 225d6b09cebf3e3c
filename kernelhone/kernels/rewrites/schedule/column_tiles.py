"""Splits the wide row of an elementwise kernel into column tiles, over a second grid axis."""

import ast

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.launch.overrides import anchor
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import bindings
from kernelhone.kernels.source.module import calls, loads

NAME = "column-tiles"
_TILES = [512, 1024, 2048, 4096]


def _row_layout(flow: Flow) -> tuple[list[ast.Call], str, str] | None:
    """The `arange(0, BLOCK)` calls that span a row, the block, and the width that masks it. None for other kernels."""
    kernel = flow.kernel
    if kernel.crosses_elements or kernel.has_atomics or kernel.loops or kernel.autotune or flow.rank > 1:
        return None
    axes = [[*call.args, *(keyword.value for keyword in call.keywords)] for call in calls(kernel.body, "program_id")]
    if "num_programs" in kernel.operations or any(ast.unparse(given[0]) != "0" for given in axes):
        return None
    aranges = calls(kernel.body, "arange")
    match [arange.args for arange in {ast.dump(call): call for call in aranges}.values()]:
        case [[ast.Constant(0), ast.Name(block)]] if len(kernel.uses_of(block)) == len(aranges):
            widths = {_width(flow, node) for node in flow.values} & set(kernel.parameters)
            # A store that is not per column would be repeated by every tile, and might race with their loads.
            per_column = all(
                kernel.depends(call.args[0], *aranges) for call in calls(kernel.body, "store") if call.args
            )
            if len(widths) == 1 and per_column and kernel.masks_its_stores:
                return aranges, block, widths.pop()
    return None


def _width(flow: Flow, node: ast.AST) -> str:
    match node:
        case ast.Compare(left, [ast.Lt()], [ast.Name(width)]) if flow[left].formula in flow.elements:
            return width
    return ""


class ColumnTiles(Rewrite):
    name, suffix, is_evident = NAME, "tiled", True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        call_site, scalars, layout = self.call_site, self.launch.scalars, _row_layout(self.flow)
        if not layout or not {*layout[1:]} <= call_site.arguments.keys() & scalars.keys():
            raise DeclinedError("the kernel is not elementwise with one block for each row")
        self._aranges, self._block, self._width = layout
        self._elements, self._columns = scalars[self._block], scalars[self._width]
        grid = call_site.value(call_site.subscript)
        require(self._elements >= self._columns > _TILES[1], "the rows are narrow")
        require(isinstance(grid, ast.Tuple) and len(grid.elts) == 1, "the grid is not a tuple of one size")
        self.search_space = {self._block: [tile for tile in _TILES if tile < self._elements]}
        self.seeds = [{self._block: _TILES[1]}]
        self.vary_warps(_TILES[1])

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        start = f"{self.language}program_id(1) * {self._block}"
        assigned = [value for node in ast.walk(self.call_site.kernel.body) for _, value in bindings(node)]
        for arange in self._aranges:
            columns = f"{start} + {patch.kernel.text(arange)}"
            patch.kernel.replace(arange, columns if arange in assigned else f"({columns})")
        block = patch.overrides.set(self._block, f"min({{old}}, {config[self._block]})", needs_name=True)
        width = self.call_site.arguments[self._width]
        tiles = patch.ceil_div(patch.call_site.text(width), block)
        grid, made = self.call_site.value(self.call_site.subscript), self._grid_statement()
        if isinstance(grid, ast.Tuple) and self.call_site.available(width, made) and self._follows_anchor(made):
            patch.call_site.add_element(grid, tiles)
        else:
            patch.call_site.replace(
                self.call_site.subscript, f"(*{patch.call_site.text(self.call_site.subscript)}, {tiles})"
            )

    def _grid_statement(self) -> ast.stmt:
        name = next(iter(loads(self.call_site.subscript))) if isinstance(self.call_site.subscript, ast.Name) else ""
        return self.call_site.definition(name) or self.call_site.statement

    def _follows_anchor(self, statement: ast.stmt) -> bool:
        path = self.call_site.path
        return not self.call_site.shares_grid() and path.index(statement) >= path.index(
            anchor(self.call_site, [self._block])
        )

    def title(self, config: Config) -> str:
        return f"tile the columns by {config[self._block]}{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        tile, idle = config[self._block], 1 - self._columns / self._elements
        tiles_per_row = -(-self._columns // tile)
        predicted = [self.expects("programs", ">")]
        if tiles_per_row * tile < self._elements:
            predicted.append(self.expects("requested_bytes", "<"))
        return Reasoning(
            bad_relation=(
                f"One program holds a whole row: {self._elements} elements for {self._columns} columns, "
                f"{idle:.0%} of them idle, with {self.compiled.resident_programs} programs to an SM."
            ),
            preconditions=[
                "No element depends on another, and every store is masked and per column",
                f"Every caller's `{self._block}` covers its row",
            ],
            changed_relation=f"Ownership: a program owns {tile} columns of a row, not the row.",
            predicted_evidence=predicted,
            new_cost=f"{tiles_per_row} times the programs; no new launch or buffer.",
            falsifier=self.expects("programs", "<="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, ColumnTiles)
