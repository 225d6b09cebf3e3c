"""Moves the elementwise operations that follow a launch into the kernel's store."""

import ast
import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import TypeGuard

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.launch.patch_builder import NOT_COMPILING, PatchBuilder
from kernelhone.kernels.launch.side_effects import only_computes, origins, writes_only_its_own
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import UNFILLED, beyond_sizes, is_first_used_by_the_launch
from kernelhone.kernels.rewrites.change import FEWER_OPERATIONS, Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.fusion.base import Fusion
from kernelhone.kernels.rewrites.fusion.elementwise import Elementwise, Term, Type
from kernelhone.kernels.rewrites.fusion.operands import Needs, Position
from kernelhone.kernels.rewrites.store_coverage import extents
from kernelhone.kernels.source.ast_builders import (
    argument,
    changed,
    exposed,
    expression,
    operand,
    replaced,
    statements,
    walk,
    with_argument,
)
from kernelhone.kernels.source.module import calls, last_name, loads, stores

NAME = "epilogue-fusion"
_QUANTIZES = re.compile(r"int8|float8|round")


@dataclass
class _Chain:
    """The host code to fuse: some `whole` statements, and perhaps one `part` of the next.

    `results` are the values that later code reads.
    """

    needs: Needs
    position: Position
    writer: Elementwise
    whole: list[ast.stmt] = field(default_factory=list)
    part: ast.expr | None = None
    results: dict[str, Term] = field(default_factory=dict)


class EpilogueFusion(Fusion):
    name, purpose = NAME, "with the operations that followed it"

    def __init__(self, site_view: SiteView, instance: LaunchInstance, store: Access) -> None:
        super().__init__(site_view, instance)
        call_site, given = self.call_site, self.call_site.arguments.get(store.base)
        if not isinstance(given, ast.Name):
            raise DeclinedError("the kernel's output is not in a variable")
        self._store, self._name, self._spec = store, given.id, self.launch.tensors[store.base]
        require(self._spec.is_float, "the kernel's output is not a float tensor")
        others = [
            access for access in self.flow.accesses if access is not store and store.base in access.address.pointers
        ]
        require(
            not others and len(call_site.parameters_of(given.id)) == 1, "the output is not written by just one store"
        )
        made = call_site.definition(given.id) if last_name(call_site.value(given)) in UNFILLED else None
        # Others may hold the buffer, or it holds values already.
        self._is_shared = not (made and is_first_used_by_the_launch(call_site, given.id, made))
        self._exits = list(filter(_is_exit, itertools.takewhile(_is_exit, call_site.later)))
        self._later = call_site.later[len(self._exits) :]
        self._own = Type(f"{given.id}.dtype", f"{store.base}.dtype.element_ty")
        # A rounding that is left out would move many more quantized values than the judge allows.
        self._chain = self._longest(
            rounds=any(_QUANTIZES.search(ast.unparse(statement)) for statement in call_site.later)
        )
        writer = self._chain.writer
        written = {
            ast.unparse(call_site.arguments[access.base])
            for access in self.flow.accesses
            if access.writes and access.base in call_site.arguments
        }
        require(not written & writer.tensors.keys(), "the kernel writes an operand")
        self.conditions += [f"{given.id}.is_contiguous()", f"{given.id}.element_size() <= 4"]
        if self._is_shared:
            self._keep_the_buffer()
        self.conditions += self._chain.needs.conditions + writer.conditions_on_gradients
        self.conditions += self._tests_to_stay()
        self.vary_warps()

    @property
    def key(self) -> str:
        return f"`{self._name}`: {super().key}"

    def _keep_the_buffer(self) -> None:
        """Keeps the store to a shared buffer. It must cover the buffer, or the fused result would miss elements."""
        chain, name = self._chain, self._name
        require(chain.writer.known[name] == self._first, "a buffer that others may hold is changed, or rebound")
        require("cast" not in chain.writer.steps[:1], "a cast may return the buffer itself")
        chain.results[name] = self._first
        self.conditions.append(f"{name}.numel() == {' * '.join(map(operand, extents(self, self._store))) or 1}")
        tested = {
            variable.id
            for branch in self._exits
            for variable in beyond_sizes(branch.test)
            if self.launch.beside.get(variable.id)
        }
        for other in sorted({*chain.writer.tensors, *tested}):
            # torch.compile cannot trace a storage.
            self.conditions += [NOT_COMPILING, f"{other}.untyped_storage() is not {name}.untyped_storage()"]
        chain.writer.tensors[name] = None

    def _tests_to_stay(self) -> list[str]:
        """The guard's tests that the function will not return or raise between the launch and the fused operations."""
        call_site = self.call_site
        others = {name for access in self.flow.accesses if access.writes for name in access.address.pointers}
        for test in (branch.test for branch in self._exits):
            require(all(map(only_computes, calls(test))), "a test before the operations may have effects")
            is_apart = writes_only_its_own(call_site, others - {self._store.base}, test, call_site.statement)
            require(
                is_apart and self._name not in origins(call_site, test, call_site.statement),
                "the host tests a result before the operations",
            )
        return [f"not {operand(branch.test)}" for branch in self._exits]

    def _longest(self, rounds: bool) -> _Chain:
        """The longest run of host code after the launch that can be fused."""
        later, count, obstacles = self._later, 0, []

        def attempt(whole: list[ast.stmt], part: ast.expr | None) -> _Chain | None:
            try:
                return self._translate(whole, part, rounds)
            except DeclinedError as error:
                obstacles.append(str(error))
                return None

        while count < len(later) and attempt(later[: count + 1], None):
            count += 1
        plain = [
            statement
            for statement in later[count : count + 1]
            if isinstance(statement, ast.Assign | ast.Return | ast.Expr)
        ]
        parts = [part for statement in plain for part in _always_evaluated(statement)]
        for part in [*parts, None]:
            if (chain := attempt(later[:count], part)) and chain.writer.steps and chain.results:
                return chain
        raise DeclinedError("; ".join(["nothing after the launch can be fused", *dict.fromkeys(obstacles)]))

    def _translate(self, whole: list[ast.stmt], part: ast.expr | None, rounds: bool) -> _Chain:
        needs, language = Needs.of(self), self.language
        position = Position(self, self._store, self._name, needs)
        chain = _Chain(needs, position, Elementwise(self, position, needs, self._own, self._name, rounds), whole, part)
        value = ast.unparse(argument(self._store.call, 1, "value") or self._store.call)
        start = (
            f"{language}cast({value}, {self._own.in_kernel}).to({language}float32)"
            if rounds
            else f"{language}cast({value}, {language}float32)"
        )
        chain.writer.known[self._name] = self._first = Term(needs.let("result", start), self._own)
        for statement in whole:
            self._absorb(statement, chain.writer)
        require(not part or loads(part) & chain.writer.known.keys(), "an expression does not use the kernel's output")
        steps = len(chain.writer.steps)
        chain.results = {"": chain.writer.term(part)} if part else {}
        require(not part or len(chain.writer.steps) > steps, "an expression computes nothing")
        chain.results |= {
            name: term for name, term in chain.writer.known.items() if name in self._read_after(whole, part)
        }
        return chain

    def _absorb(self, statement: ast.stmt, writer: Elementwise) -> None:
        uses_the_output = (loads(statement) | stores(statement)) & writer.known.keys()
        require(uses_the_output, "a statement does not use the kernel's output")
        match statement:
            case ast.Assign([ast.Name(name)], ast.BinOp() | ast.Call() | ast.UnaryOp() as value) if (
                loads(value) & writer.known.keys()
            ):
                steps, term = len(writer.steps), writer.term(value)
                require(len(writer.steps) > steps and term not in writer.known.values(), "a result may be an alias")
                writer.known[name] = term
                return
            case ast.AugAssign(ast.Name(name), sign, value) if name in writer.known:
                term = writer.term(ast.BinOp(expression(name), sign, value))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method)) as call) if (
                name in writer.known and method.endswith("_")
            ):
                term = writer.call(call)
            case _:
                raise DeclinedError("a statement is not an elementwise assignment")
        # An in-place operation keeps its tensor's type.
        writer.known[name] = Term(term.code, writer.known[name].type, is_clamped=term.is_clamped)

    def _read_after(self, whole: list[ast.stmt], part: ast.expr | None) -> set[str]:
        call_site = self.call_site
        rest = replaced(self._later[len(whole) :], {part: "0"} if part else {})
        if rest and isinstance(rest[-1], ast.Return):
            return exposed(rest)
        ours = {*walk([call_site.statement, *call_site.later])}
        repeats = any(
            isinstance(outer, ast.For | ast.While) and call_site.call in ast.walk(outer) for outer in call_site.path
        )
        outside = [node for node in ast.walk(call_site.function) if isinstance(node, ast.Name) and node not in ours]
        return exposed(rest) | {
            variable.id for variable in outside if repeats or variable.lineno > call_site.statement.lineno
        }

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        chain, store, call_site = self._chain, self._store, self.call_site
        statement, result = self.flow.statement_of(store), patch.host_name("result")
        results = {name or result: term for name, term in chain.results.items()}
        keeps_own = results.get(self._name) == Term(self._first.code, self._own)
        new = statements("\n".join(chain.needs.lines))
        if keeps_own:
            new.append(statement)
        can_reuse_buffer, names = not keeps_own, {}
        mask = argument(store.call, 2, "mask")
        for name, term in results.items():
            assert term.type
            if name == self._name and keeps_own:
                continue
            if can_reuse_buffer and term.type == self._own:
                new.append(changed(statement, value=with_argument(store.call, 1, "value", expression(term.code))))
                can_reuse_buffer, names[name] = False, self._name
                continue
            names[name] = patch.host_name(f"fused_{name}") if name in chain.writer.known else name
            patch.import_torch()
            kind = "" if term.type == self._own else f", dtype={term.type.on_host}"
            patch.launch.insert_before(call_site.statement, f"{names[name]} = torch.empty_like({self._name}{kind})")
            pointer = patch.parameter(f"{name}_ptr", names[name], is_constant=False)
            masking = f", mask={ast.unparse(mask)}" if mask else ""
            new += statements(f"{self.language}store({pointer} + {chain.position.flat}, {term.code}{masking})")
        if moved := {name: buffer for name, buffer in names.items() if name not in (buffer, result)}:
            patch.launch.insert_after(call_site.statement, f"{', '.join(moved)} = {', '.join(moved.values())}")
        patch.fallback = [call_site.statement, *self._exits, *chain.whole]
        if chain.part:
            patch.fallback.append(self._later[len(chain.whole)])
            rest = replaced(patch.fallback[-1], {chain.part: names[result]})
            patch.launch.insert_after(call_site.statement, ast.unparse(rest))
        return self.with_parameters(replaced(self.body, {statement: new}), chain.needs, patch)

    def title(self, config: Config) -> str:
        return f"fuse {', '.join(self._chain.writer.steps)} into the store{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        steps, kept = len(self._chain.writer.steps), [name for name in self._chain.results if name]
        cost = "Registers for the operands, and their arithmetic, in a second kernel."
        if self._exits:
            cost += " A call that leaves early makes its test twice."
        return Reasoning(
            bad_relation=(
                f"{steps} operations each read and write all of `{self._name}`, {self._spec.stored_bytes} bytes, "
                "after the kernel has held it in registers."
            ),
            preconditions=[
                f"One store writes `{self._name}`, and every operand is known at the launch",
                "Autograd would record none of the operations",
                *(f"Later code reads `{name}`, so it is still written" for name in kept),
            ],
            changed_relation="Lifetime: the intermediates stay in registers, in fp32.",
            predicted_evidence=[FEWER_OPERATIONS],
            new_cost=cost,
        )


def _is_exit(statement: ast.stmt) -> TypeGuard[ast.If]:
    return (
        isinstance(statement, ast.If)
        and isinstance(statement.body[-1], ast.Return | ast.Raise)
        and not statement.orelse
    )


def _always_evaluated(node: ast.AST) -> list[ast.expr]:
    """The operations in the node that are evaluated whenever it is, the outermost first."""
    if isinstance(
        node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp
    ):
        return []
    inner = [operation for child in ast.iter_child_nodes(node) for operation in _always_evaluated(child)]
    return [node, *inner] if isinstance(node, ast.BinOp | ast.Call | ast.UnaryOp) else inner


def find(site_view: SiteView) -> Findings:
    outputs = [
        (instance, access)
        for instance in site_view.instances
        for access in instance.as_compiled[0].accesses
        if access.kind == "store"
    ]
    return viable(*(functools.partial(EpilogueFusion, site_view, *target) for target in outputs))
