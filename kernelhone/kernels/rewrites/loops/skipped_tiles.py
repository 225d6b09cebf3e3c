"""Narrows a loop's range to the tiles that its mask does not remove completely, as in causal attention."""

import ast
import contextlib
from dataclasses import dataclass

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.effects import Effects, is_nan
from kernelhone.kernels.analysis.facts import PROGRAMS, Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.rewrites.mask_rewrite import MIN_SHARE, MaskRewrite, Outcomes, all_of
from kernelhone.kernels.source.ast_builders import assigned, changed, expression, operand, times
from kernelhone.kernels.source.module import calls, last_name, loads

NAME = "skipped-tiles"


@dataclass
class _Limit:
    """Under the `flags`, an iteration does nothing where `ceiling` is negative.

    `code` is the loop variable's value from which on that is so, or if it `is_leading`, the number of such iterations.
    """

    ceiling: sympy.Expr
    is_leading: bool
    code: str
    flags: list[str]


class SkippedTiles(MaskRewrite):
    """A running maximum may be rescaled at other moments than before, so the last bits may differ."""

    name, suffix, keeps_bits = NAME, "skip_masked", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._limits = {loop.node: (loop, limits) for loop in self.loops if (limits := self._limits_of(loop))}
        require(self._limits, "none of the kernel's own loops begins or ends with masked tiles that change nothing")

    def _limits_of(self, loop: Loop) -> list[_Limit]:
        ceilings = self.ceilings(loop.node.body).items()
        return [limit for ceiling, comparison in ceilings if (limit := self._limit(loop, comparison, ceiling))]

    def _limit(self, loop: Loop, comparison: ast.Compare, ceiling: sympy.Expr) -> _Limit | None:
        slope = self.inequalities.slope(ceiling, loop)
        if slope is None or self.samples.share([ceiling], loop) < MIN_SHARE:
            return None
        is_leading = self.inequalities.sign(slope) > 0
        with contextlib.suppress(DeclinedError):
            code = self._code(loop, comparison, ceiling, slope)
            masks = self.inequalities.outcomes(self.compiled_nodes(loop.node.body), ceiling)
            flags = self._flags_if_idle(loop, masks, is_leading, rounds_fills=False)
            if flags is None and self._keeps_the_first_key(loop, masks, is_leading):
                flags = self._flags_if_idle(loop, masks, is_leading, rounds_fills=True)
            if flags is not None:
                return _Limit(ceiling, is_leading, code, flags)
        return None

    def _code(self, loop: Loop, comparison: ast.Compare, ceiling: sympy.Expr, slope: sympy.Expr) -> str:
        code = self.code_at(loop.node, comparison)
        if self.inequalities.sign(slope) < 0:
            return code.of(self.inequalities.stop(ceiling, slope, loop))
        distance, growth = self.inequalities.lead(ceiling, loop)
        if self.inequalities.is_nonnegative(distance):
            return code.of(self.flow.quotient(distance, growth))
        clamped = f"{self.language}maximum({code.of(distance)}, 0)"
        return clamped if growth == 1 else f"{clamped} // {operand(code.of(growth))}"

    def _flags_if_idle(self, loop: Loop, masks: Outcomes, is_leading: bool, rounds_fills: bool) -> list[str] | None:
        """The flags under which an iteration with these masks changes nothing that is needed afterwards."""
        advancing = self._advances(loop).keys() - loop.read_later
        needed = loop.carried - advancing if is_leading else loop.read_later

        def is_idle(flags: Outcomes) -> bool:
            known = {**flags, **masks}
            effects = Effects(self.flow, known, rounds_fills, frozenset(loop.carried)).run(loop.node.body)
            if effects.writes or effects.may_return or any(effects.values.get(name, name) != name for name in needed):
                return False
            # While a running maximum is still infinite, its sums are empty. They may be reset, or be NaN.
            empty = Effects(self.flow, known, rounds_fills)
            empty.values |= effects.compared
            after = empty.run(loop.node.body).values
            changes = (after[name] for name in needed if after.get(name, name) != effects.compared.get(name, name))
            return not empty.writes and all(value == 0 or is_nan(value) for value in changes)

        return self.needed_flags(loop.node.body, is_idle)

    def _keeps_the_first_key(self, loop: Loop, masks: Outcomes, is_leading: bool) -> bool:
        """Whether these masks let every query see the very first key.

        Under a finite fill such as -1e6, a query that sees no key gives weight to all the tiles that it visits. Where
        the leading tiles are masked, the loop must run over queries, and so must keep no running maximum.
        """
        flow, inequalities = self.flow, self.inequalities
        if is_leading and calls(loop.node, "maximum", "max"):
            return False
        for comparison, outcome, margin in inequalities.margins(list(masks)):
            if outcome != masks[comparison]:
                along_the_loop = {loop.counter} | {
                    element
                    for element, size in flow.elements.items()
                    if sympy.expand(margin.coeff(element) * flow.extents[size] - margin.coeff(loop.counter)) == 0
                }
                keys = {*PROGRAMS, *flow.elements} - along_the_loop if is_leading else along_the_loop
                first = margin.xreplace(dict.fromkeys(keys, sympy.Integer(0)))
                if not all(map(inequalities.is_nonnegative, inequalities.floors(first))):
                    return False
        return True

    def _advances(self, loop: Loop) -> dict[str, ast.stmt]:
        """The statements that move a variable or a block pointer by the same amount in every iteration."""
        found: dict[str, ast.stmt] = dict(loop.inductions)
        for statement in loop.node.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call() as call) if last_name(call) == "advance":
                    pointer, *offsets = self.flow.operands(call).args
                    is_only_write = name not in assigned(other for other in loop.node.body if other is not statement)
                    is_listed = len(offsets) == 1 and isinstance(offsets[0], ast.Tuple | ast.List)
                    is_fixed = is_listed and not (loads(offsets[0]) & assigned([loop.node]) or calls(offsets[0]))
                    if ast.unparse(pointer) == name and is_only_write and is_fixed:
                        found[name] = statement
        return {name: statement for name, statement in found.items() if statement in self.editable}

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        switch = self.switch(patch)
        for loop, limits in self._limits.values():
            start, stop, step = loop.bounds
            first, last = ast.unparse(start), ast.unparse(stop)
            if trailing := [limit for limit in limits if not limit.is_leading]:
                last = self._assign(patch, loop, "loop_end", last, trailing, switch)
            if leading := [limit for limit in limits if limit.is_leading]:
                skipped = self._assign(patch, loop, "n_skipped", "0", leading, switch)
                first = times(skipped, step) if loop.start.formula == 0 else f"{first} + {times(skipped, step)}"
                for name, advance in self._advances(loop).items():
                    # A pointer may advance further than 32 bits can count.
                    is_pointer = name in loop.inductions and loop.rebound[name][0].pointers
                    count = f"{self.language}cast({skipped}, {self.language}int64)" if is_pointer else skipped
                    patch.kernel.insert_before(loop.node, _repeated(advance, count))
            if len(loop.call.args) == 1:
                bounds = [first, last] if leading else [last]
                patch.kernel.replace(loop.call, ast.unparse(changed(loop.call, args=[*map(expression, bounds)])))
                continue
            for bound, code in ((start, first), (stop, last)):
                if code != ast.unparse(bound):
                    patch.kernel.replace(bound, code)

    def _assign(
        self, patch: PatchBuilder, loop: Loop, wanted: str, value: str, limits: list[_Limit], switch: list[str]
    ) -> str:
        """Writes the tightest of the value and the limits into a new variable before the loop, and returns its name."""
        name = patch.name(wanted)
        for limit in limits:
            tighter = f"{self.language}{'maximum' if limit.is_leading else 'minimum'}({value}, {limit.code})"
            if limit.is_leading and value == "0":
                tighter = limit.code
            if flags := [*switch, *limit.flags]:
                tighter = f"{tighter} if {all_of(flags)} else {value}"
            patch.kernel.insert_before(loop.node, f"{name} = {tighter}")
            value = name
        return name

    def title(self, config: Config) -> str:
        return "skip the tiles that are masked out"

    def reasoning(self, config: Config) -> Reasoning:
        shares = (
            self.samples.share([limit.ceiling for limit in limits], loop) for loop, limits in self._limits.values()
        )
        return Reasoning(
            bad_relation=(
                f"An estimated {max(shares):.0%} of a loop's iterations load and compute a tile that its mask then "
                "removes completely."
            ),
            preconditions=[
                "Such an iteration writes nothing, and leaves every sum and maximum as it is",
                "The masked values are finite, and any scale of the masked scores is positive",
                "Where the mask's fill is finite, it outweighs the scores, and no other mask empties a row",
            ],
            changed_relation="Control: the mask's inequality becomes a bound of the loop.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost="Programs of unequal length.",
        )


def _repeated(advance: ast.stmt, count: str) -> str:
    """The code that does at once what `count` runs of the statement do."""
    if isinstance(advance, ast.AugAssign):
        return ast.unparse(changed(advance, value=expression(times(count, advance.value))))
    assert isinstance(advance, ast.Assign) and isinstance(advance.value, ast.Call)
    call, offsets = advance.value, advance.value.args[-1]
    assert isinstance(offsets, ast.Tuple | ast.List)
    scaled = [offset if ast.unparse(offset) == "0" else expression(times(count, offset)) for offset in offsets.elts]
    return ast.unparse(changed(advance, value=changed(call, args=[*call.args[:-1], changed(offsets, elts=scaled)])))


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, SkippedTiles)
