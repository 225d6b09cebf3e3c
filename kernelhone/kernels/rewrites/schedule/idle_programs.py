"""Returns early from the programs whose every store is masked out, such as those beyond a sequence's length."""

import ast
import contextlib
from dataclasses import dataclass

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.effects import Effects
from kernelhone.kernels.analysis.operations import MATMULS
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.rewrites.mask_rewrite import MIN_SHARE, MaskRewrite, Outcomes, all_of
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.source.module import is_text, last_name

NAME = "idle-programs"


@dataclass
class _Exit:
    """Under the `flags`, nothing from `statement` on has an effect where `ceiling` is negative, as `test` says."""

    statement: ast.stmt
    ceiling: sympy.Expr
    test: str
    flags: list[str]


class IdlePrograms(MaskRewrite):
    name, suffix = NAME, "skip_idle"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        require(not self.call_site.kernel.may_wait, "the programs may wait for each other")
        self._body = self.flow.kernel.node.body
        ceilings = self.ceilings(self._body).items()
        self._exits = [found for ceiling, comparison in ceilings if (found := self._exit(comparison, ceiling))]
        require(self._exits, "no program computes a loop or a matmul only to have every store masked out")

    def _exit(self, comparison: ast.Compare, ceiling: sympy.Expr) -> _Exit | None:
        is_fixed = not ceiling.has(*self.flow.elements, *(loop.counter for loop in self.flow.loops))
        if (
            not is_fixed
            or self.samples.share([ceiling]) < MIN_SHARE
            or not (found := self._earliest(comparison, ceiling))
        ):
            return None
        statement, test = found
        rest = self._body[self._body.index(statement) :]
        nodes = self.compiled_nodes(rest)
        masks = self.inequalities.outcomes(self.compiled_nodes(self._body), ceiling)
        returns = [node.test for node in nodes if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)]
        is_costly = any(isinstance(node, ast.For) or last_name(node) in MATMULS for node in nodes)
        if not is_costly or not masks.keys().isdisjoint(walk(returns)):
            return None

        def is_idle(flags: Outcomes) -> bool:
            effects = Effects(self.flow, {**flags, **masks}).run(self._body[: -len(rest)])
            effects.writes = False
            return not effects.run(rest).writes

        flags = self.needed_flags(self._body, is_idle)
        return None if flags is None else _Exit(statement, ceiling, test, flags)

    def _earliest(self, comparison: ast.Compare, ceiling: sympy.Expr) -> tuple[ast.stmt, str] | None:
        """The first of the kernel's own statements before which the test can be written, and that test."""
        for statement in self._body:
            header = getattr(statement, "test", getattr(statement, "iter", statement))
            if header in self.editable and not is_text(statement):
                with contextlib.suppress(DeclinedError):
                    return statement, self.code_at(statement, comparison).is_negative(ceiling)
        return None

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        switch = self.switch(patch)
        for early in self._exits:
            patch.kernel.insert_before(
                early.statement, f"if {all_of([*switch, *early.flags, early.test])}:\n    return"
            )

    def title(self, config: Config) -> str:
        return "return early from programs that store nothing"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Some programs run their loops and matmuls on padding, and then store nothing.",
            preconditions=["In those programs every store is masked out", "No program waits for another"],
            changed_relation="Control: such a program returns as soon as it knows its position.",
            predicted_evidence=[self.expects("sass_instructions", "!=")],
            new_cost="A branch, for which the program's first loads must wait.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, IdlePrograms)
