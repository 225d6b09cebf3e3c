"""Applies a mask only to the tiles that it cuts, such as those on the diagonal, or the last one of a row."""

import ast
import contextlib
from dataclasses import dataclass

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.effects import Effects
from kernelhone.kernels.analysis.facts import Loop, Value, broadcast
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.rewrites.mask_rewrite import MIN_SHARE, MaskRewrite
from kernelhone.kernels.source.ast_builders import replaced, walk
from kernelhone.kernels.source.module import calls, last_name, loads

NAME = "edge-tiles"


@dataclass
class _Masking:
    """A statement that gives `target` the value of `plain` wherever `mask` has that `outcome`."""

    statement: ast.stmt
    target: str
    plain: ast.expr
    mask: ast.expr
    outcome: bool


class EdgeTiles(MaskRewrite):
    """The branch may keep the compiler from fusing a product and a sum, so the last bits may differ."""

    name, suffix, keeps_bits = NAME, "mask_edges", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        # Without a matmul the loop waits for memory, and the mask costs nothing.
        loops = [loop for loop in self.loops if loop in self.flow.innermost and calls(loop.node, "dot")]
        found = [(loop, masking) for loop in loops for masking in self._maskings(loop.node.body)]
        require(found, "no loop with a matmul replaces a tile's masked elements in every iteration")
        self._tests = [(masking, test) for loop, masking in found if (test := self._test(loop, masking))]
        require(self._tests, "no mask is known to keep whole tiles")

    def _maskings(self, block: list[ast.stmt]) -> list[_Masking]:
        found: list[_Masking] = []
        for statement in block:
            if isinstance(statement, ast.If) and self.flow.is_static(statement.test):
                found += self._maskings(statement.body + statement.orelse)
            elif statement in self.editable and (masking := self._masking(statement)):
                found.append(masking)
        return found

    def _masking(self, statement: ast.stmt) -> _Masking | None:
        match statement:
            case ast.AugAssign(ast.Name(target) as plain, ast.Add(), ast.Call(args=[mask, first, second]) as call):
                is_added = True
            case ast.Assign(
                [ast.Name(target)], ast.BinOp(plain, ast.Add(), ast.Call(args=[mask, first, second]) as call)
            ):
                is_added = True
            case ast.Assign([ast.Name(target)], ast.Call(args=[mask, first, second]) as call):
                is_added = False
            case _:
                return None
        if last_name(call) != "where":
            return None
        numbers = [self._number(first), self._number(second)]
        if is_added and numbers.count(0) == 1:
            outcome = numbers[0] == 0
        elif not is_added and numbers.count(None) == 1:
            outcome = numbers[0] is None
            plain = first if outcome else second
        else:
            return None
        rest = [part for part in call.args if part is not plain]
        reads_the_old_value = ast.unparse(plain) != target and any(target in loads(part) for part in rest)
        shape = self.flow[plain].shape
        keeps_its_shape = not shape or broadcast(shape, self.flow[call].shape) == shape
        if reads_the_old_value or any(map(self.flow.access, walk(rest))) or not keeps_its_shape:
            return None
        return _Masking(statement, target, plain, mask, outcome)

    def _number(self, node: ast.expr) -> float | None:
        """The expression's value, if that is a constant."""
        term = Effects(self.flow, {}).term(node)
        return term if isinstance(term, int | float) else None

    def _test(self, loop: Loop, masking: _Masking) -> str:
        """The code of a scalar test that holds for every tile that the mask cuts, and not for most others."""
        with contextlib.suppress(DeclinedError):
            floors = list(dict.fromkeys(self._floors(self.flow[masking.mask], masking.outcome)))
            floors = [floor for floor in floors if not self.inequalities.is_nonnegative(floor)]
            is_decided_at_run_time = any(self.flow.number(floor) is None for floor in floors)
            if is_decided_at_run_time and self.samples.share(floors, loop) <= 1 - MIN_SHARE:
                return self.any_negative(floors, self.code_at(masking.statement, masking.mask))
        return ""

    def _floors(self, mask: Value, outcome: bool) -> list[sympy.Expr]:
        """Scalar formulas such that, if none is negative, all of the mask has that outcome."""
        kind, given = self.flow.terms.get(mask.formula, ("", ()))
        if kind in ("BitAnd", "And", "logical_and") if outcome else kind in ("BitOr", "Or", "logical_or"):
            return [floor for part in given for floor in self._floors(part, outcome)]
        if kind in ("either", "IfExp"):
            return [floor for arm in given[-2:] for floor in self._floors(arm, outcome)]
        if kind in ("Invert", "trans", "T"):
            return self._floors(given[0], outcome != (kind == "Invert"))
        if kind == "where" and [arm.formula for arm in given[1:]] == [1, 0]:
            return self._floors(given[0], outcome)
        if (margin := self.inequalities.margin(mask, outcome)) is None:
            raise DeclinedError("the mask is not made of inequalities")
        return self.inequalities.floors(margin)

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        switch = self.switch(patch)
        for masking, test in self._tests:
            statement, target = masking.statement, masking.target
            if ast.unparse(masking.plain) == target:
                patch.kernel.nest(statement, "if " + " or ".join([*(f"not {flag}" for flag in switch), test]))
                continue
            computed = f"{target} = {patch.kernel.text(masking.plain)}"
            if switch:
                # Other callers keep the statement whole, since computing the value first reorders their instructions.
                masked = ast.unparse(replaced(statement, {masking.plain: target}))
                patch.kernel.insert_before(
                    statement, f"if {switch[0]}:\n    {computed}\n    if {test}:\n        {masked}"
                )
                patch.kernel.nest(statement, f"if not {switch[0]}")
            else:
                patch.kernel.insert_before(statement, computed)
                patch.kernel.replace(masking.plain, target)
                patch.kernel.nest(statement, f"if {test}")

    def title(self, config: Config) -> str:
        return "mask only the tiles on an edge"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Every element is compared and selected, though the mask keeps most tiles whole.",
            preconditions=["The mask is made of inequalities of indices, whose extremes lie in a tile's corners"],
            changed_relation="Control: one scalar test for each tile decides whether the mask is applied.",
            predicted_evidence=[self.expects("sass_instructions", "!=")],
            new_cost="A branch in the loop.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, EdgeTiles)
