"""The base class of rewrites that decide a mask for a whole tile at once, and edit the kernel in place."""

import ast
import functools
from collections.abc import Callable, Mapping

import sympy

from kernelhone.kernels.analysis.counted_loops import with_only_range_loops
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.analysis.inequalities import Inequalities
from kernelhone.kernels.analysis.printing import ScalarCode
from kernelhone.kernels.analysis.sampling import Samples
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite
from kernelhone.kernels.source.ast_builders import expression, operand, walk
from kernelhone.kernels.source.module import loads

# An edit that spares less than this share of the tiles is not worth timing.
MIN_SHARE = 0.005
Outcomes = Mapping[ast.AST, bool]


class MaskRewrite(Rewrite):
    """Its edits are written in the kernel's own sizes, so they hold for every launch and for any block size."""

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self.inequalities, self.samples = Inequalities(self.flow), Samples(self.flow)
        # The nodes that stand in the kernel's own text, and that this launch compiles.
        self.editable = set(ast.walk(self.call_site.kernel.body)) - instance.left_out

    @functools.cached_property
    def flow(self) -> Flow:
        whole = self.call_site.whole_kernel
        return Flow(whole.with_body(with_only_range_loops(whole.node.body)), self.launch)

    @property
    def loops(self) -> list[Loop]:
        return [loop for loop in self.flow.loops if loop.call in self.editable and not loop.is_unrolled]

    def compiled_nodes(self, block: list[ast.stmt]) -> list[ast.AST]:
        return [node for node in walk(block) if node not in self.instance.left_out]

    def ceilings(self, block: list[ast.stmt]) -> dict[sympy.Expr, ast.Compare]:
        """The ceilings of the block's comparisons, each with the first comparison that has it."""
        found: dict[sympy.Expr, ast.Compare] = {}
        for comparison, _, margin in self.inequalities.margins(self.compiled_nodes(block)):
            for ceiling in self.inequalities.ceilings(margin):
                found.setdefault(ceiling, comparison)
        return found

    def code_at(self, statement: ast.stmt, source: ast.AST) -> ScalarCode:
        """Writes formulas before the statement, in the variables from which `source` is computed."""
        return ScalarCode(self.flow, statement, source, self.call_site.kernel.variables)

    def needed_flags(self, block: list[ast.stmt], holds: Callable[[Outcomes], bool]) -> list[str] | None:
        """The fewest tests of the kernel's flags under which a claim holds. None if it fails in this launch."""
        flags = self._flags(block)
        if not holds(flags):
            return None
        for test in list(flags):
            if holds(others := {other: outcome for other, outcome in flags.items() if other is not test}):
                flags = others
        tests = (ast.unparse(test) if outcome else f"not ({ast.unparse(test)})" for test, outcome in flags.items())
        return list(dict.fromkeys(tests))

    def _flags(self, block: list[ast.stmt]) -> dict[ast.AST, bool]:
        """The block's tests of compile-time arguments, each with its outcome in this launch."""
        kernel, found = self.flow.kernel, dict[ast.AST, bool]()
        fixed = set(kernel.parameters) - kernel.assigned
        for node in walk(block):
            if not isinstance(node, ast.If | ast.IfExp) or node.test in self.instance.left_out:
                continue
            if node.test in self.flow.values and loads(node.test) <= fixed and self.flow.is_static(node.test):
                arm = node.body if isinstance(node.body, list) else [node.body]
                parts = [part for part in walk(arm) if isinstance(part, ast.expr)]
                found[node.test] = not self.instance.left_out.issuperset(parts)
        return found

    def switch(self, patch: PatchBuilder) -> list[str]:
        """The flag that turns the edit on under the guard. There is none if every call gets the edit."""
        flag = patch.tunable_constant(self.suffix.upper(), "True", "False")
        return [] if flag == "True" else [flag]

    def any_negative(self, formulas: list[sympy.Expr], code: ScalarCode) -> str:
        tests = [code.is_negative(formula) for formula in formulas]
        return tests[0] if len(tests) == 1 else " | ".join(f"({test})" for test in tests)


def all_of(tests: list[str]) -> str:
    return ast.unparse(expression(" and ".join(map(operand, tests))))
