"""Orders the programs of a tiled grid in groups, so that those running together share their inputs in the L2."""

import ast
import itertools

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.facts import LOADED, PROGRAMS
from kernelhone.kernels.analysis.printing import in_kernel
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import operand
from kernelhone.kernels.source.module import last_name, loads, stores

NAME = "grouped-programs"


class GroupedPrograms(Rewrite):
    name, suffix = NAME, "grouped"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        kernel = self.call_site.kernel
        require(not kernel.may_wait and "swizzle2d" not in kernel.operations, "the programs already have an order")
        named = self._named()
        indices, self._width = self._indices(named)
        self._names = [named[index][0] for index in indices]
        self._after = self._last_definition()
        offsets = [access.address.formula for access in self.flow.accesses if not access.writes]
        uses = {tuple(self.flow.mentions(offset, index) for index in indices) for offset in offsets}
        require({(True, False), (False, True)} <= uses, "rows and columns of the grid share no inputs")
        require(self.compiled.requested_bytes > site_view.device.l2_bytes, "the inputs fit in the L2 cache")
        self.search_space, self.seeds = {"group": [4, 8, 16, 64]}, [{"group": 8}]

    def _named(self) -> dict[sympy.Expr, tuple[str, ast.stmt]]:
        """For each formula that a top-level assignment computes, the variable that holds it and that assignment."""
        flow = self.flow
        return {
            flow[target].formula: (target.id, statement)
            for statement in self.call_site.kernel.node.body
            if isinstance(statement, ast.Assign)
            for target in ast.walk(statement.targets[0])
            if isinstance(target, ast.Name) and target in flow.values
        }

    def _indices(self, named: dict[sympy.Expr, tuple[str, ast.stmt]]) -> tuple[list[sympy.Expr], str]:
        """The program's slow and fast tile index. If both come from one grid axis, also the code of the divisor."""
        flow = self.flow
        if {*PROGRAMS[:2]} <= named.keys():
            return PROGRAMS[1::-1], ""
        for slow, fast in itertools.permutations(named.keys() & flow.terms.keys(), 2):
            (first, given), (second, same) = flow.terms[slow], flow.terms[fast]
            if (first, second) == ("FloorDiv", "Mod") and given == same and given[0].formula == PROGRAMS[0]:
                require(not given[1].sources & {LOADED, *PROGRAMS}, "the rows of the grid differ in length")
                return [slow, fast], operand(in_kernel(flow, given[1].formula, named[fast][1], {}))
        raise DeclinedError("the grid has no rows and columns")

    def _last_definition(self) -> ast.stmt:
        """The last statement that sets the two indices. Later code may identify the program only through them."""
        body, flow, names = self.call_site.kernel.node.body, self.flow, {*self._names}
        last = max(number for number, statement in enumerate(body) if names & stores(statement))
        ids = {*PROGRAMS[: 1 if self._width else 2]}
        before, after = ast.Module(body[: last + 1], []), ast.Module(body[last + 1 :], [])
        stale = [
            node
            for node in ast.walk(after)
            if node in flow.values
            and flow[node].sources & ids
            and (last_name(node) == "program_id" or getattr(node, "id", "") in stores(before) - names)
        ]
        require(not (stale or names & loads(before)), "other code also uses the program's id")
        return body[last]

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        group, programs = patch.tunable_constant("GROUP", str(config["group"]), "1"), f"{self.language}num_programs"
        names, width = ", ".join(self._names), self._width
        sizes = f"{programs}(0) // {width}, {width}" if width else f"{programs}(1), {programs}(0)"
        tests = [] if group.isdigit() else [f"{group} > 1"]
        if width:
            tests.append(f"{programs}(0) % {width} == 0")
        lines = [*(f"if {test}:" for test in tests), f"{names} = {self.language}swizzle2d({names}, {sizes}, {group})"]
        patch.kernel.insert_after(self._after, "\n".join("    " * depth + line for depth, line in enumerate(lines)))

    def title(self, config: Config) -> str:
        return f"run the grid's rows in groups of {config['group']}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Programs run along a whole row of the grid, and its columns' inputs leave the L2 meanwhile.",
            preconditions=["No program waits for another", "The new order is a permutation of the old"],
            changed_relation=f"Programs to time: {config['group']} rows of the grid advance together.",
            predicted_evidence=[self.expects("dram_bytes", "<")],
            new_cost="Two divisions for each program.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, GroupedPrograms)
