"""Moves the elementwise operations that make a kernel's input into its load."""

import ast
import functools

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import may_change, value_uses
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.fusion.base import Fusion
from kernelhone.kernels.rewrites.fusion.elementwise import Elementwise, Term, Type
from kernelhone.kernels.rewrites.fusion.operands import Needs, Position
from kernelhone.kernels.source.ast_builders import argument, expression, operand, replaced, statements, substituted
from kernelhone.kernels.source.module import loads

NAME = "prologue-fusion"


class PrologueFusion(Fusion):
    """Under the guard, the kernel gets an operand with the input's shape, strides and type, and not the input."""

    name, purpose = NAME, "with the operations that made its input"

    def __init__(self, site_view: SiteView, instance: LaunchInstance, parameter: str) -> None:
        super().__init__(site_view, instance)
        call_site, self._spec = self.call_site, self.launch.tensors[parameter]
        given = call_site.arguments.get(parameter)
        made = call_site.definition(given.id) if isinstance(given, ast.Name) else None
        if not (isinstance(given, ast.Name) and isinstance(made, ast.Assign) and call_site.value(given) is made.value):
            raise DeclinedError("the input is not computed here")
        self._made, self._name = made, given.id
        is_private = not value_uses(call_site, given.id, made) and len(call_site.parameters_of(given.id)) == 1
        require(is_private and call_site.always_follows(made), "something else reads the input")
        require(self._spec.is_float, "the input is not a float tensor")
        self._loads = [access for access in self.flow.accesses if parameter in access.address.pointers]
        require(
            self._loads and all(load.base and not load.writes for load in self._loads),
            "the kernel does more than load the input",
        )
        names = [node.id for node in ast.walk(made.value) if isinstance(node, ast.Name)]
        self._root = next((name for name in names if self.launch.beside.get(name) == self._spec), "")
        require(self._root, "no operand is laid out as the input is")
        self._needs = Needs.of(self)
        self._parts = {load: self._fused(load) for load in self._loads}
        for name in {self._root, *self._writer.tensors} - {given.id}:
            require(not may_change(call_site, name.partition(".")[0], made, written(self.flow)), f"`{name}` may change")
        self._writer.tensors[self._root] = None
        root = self._root
        tests = [
            f"{root}.is_contiguous()",
            f"{root}.is_floating_point()",
            f"{root}.element_size() <= 4",
            *self.conditions,
        ]
        tests += self._needs.conditions + self._writer.conditions_on_gradients
        # The guard is tested before the input is made, so it asks the operand for the input's sizes.
        early = [substituted(expression(code), {given.id: root}) for code in [*tests, *self._needs.parameters.values()]]
        is_known = all(
            call_site.definition(variable) in (made, call_site.definition(variable, made))
            for variable in loads(ast.Tuple(early))
        )
        require(is_known, "the launch's sizes, or an operand, are set after the input is made")
        self.conditions = [ast.unparse(test) for test in early[: len(tests)]]
        self.vary_warps()

    @property
    def key(self) -> str:
        return f"`{self._name}`: {super().key}"

    def anchor(self) -> ast.stmt:
        return self._made

    def _fused(self, load: Access) -> tuple[list[str], str]:
        """The statements that compute the input, and the code that replaces the load."""
        needs, language, first = self._needs, self.language, len(self._needs.lines)
        own = Type(f"{self._root}.dtype", f"{load.base}.dtype.element_ty")
        position = Position(self, load, self._root, needs)
        self._writer = Elementwise(self, position, needs, own, self._root, rounds=False)
        self._writer.known[self._root] = Term(
            needs.let("loaded", f"{ast.unparse(load.call)}.to({language}float32)"), own
        )
        result = self._writer.term(self._made.value)
        require(
            self._writer.steps and result.type == own, "the input's expression computes nothing, or changes the type"
        )
        code = f"{result.code}.to({own.in_kernel})"
        if load.mask:
            mask, other = argument(load.call, 1, "mask"), argument(load.call, 2, "other")
            code = f"{language}where({ast.unparse(mask or load.call)}, {code}, {operand(other or ast.Constant(0))})"
        return needs.lines[first:], code

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        fuses = patch.test_early(self._made, "fuses")
        patch.call_site.replace(
            self._made.value, f"{self._root} if {fuses} else {patch.call_site.text(self._made.value)}"
        )
        codes = {load.call: code for load, (_, code) in self._parts.items()}
        holders: dict[ast.stmt, list[ast.stmt]] = {}
        for load, (lines, _) in self._parts.items():
            holder = self.flow.statement_of(load)
            require(not isinstance(holder, ast.If | ast.For), "the input is loaded in a test or a loop's bound")
            holders[holder] = statements("\n".join(lines)) + holders.get(holder, [replaced(holder, codes)])
        return self.with_parameters(replaced(self.body, holders), self._needs, patch)

    def title(self, config: Config) -> str:
        return f"fuse {', '.join(self._writer.steps)} into the load of {self._name}{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{self._name}`, {self._spec.stored_bytes} bytes, is written only to be read back.",
            preconditions=["Nothing else reads it, and its operands do not change", "Autograd would record nothing"],
            changed_relation="Lifetime: the input is computed where it is loaded, in fp32.",
            predicted_evidence=[self.expects("peak_bytes", "<")],
            new_cost="The arithmetic, once for each time that an element is loaded, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    inputs = [(instance, name) for instance in site_view.instances for name in instance.launch.tensors]
    return viable(*(functools.partial(PrologueFusion, site_view, *target) for target in inputs))
