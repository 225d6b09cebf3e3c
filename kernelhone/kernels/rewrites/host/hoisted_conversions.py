"""Transposes, casts or packs a tensor once, before the host loop that did it for each launch."""

import ast
import functools

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.side_effects import COPIES, only_computes, origins, own_buffers, targets
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import other_uses
from kernelhone.kernels.rewrites.change import FEWER_OPERATIONS, Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.source.module import LoopNode, calls, is_launch, loads, stores

NAME = "hoisted-conversions"


class HoistedConversions(HostRewrite):
    """Nothing is kept from one call to the next: no cheap test shows that a tensor still holds its values."""

    name = NAME

    def __init__(self, site_view: SiteView, instance: LaunchInstance, parameter: str) -> None:
        call_site, given = instance.call_site, instance.call_site.arguments[parameter]
        made = call_site.definition(given.id) if isinstance(given, ast.Name) else call_site.statement
        loops = [outer for outer in call_site.path if isinstance(outer, LoopNode) and made in outer.body]
        if not (made and loops and isinstance(value := call_site.value(given), ast.expr)):
            raise DeclinedError("the argument is not made in every iteration of a host loop")
        super().__init__(site_view, instance, made)
        self._loop, self._value, self._parameter = loops[0], value, parameter
        self._iterations = max(sum(map(call_site.covers, launches)) for launches in site_view.launches.values())
        require(self._iterations > 1, "the loop has a single iteration")
        require(calls(value, *COPIES) and all(map(only_computes, calls(value))), "the argument is not a conversion")
        earlier = walk(self._loop.body[: self._loop.body.index(made)])
        require(
            not any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in earlier),
            "the conversion may be skipped",
        )
        if isinstance(given, ast.Name):
            self._require_only_launches_read(given.id)
        self._require_invariant_operands()

    @property
    def key(self) -> str:
        return f"`{self._parameter}`: {NAME} of {self.launch.kernel.name} in {self.call_site.function.name}"

    def _require_only_launches_read(self, name: str) -> None:
        call_site = self.call_site
        named = [node for node in ast.walk(call_site.function) if isinstance(node, ast.Name) and node.id == name]
        is_first = all(node.lineno >= self.statement.lineno for node in named) and not call_site.is_parameter(name)
        launches = [call for call in calls(self._loop) if is_launch(call)]
        given = {
            argument for call in launches for argument in (*call.args, *(keyword.value for keyword in call.keywords))
        }
        require(
            is_first and not other_uses(call_site, name, self.statement) - given, "more than a launch uses the copy"
        )

    def _require_invariant_operands(self) -> None:
        """Requires that the loop writes only buffers that this function allocated, and no operand comes from those."""
        call_site, operands = self.call_site, loads(self._value)
        require(not operands & stores(self._loop), "an operand differs between iterations")
        buffers = {name for target in targets(self.site_view, self._loop) for name in own_buffers(call_site, target)}
        appended = {name for call in calls(self._loop, "append") for name in loads(call.func)}
        is_invariant = not origins(call_site, self._value, self._loop) & buffers and not operands & appended
        require(is_invariant, "the loop may write an operand")
        require(not stores(self.statement) & buffers, "the loop writes the copy")

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        code = patch.call_site.text(self._value)
        if self.statement is self.call_site.statement:
            name = patch.host_name(f"converted_{self._parameter.removesuffix('_ptr').lower()}")
            patch.call_site.replace(self._value, name)
        else:
            name = ast.unparse(self.call_site.arguments[self._parameter])
            patch.call_site.remove(self.statement)
        patch.call_site.insert_before(self._loop, f"{name} = {code}")

    def title(self, config: Config) -> str:
        return f"make `{ast.unparse(self._value)}` once"

    def reasoning(self, config: Config) -> Reasoning:
        size = self.launch.tensors[self._parameter].stored_bytes
        return Reasoning(
            bad_relation=f"{self._iterations} launches each wait for the same {size} bytes to be converted again.",
            preconditions=["The loop writes only buffers of its own function", "Only launches read the copy"],
            changed_relation="Lifetime: one conversion in each call serves the whole loop.",
            predicted_evidence=[FEWER_OPERATIONS],
            new_cost=f"{size} bytes are held through the loop, and are made even if it has no iterations.",
        )


def find(site_view: SiteView) -> Findings:
    given = [
        (instance, name)
        for instance in site_view.instances
        for name in instance.launch.tensors
        if name in instance.call_site.arguments
    ]
    return viable(*(functools.partial(HoistedConversions, site_view, *target) for target in given))
