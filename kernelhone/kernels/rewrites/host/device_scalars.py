"""Lets a kernel load a scalar itself, where the host would wait for it with `.item()` and then send it back."""

import ast
import functools

from kernelhone.errors import require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import may_change, other_uses
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite, made_for_launches
from kernelhone.kernels.source.ast_builders import expression, operand
from kernelhone.kernels.source.module import last_name, loads

NAME = "device-scalars"
_MAKES_A_TENSOR = ("sum", "mean", "max", "min", "amax", "amin", "norm", "std", "var", "count_nonzero")


class DeviceScalars(HostRewrite):
    name, suffix, edits_only_the_host = NAME, "loading", False

    def __init__(
        self, site_view: SiteView, instance: LaunchInstance, statement: ast.Assign, name: str, call: ast.Call
    ) -> None:
        super().__init__(site_view, instance, statement)
        assert isinstance(call.func, ast.Attribute)
        self._call, self._tensor, parameters = call, call.func.value, self.call_site.parameters_of(name)
        require(
            len(parameters) == 1 and not other_uses(self.call_site, name, statement), "the host needs the value too"
        )
        self._parameter, kernel = parameters[0], self.call_site.kernel
        annotation = next(
            (parameter.annotation for parameter in kernel.node.args.args if parameter.arg == self._parameter), None
        )
        is_tuned_by = any(repr(self._parameter) in ast.unparse(decorator) for decorator in kernel.node.decorator_list)
        require(not (annotation or is_tuned_by), "the kernel needs the value as a Python number")
        is_float = isinstance(self.launch.constants.get(self._parameter), float)
        self._type = "float32" if is_float else "int64"
        roots = sorted(loads(self._tensor))
        require(len(roots) == 1 and roots[0] != name, "the value does not come from one tensor")
        is_computed = last_name(self._tensor) in _MAKES_A_TENSOR or isinstance(self._tensor, ast.BinOp)
        require(
            is_computed or not may_change(self.call_site, roots[0], statement, written(self.flow)),
            "the tensor may change before the kernel reads it",
        )
        peer = self.host_argument(next(iter(self.launch.tensors)))
        require(
            self.call_site.available(expression(f"{peer}, {roots[0]}"), statement),
            "a tensor is made after the value is read",
        )
        if roots[0] != peer:
            self.conditions.append(f"{roots[0]}.device == {operand(peer)}.device")
        if not is_computed:
            test = f"{roots[0]}.is_floating_point()"
            self.conditions.append(test if is_float else f"not {test}")

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        patch.call_site.replace(
            self._call, patch.guard.choose(patch.call_site.text(self._tensor), patch.call_site.text(self._call))
        )
        name, language = self._parameter, self.language
        flag = patch.tunable_constant(f"LOAD_{name.upper()}", "True", "False")
        load = f"{name} = {language}load({name}).to({language}{self._type})"
        patch.kernel.insert_before(
            self.call_site.kernel.first_statement, load if flag == "True" else f"if {flag}:\n    {load}"
        )

    def title(self, config: Config) -> str:
        return f"load `{self._parameter}` in the kernel"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{ast.unparse(self._call)}` waits for the GPU, though only the next launch needs the value.",
            preconditions=["The tensor is on the kernel's device, and does not change before the kernel has read it"],
            changed_relation="Ownership: the value stays on the device.",
            predicted_evidence=[self.expects("requested_bytes", ">")],
            new_cost="One scalar load for each program.",
        )


def find(site_view: SiteView) -> Findings:
    return viable(
        *(functools.partial(DeviceScalars, site_view, *target) for target in made_for_launches(site_view, "item"))
    )
