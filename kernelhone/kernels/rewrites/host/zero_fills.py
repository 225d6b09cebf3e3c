"""Allocates a buffer without filling it with zeros, where the kernel overwrites all of it."""

import ast
import functools
import itertools
from collections import Counter

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import is_first_used_by_the_launch
from kernelhone.kernels.rewrites.change import FEWER_OPERATIONS, Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite, made_for_launches
from kernelhone.kernels.rewrites.store_coverage import extents
from kernelhone.kernels.source.ast_builders import expression, operand
from kernelhone.kernels.source.module import last_name

NAME = "zero-fills"


class ZeroFills(HostRewrite):
    name = NAME

    def __init__(
        self,
        site_view: SiteView,
        instance: LaunchInstance,
        statement: ast.Assign,
        name: str,
        call: ast.Call,
        needs_flags: bool,
    ) -> None:
        super().__init__(site_view, instance, statement)
        # The flags are part of the guard only if the proof needs to know the branches that they choose.
        self._flow, flags = instance.as_compiled if needs_flags else (instance.whole_flow, [])
        flow, self._name, self._call, parameters = self.flow, name, call, self.call_site.parameters_of(name)
        require(flow.is_understood and len(parameters) == 1, "the kernel cannot be analysed, or gets the buffer twice")
        require(is_first_used_by_the_launch(self.call_site, name, statement), "the buffer is used before the launch")
        require(all(access.address.pointers for access in flow.accesses), "an address is not known")
        accesses = [access for access in flow.accesses if parameters[0] in access.address.pointers]
        require(
            len(accesses) == 1 and accesses[0].kind == "store", "the kernel's use of the buffer is not a single store"
        )
        self._bytes = self.launch.tensors[parameters[0]].stored_bytes
        both = self._sizes(parameters[0]), self._with_rows_joined(extents(self, accesses[0]))
        sizes = [sorted(map(operand, factors)) for factors in both]
        made, stored = (" * ".join(factors) or "1" for factors in sizes)
        self.conditions = list(flags)
        if made != stored:
            self.conditions.append(f"{made} == {stored}")
        is_known = all(self.call_site.available(expression(condition), statement) for condition in self.conditions)
        require(is_known, "what the kernel will write is decided after the buffer is made")

    def _sizes(self, parameter: str) -> list[str]:
        """The host's code for the factors of the buffer's size."""
        given = self._call.args
        require(given and all(map(self.call_site.can_repeat, given)), "the buffer's shape is not written out")
        match given:
            case [like] if last_name(self._call) == "zeros_like":
                return [f"{operand(like)}.numel()"]
            case [ast.Tuple(sizes) | ast.List(sizes)]:
                given = sizes
            case [ast.Attribute(like, "shape")]:
                return [f"{operand(like)}.numel()"]
        are_sizes = not any(
            isinstance(self.call_site.value(size), ast.Starred | ast.Tuple | ast.IfExp) for size in given
        )
        require(
            are_sizes and len(given) == len(self.launch.tensors[parameter].shape),
            "the buffer's shape is not written out",
        )
        return list(map(ast.unparse, given))

    def _with_rows_joined(self, factors: list[str]) -> list[str]:
        """The factors with `x.numel()` in place of `x.numel() // n` and `n`, where `n` is one of the sizes of `x`."""
        for rows, width in itertools.permutations(factors, 2):
            values = [self.call_site.value(expression(factor)) for factor in (rows, width)]
            match [value for value in values if isinstance(value, ast.expr) and self.call_site.can_repeat(value)]:
                case (
                    ast.BinOp(ast.Call(ast.Attribute(tensor, "numel")) as whole, ast.FloorDiv(), divisor),
                    ast.Subscript(ast.Attribute(owner, "shape"), ast.Constant() | ast.UnaryOp()),
                ) if (ast.unparse(tensor), ast.unparse(divisor)) == (ast.unparse(owner), width):
                    return [ast.unparse(whole), *(Counter(factors) - Counter([rows, width])).elements()]
        return factors

    @property
    def flow(self) -> Flow:
        return self._flow

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        old = patch.call_site.text(self._call.func)
        chosen = patch.guard.choose("empty".join(old.rsplit("zeros", 1)), old)
        patch.call_site.replace(self._call.func, f"({chosen})" if patch.guard else chosen)

    def title(self, config: Config) -> str:
        return f"leave `{self._name}` unfilled"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{self._name}` is written twice: {self._bytes} bytes of zeros, then the kernel's results.",
            preconditions=["The kernel's one store to it reaches every element, and nothing reads it before"],
            changed_relation="Lifetime: the buffer's first values are the kernel's.",
            predicted_evidence=[FEWER_OPERATIONS],
            new_cost="At most a test of sizes on the host.",
        )


def find(site_view: SiteView) -> Findings:
    made = made_for_launches(site_view, "zeros", "zeros_like", "new_zeros")
    found = Findings()
    for target in made:
        either = viable(
            *(functools.partial(ZeroFills, site_view, *target, needs_flags) for needs_flags in (False, True))
        )
        found += either[:1]
        found.declined += either.declined
    return found
