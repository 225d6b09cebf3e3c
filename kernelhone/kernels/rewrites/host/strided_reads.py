"""Gives a kernel the strides of a matrix, so that the host need not transpose or pack it in every call."""

import ast
import functools

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.analysis.printing import at_access
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.side_effects import writes_only_its_own
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import may_change, other_uses
from kernelhone.kernels.launch.views import fits_32_bits, is_copied, shown
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.source.ast_builders import assigned, assignment, replaced, times
from kernelhone.kernels.source.module import calls, loads

NAME = "strided-reads"


class StridedReads(BodyRewrite):
    """The copy moves to just before the old launch, so only calls outside the guard make it."""

    name, suffix, purpose = NAME, "strided", "for a matrix with any strides"

    def __init__(self, site_view: SiteView, instance: LaunchInstance, parameter: str) -> None:
        super().__init__(site_view, instance)
        self._parameter, self._given = parameter, self.call_site.arguments[parameter]
        self._spec, self.keeps_bits = self.launch.tensors[parameter], not self.call_site.kernel.crosses_elements
        match self.call_site.value(self._given):
            case ast.Call(ast.Attribute(view, "contiguous"), [], []) as copy if shown(view):
                self._copy, self._view = copy, view
            case _:
                raise DeclinedError("the argument is not made by `.contiguous()`")
        require(len(self._spec.shape) == 2 and is_copied(view, self._spec, site_view.site), "no matrix is copied")
        self._matrix = ast.unparse(view if copy is self._given else self._given)
        self._made = self.call_site.definition(self._matrix) or self.call_site.statement
        self._require_a_private_copy()
        self.conditions.append(f"{self._matrix}.dim() == 2")
        self._indices = {
            access: self._row_and_column(access)
            for access in self.flow.accesses
            if parameter in access.address.pointers
        }
        require(self._indices, "the kernel does not read the copy")
        self.conditions.append(fits_32_bits(self._matrix, [0, 1]))
        self.vary_warps()

    @property
    def key(self) -> str:
        return f"`{self._parameter}`: {super().key}"

    def _require_a_private_copy(self) -> None:
        call_site, made, origin, targets = self.call_site, self._made, shown(self._view), written(self.flow)
        require(targets is not None and self._parameter not in targets, "the kernel may write into the copy")
        require(
            writes_only_its_own(call_site, targets or set(), self._view, made), "a result may overwrite the original"
        )
        if made is not call_site.statement:
            is_private = len(call_site.parameters_of(self._matrix)) == 1 and not other_uses(
                call_site, self._matrix, made
            )
            asks_strides = any(self._matrix in loads(call.func) for call in calls(call_site.function, "stride"))
            require(is_private and call_site.always_follows(made), "something else uses the copy")
            require(not asks_strides, "the host reads the copy's strides")
        if ast.unparse(self._view) != self._matrix:
            is_unchanged = call_site.available(self._view, made) and not may_change(call_site, origin, made, targets)
            require(is_unchanged, "the original may change")

    def _row_and_column(self, load: Access) -> tuple[sympy.Expr, sympy.Expr]:
        """The row and the column of each loaded element.

        A column past the end of its row would address another element.
        """
        flow, width = self.flow, self._spec.shape[1]
        require(load.base and not load.address.is_loaded, "a load is scattered")
        sizes = sorted((symbol for symbol in load.offset.free_symbols if self.launch.scalars.get(symbol.name)), key=str)
        for stride in (size for size in sizes if flow.number(size) == width):
            row = load.offset.coeff(stride)
            column = sympy.expand(load.offset - row * stride)
            limits = [limit for limit in self._limits(load, column) if flow.number(limit) == width]
            if row.free_symbols and limits and self._never_negative(column):
                self.conditions += [f"{self.on_host(size)} == {self._matrix}.shape[1]" for size in (stride, limits[0])]
                return row, column
        raise DeclinedError("an address is not a row and a column of the matrix")

    def _limits(self, load: Access, column: sympy.Expr) -> list[sympy.Expr]:
        flow = self.flow
        kind, given = flow.terms.get(column, ("", ()))
        # `k < K - start` says of `start + k` that it is below K.
        limits = [sympy.expand(limit + column - index) for index, limit in sorted(load.below, key=str)]
        if kind == "Mod":
            limits.append(given[1].formula)
        if flow.elements.get(column, "").isidentifier():
            limits.append(sympy.sympify(flow.elements[column]))
        return limits

    def _never_negative(self, formula: sympy.Expr) -> bool:
        flow = self.flow
        inner = [value.formula for symbol in formula.free_symbols for value in flow.terms.get(symbol, ("", ()))[1]]
        kinds = {flow.terms[symbol][0] for symbol in formula.free_symbols & flow.terms.keys()}
        return (
            all(coefficient >= 0 for coefficient in formula.as_coefficients_dict().values())
            and all((flow.number(symbol) or 0) >= 0 for symbol in formula.free_symbols)
            and kinds <= {"FloorDiv", "Mod", "cdiv"}
            and all(map(self._never_negative, inner))
        )

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        view, stem = patch.call_site.text(self._view), self._parameter.removesuffix("_ptr")
        if self._copy is self._given:
            patch.give(self._parameter, view)
        else:
            patch.fallback = [self._made, self.call_site.statement]
            if view != self._matrix:
                patch.call_site.insert_before(self._made, f"{self._matrix} = {view}")
        strides = [
            patch.parameter(f"{stem}_{name}_stride", f"{self._matrix}.stride({axis})", is_constant=False)
            for axis, name in enumerate(("row", "col"))
        ]
        is_advanced = self._parameter in assigned(self.body)
        start = patch.name(f"{stem}_start") if is_advanced else self._parameter
        addresses: dict[ast.AST, str] = {}
        before: dict[ast.stmt, list[ast.stmt]] = {}
        for load, indices in self._indices.items():
            holder = self.flow.statement_of(load)
            require(not isinstance(holder, ast.If | ast.For), "the copy is loaded in a test or a loop's bound")
            parts = []
            for name, index, stride in zip(("rows", "cols"), indices, strides, strict=True):
                if not (code := self._spelled(index, load)):
                    code = patch.name(f"{stem}_{name}")
                    before.setdefault(holder, []).append(assignment(code, at_access(self.flow, index, load)))
                parts.append(times(code, stride))
            addresses[load.call.args[0]] = " + ".join([start, *parts])
        holders: dict[ast.AST, object] = {
            statement: [*lines, replaced(statement, addresses)] for statement, lines in before.items()
        }
        body: list[ast.stmt] = replaced(self.body, {**addresses, **holders})
        return [assignment(start, self._parameter), *body] if is_advanced else body

    def _spelled(self, index: sympy.Expr, load: Access) -> str:
        """The author's own code for the index, if the load contains it. Otherwise ""."""
        nodes = (node for node in ast.walk(load.call) if isinstance(node, ast.expr) and node in self.flow.values)
        return next((ast.unparse(node) for node in nodes if self.flow[node].formula == index), "")

    def title(self, config: Config) -> str:
        return f"read `{ast.unparse(self._view)}` through its strides{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"Each call copies {self._spec.stored_bytes} bytes in `{ast.unparse(self._copy)}`.",
            preconditions=["Only the kernel uses the copy, and only reads it", "Each column stays inside its row"],
            changed_relation="Layout: the kernel follows the original's strides, and no copy is made.",
            predicted_evidence=[self.expects("peak_bytes", "<")],
            new_cost="Reads along another axis, which may be narrower, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    given = [
        (instance, name)
        for instance in site_view.instances
        for name in instance.launch.tensors
        if name in instance.call_site.arguments
    ]
    return viable(*(functools.partial(StridedReads, site_view, *target) for target in given))
