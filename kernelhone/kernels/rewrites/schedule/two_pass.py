"""Reads a row that is too wide for registers in tiles: once for each level of reductions, and once to store."""

import ast
import itertools

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assignment, changed, expression, operand, replaced, statements
from kernelhone.kernels.source.module import last_name, loads, stores
from kernelhone.kernels.transforms.dead_code import without_dead_code
from kernelhone.kernels.transforms.split_tile import JOINED, single_block, uses_as_size
from kernelhone.kernels.transforms.ssa import with_single_assignments

NAME = "two-pass"
_MIN_BLOCK = 16384
_TILES = [1024, 2048, 4096, 8192]
_FIRST_VALUES = {"sum": "0.0", "max": "-float('inf')", "min": "float('inf')"}


class TwoPass(BodyRewrite):
    """Each new loop covers the whole of the old block, so masked elements add to a reduction what they added before."""

    name, suffix, purpose = NAME, "walked", "reading its row again in place of holding it"
    reorders_sums, keeps_bits = True, False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._block = single_block(self.flow)
        self._elements = self.launch.scalars.get(self._block, 0)
        require(self._elements >= _MIN_BLOCK, "the row is narrow")
        require(self.flow.reduces, "the kernel has no reduction")
        self.body = with_single_assignments(self.flow)
        self._flow = Flow(self.flow.kernel.with_body(self.body), self.launch)
        self._ranges, self._sizes = uses_as_size(self._flow, self._block)
        self._sort_statements()
        self._check_order()
        self._check_types()
        self.conditions.append(f"{operand(self.host_argument(self._block))} >= {_MIN_BLOCK}")
        self.search_space, self.seeds = {"tile": _TILES}, [{"tile": _TILES[2]}]
        self.vary_warps(_TILES[2] / 2)

    def _sort_statements(self) -> None:
        """Finds each statement's depth, which is the number of loops over the row that must end before it can run."""
        self._depths: dict[ast.stmt, int] = {}
        self._reductions: dict[ast.stmt, ast.Call] = {}
        self._in_loops: list[ast.stmt] = []
        for statement in self.body:
            inputs = [earlier for earlier in self._depths if stores(earlier) & loads(statement)]
            self._depths[statement] = max((self._depths[earlier] for earlier in inputs), default=0)
            if isinstance(value := getattr(statement, "value", None), ast.Call) and self.flow.is_reduction(value):
                self._reductions[statement] = self.flow.operands(value)
                self._depths[statement] += 1
            elif any(self.flow.shapes_in([statement])) or any(earlier in self._in_loops for earlier in inputs):
                self._in_loops.append(statement)

    def _check_order(self) -> None:
        """Requires that the row is stored last, so that each loop reads what the first one read."""
        flow, position = self.flow, self.body.index
        at = {access: flow.statement_of(access) for access in flow.accesses}
        require(all(access.base for access in at), "an address is not known")
        written = [access for access in at if access.writes]
        first = min((position(at[store]) for store in written if store.address.shape), default=len(self.body))
        require(
            all(position(at[access]) < first for access in at if not access.writes),
            "the kernel loads after it has stored",
        )
        for store, other in itertools.product(written, at):
            is_in_place = store.address.shape and store.address.formula == other.address.formula
            require(store is other or store.base != other.base or is_in_place, "a store overwrites other elements")
            require(isinstance(at[store], ast.Expr), "a store is inside an expression")
            require(bool(store.address.shape) == (at[store] in self._in_loops), "a scalar store needs the row")
        for branch in (statement for statement in self.body if isinstance(statement, ast.If)):
            is_early = all(position(branch) < position(at[store]) for store in written) and not self._depths[branch]
            require(is_early and branch not in self._in_loops, "the kernel may return half way")

    def _check_types(self) -> None:
        """Requires that the reductions can be accumulated in fp32."""
        flow = self.flow
        for call in self._reductions.values():
            is_plain = len(call.args) in (1, 2) and all(keyword.arg == "axis" for keyword in call.keywords)
            require(is_plain and last_name(call) in _FIRST_VALUES, "a reduction is not a plain sum, max or min")
            require(flow[call.args[0]].is_loaded, "a reduction is not over loaded data")
        require("float64" not in ast.unparse(flow.kernel.body), "the kernel computes in fp64")
        for base in dict.fromkeys(
            access.base for access in flow.accesses if access.address.shape and not access.writes
        ):
            row = self.launch.tensors[base]
            require(row.is_float and row.item_bytes <= 4, "fp32 would not hold the row's values")
            self.keep_within_fp32(base)

    def elements(self, config: Config) -> float:
        return config["tile"]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        language, tile, start = self.language, patch.parameter("TILE", str(config["tile"])), patch.name("start")
        new: dict[ast.AST, str] = dict.fromkeys(self._sizes, tile)
        new |= dict.fromkeys(self._ranges, f"{start} + {language}arange(0, {tile})")
        (loop,) = statements(f"for {start} in range(0, {self._block}, {tile}): pass")
        values = [statement for statement in self._in_loops if not isinstance(statement, ast.Expr)]
        scalars = [
            statement
            for statement in self.body
            if statement not in self._in_loops and statement not in self._reductions
        ]
        body: list[ast.stmt] = []
        for depth in range(max(self._depths.values()) + 1):
            body += [statement for statement in scalars if self._depths[statement] == depth]
            updates, totals = list[ast.stmt](), list[ast.stmt]()
            for statement, call in self._reductions.items():
                if self._depths[statement] == depth + 1:
                    first, elements = _FIRST_VALUES[last_name(call)], patch.name(f"{min(stores(statement))}_lanes")
                    body.append(assignment(elements, f"{language}full([{tile}], {first}, {language}float32)"))
                    part = operand(replaced(call.args[0], new))
                    updates.append(assignment(elements, JOINED[last_name(call)].format(language, elements, part)))
                    totals.append(changed(statement, value=expression(f"{language}{last_name(call)}({elements}, 0)")))
            if updates:
                needed = frozenset().union(*map(loads, updates))
                body += [changed(loop, body=without_dead_code(replaced(values, new), needed) + updates), *totals]
        if any(isinstance(statement, ast.Expr) for statement in self._in_loops):
            body.append(changed(loop, body=replaced(self._in_loops, new)))
        return body

    def title(self, config: Config) -> str:
        return f"read the row in tiles of {config['tile']}{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"A program holds {self._elements} elements until their reductions end: "
                f"{self.compiled.registers} registers a thread, "
                f"and {self.compiled.resident_programs} programs to an SM."
            ),
            preconditions=["Nothing is loaded after the row is stored", "The kernel reduces floats by sum, max or min"],
            changed_relation=f"Lifetime: {config['tile']} elements are live at a time, and the row waits in the L2.",
            predicted_evidence=[self.expects("spill_bytes" if self.compiled.spill_bytes else "registers", "<")],
            new_cost="The row is read, and its values computed, once in each loop.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, TwoPass)
