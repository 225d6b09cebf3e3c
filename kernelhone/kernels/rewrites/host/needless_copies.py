"""Gives a kernel the tensor itself where it only reads a copy of it."""

import ast
import functools

import sympy

from kernelhone.errors import require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.side_effects import writes_only_its_own
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import may_change, other_uses
from kernelhone.kernels.launch.views import fits_32_bits, is_copied, is_transposed, shown
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite, made_for_launches

NAME = "needless-copies"


class NeedlessCopies(HostRewrite):
    name = NAME

    def __init__(
        self, site_view: SiteView, instance: LaunchInstance, statement: ast.Assign, name: str, call: ast.Call
    ) -> None:
        super().__init__(site_view, instance, statement)
        assert isinstance(call.func, ast.Attribute)
        self._call, self._view, parameters = call, call.func.value, self.call_site.parameters_of(name)
        origin = shown(self._view)
        # A transpose is made once, in the copy's variable, and tested there.
        self._source = name if is_transposed(self._view) and name != origin else ast.unparse(self._view)
        require(origin and not call.args and not call.keywords, "the argument is not a plain copy")
        require(
            len(parameters) == 1 and not other_uses(self.call_site, name, statement), "something else uses the copy"
        )
        targets = written(self.flow)
        require(targets is not None and parameters[0] not in targets, "the kernel may write into the copy")
        require(name == origin or not may_change(self.call_site, origin, statement, targets), "the original may change")
        if is_transposed(self._view):
            is_apart = writes_only_its_own(self.call_site, targets or set(), self._view, statement)
            require(is_apart, "a result may overwrite the original")
        if call.func.attr == "clone":
            self.conditions = [f"{self._source}.is_contiguous()"]
        else:
            self.conditions = self._stride_conditions(name, parameters[0])

    def _stride_conditions(self, name: str, parameter: str) -> list[str]:
        """The guard's tests that the original has the layout that the kernel assumes."""
        copy = self.launch.tensors[parameter]
        require(is_copied(self._view, copy, self.site_view.site), "nothing is copied")
        rank, given = (
            len(copy.shape),
            {ast.unparse(value): parameter for parameter, value in self.call_site.arguments.items()},
        )
        strides = [
            given.get(f"{name}.stride({axis})") or given.get(f"{name}.stride({axis - rank})") for axis in range(rank)
        ]
        require(all(strides[:-1]) and any(strides), "the kernel is not given the copy's strides")
        symbols = {sympy.Symbol(stride) for stride in strides if stride}
        for access in self.flow.accesses:
            used = access.offset.free_symbols & symbols
            require(
                used == (symbols if access.base == parameter else set()), "the copy's strides serve another tensor too"
            )
        source, given_axes = self._source, [axis for axis, stride in enumerate(strides) if stride]
        unit = [] if strides[-1] else [f"{source}.stride(-1) == 1"]
        require(not (unit and is_transposed(self._view)), "the kernel cannot follow a transposed tensor")
        return [f"{source}.dim() == {rank}", *unit, fits_32_bits(source, given_axes)]

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        if self._source != ast.unparse(self._view):
            patch.call_site.insert_before(self.statement, f"{self._source} = {patch.call_site.text(self._view)}")
        patch.call_site.replace(self._call, patch.guard.choose(self._source, patch.call_site.text(self._call)))

    def title(self, config: Config) -> str:
        return f"read `{ast.unparse(self._view)}` in place"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{ast.unparse(self._call)}` moves the whole tensor twice more than the kernel needs.",
            preconditions=[
                "Only the kernel uses the copy, and only reads it",
                "The kernel follows the original's strides",
            ],
            changed_relation="Lifetime: no copy is made.",
            predicted_evidence=[self.expects("peak_bytes", "<")],
            new_cost="Strided reads, where the original is not contiguous.",
        )


def find(site_view: SiteView) -> Findings:
    made = made_for_launches(site_view, "clone", "contiguous")
    return viable(*(functools.partial(NeedlessCopies, site_view, *target) for target in made))
