"""Merges a producer and a consumer into one kernel, if their programs own the same elements."""

import ast
import functools
import itertools

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import UNFILLED, may_change, value_uses
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.fusion.base import Fusion
from kernelhone.kernels.rewrites.fusion.operands import Needs
from kernelhone.kernels.source.ast_builders import (
    argument,
    assigned,
    assignment,
    changed,
    expression,
    operand,
    replaced,
    substituted,
    walk,
    with_argument,
)
from kernelhone.kernels.source.module import last_name, loads

NAME = "merged-launches"


class MergedLaunches(Fusion):
    """The consumer's kernel takes the producer's statements, and its launch takes the producer's arguments."""

    name = NAME

    def __init__(self, site_view: SiteView, producer: LaunchInstance, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._producer, self.instances = producer, [instance, producer]
        first, call_site = producer.call_site, self.call_site
        self.purpose = f"with `{first.kernel.symbol.name}` before it"
        require(
            call_site.statement in first.later and first.kernel.symbol.file == call_site.kernel.symbol.file,
            "the launches do not follow each other, or their kernels are in different files",
        )
        kernels = (first.kernel, call_site.kernel)
        require(
            all(len(kernel.node.decorator_list) == 1 for kernel in kernels), "a kernel is autotuned, or has heuristics"
        )
        require(
            producer.launch.grid == self.launch.grid and not (first.grid_parameter or call_site.grid_parameter),
            "the grids differ, or one is a function",
        )
        flow, flags = producer.as_compiled
        require(
            flow.is_understood and not any(isinstance(statement, ast.Return) for statement in flow.known),
            "the producer may return early, or cannot be analysed",
        )
        given = [*first.arguments.values(), first.subscript]
        require(
            all(first.can_repeat(value) and call_site.available(value, first.statement) for value in given),
            "the producer's arguments change between the launches",
        )
        for name in {
            name
            for parameter in producer.launch.tensors
            if parameter in first.arguments
            for name in loads(first.arguments[parameter])
        }:
            require(not may_change(call_site, name, first.statement, set()), f"`{name}` is used between the launches")
        self.conditions += flags
        self.conditions += [
            f"{theirs} == {ours}"
            for theirs, ours in zip(first.grid_sizes, call_site.grid_sizes, strict=False)
            if theirs != ours
        ]
        self._needs = Needs.of(self)
        self._needs.taken |= first.kernel.variables & call_site.kernel.variables
        self._constants: set[str] = set()
        self._merged = self._joined(flow)
        self._new = self._forwarded()
        self.vary_warps()

    def _joined(self, producer: Flow) -> Flow:
        """The dataflow of both bodies as one kernel, in which equal arguments share a parameter."""
        first, needs, launch = self._producer.call_site, self._needs, self._producer.launch
        body, tensors, scalars = producer.kernel.node.body, dict(self.launch.tensors), dict(self.launch.scalars)
        names, aliases = {}, []
        for name in (
            parameter
            for parameter in first.kernel.parameters
            if parameter in loads(producer.kernel.body) | assigned(body)
        ):
            require(name in first.arguments, f"`{name}` is left to its default")
            if not (own := self._alike(name)):
                own = needs.name(f"first_{name}" if name in self.call_site.kernel.variables else name)
                needs.parameters[own] = ast.unparse(first.arguments[name])
                if name in first.kernel.constexprs:
                    self._constants.add(own)
                if name in launch.tensors:
                    tensors[own] = launch.tensors[name]
                if name in launch.scalars:
                    scalars[own] = launch.scalars[name]
            names[name] = own
            if name in assigned(body):
                names[name] = needs.name(name)
                aliases.append(assignment(names[name], own))
        names |= {name: needs.name(name) for name in sorted(assigned(body) - names.keys())}
        self._count = len(statements := aliases + substituted(body, names))
        kernel = self.flow.kernel.with_body(statements + self.body).with_parameters(list(needs.parameters))
        return Flow(kernel, self.launch.model_copy(update={"tensors": tensors, "scalars": scalars}))

    def _alike(self, name: str) -> str:
        """The consumer's parameter that gets the same argument, or "".

        One that only has the same value in this launch counts too, and the guard then tests that.
        """
        first, call_site = self._producer.call_site, self.call_site
        code, is_constant = ast.unparse(first.arguments[name]), name in first.kernel.constexprs
        same_kind = [
            parameter
            for parameter in call_site.kernel.parameters
            if (parameter in call_site.kernel.constexprs) == is_constant
        ]
        same = [parameter for parameter in same_kind if parameter in call_site.parameters_of(code)]
        value = self._producer.launch.scalars.get(name)
        if not same and name in same_kind and value is not None and self.launch.scalars.get(name) == value:
            self.conditions.append(f"{operand(code)} == {operand(self.host_argument(name))}")
            return name
        return name if name in same else next(iter(same), "")

    def _forwarded(self) -> list[ast.stmt]:
        """The merged body, in which each intermediate stays in registers.

        Any other dependence through memory would race.
        """
        flow, body, language = self._merged, self._merged.kernel.node.body, self.language
        early = {*walk(body[: self._count])}
        before, after = (
            [access for access in flow.accesses if (access.call in early) == side] for side in (True, False)
        )
        require(flow.is_understood and all(access.base for access in flow.accesses), "an address is not known")
        dependences = [
            (first, second)
            for first, second in itertools.product(before, after)
            if first.base == second.base and (first.writes or second.writes)
        ]
        require(dependences, "the second kernel uses nothing that the first writes")
        require(not self._share_storage(before, after), "the kernels may take views of one tensor")
        new: dict[ast.AST, object] = {}
        self._intermediates: dict[str, str] = {}
        for store, load in dependences:
            is_plain = (store.kind, load.kind) == ("store", "load") and not store.around and not load.around
            is_only = sum(access.writes and access.base == store.base for access in flow.accesses) == 1
            is_own = (
                store.offset == load.offset and store.below == load.below and store.address.shape == load.address.shape
            )
            require(is_plain and is_only and is_own, "a program reads what another wrote")
            require(
                flow.only_bounds(store.mask) and flow.only_bounds(load.mask),
                "the kernels mask the intermediate differently",
            )
            if store.base not in self._intermediates:
                self._intermediates[store.base] = name = self._needs.name(store.base.removesuffix("_ptr"))
                value = ast.unparse(argument(store.call, 1, "value") or store.call)
                held = assignment(name, f"{language}cast({value}, {store.base}.dtype.element_ty)")
                kept = changed(flow.statement_of(store), value=with_argument(store.call, 1, "value", expression(name)))
                new[flow.statement_of(store)] = [held, kept] if self._is_read_elsewhere(store.base) else [held]
            mask, other = argument(load.call, 1, "mask"), argument(load.call, 2, "other") or ast.Constant(0)
            name = self._intermediates[store.base]
            new[load.call] = f"{language}where({ast.unparse(mask)}, {name}, {operand(other)})" if mask else name
        merged = replaced(body, new)
        return [
            changed(statement, lineno=0) if position < self._count else statement
            for position, statement in enumerate(merged)
        ]

    def _share_storage(self, before: list[Access], after: list[Access]) -> bool:
        """Whether two parameters may come from one host variable, with one of them written."""
        given = {name: ast.unparse(value) for name, value in self.call_site.arguments.items()} | self._needs.parameters

        def origins(access: Access) -> set[str]:
            node = expression(given.get(access.base, "None"))
            made = self.call_site.value(node)
            return loads(node) | (set() if last_name(made) in UNFILLED else loads(made) & self.launch.beside.keys())

        pairs = itertools.product(before, after)
        return any(
            first.base != second.base and (first.writes or second.writes) and origins(first) & origins(second)
            for first, second in pairs
        )

    def _is_read_elsewhere(self, parameter: str) -> bool:
        call_site, given = self.call_site, self.call_site.arguments[parameter]
        made = call_site.definition(given.id) if isinstance(given, ast.Name) else None
        if not (isinstance(given, ast.Name) and made and last_name(call_site.value(given)) in UNFILLED):
            return True
        return bool(value_uses(call_site, given.id, made) - {*self._producer.call_site.arguments.values()})

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        for name, code in self._needs.parameters.items():
            patch.parameter(name, code, is_constant=name in self._constants)
        patch.fallback = [self._producer.call_site.statement, self.call_site.statement]
        return self._new

    def title(self, config: Config) -> str:
        return f"merge {self._producer.launch.kernel.name} into the next launch{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        size = sum(self.launch.tensors[parameter].stored_bytes for parameter in self._intermediates)
        kept = [parameter for parameter in self._intermediates if self._is_read_elsewhere(parameter)]
        return Reasoning(
            bad_relation=f"{size} bytes go to memory and back between two programs that own the same elements.",
            preconditions=[
                "The grids agree, and each program loads only what the same program stored",
                *(f"Other code reads `{parameter}`, so it is still written" for parameter in kept),
            ],
            changed_relation="Lifetime: the intermediate stays in registers, rounded as before.",
            predicted_evidence=[self.expects("launches", "<"), self.expects("requested_bytes", "<")],
            new_cost="The registers of both kernels at once, which may spill or lower occupancy.",
        )

    def needs_a_copy(self, guard: Guard) -> bool:
        return True


def find(site_view: SiteView) -> Findings:
    pairs = itertools.permutations(site_view.instances, 2)
    return viable(*(functools.partial(MergedLaunches, site_view, *pair) for pair in pairs))
