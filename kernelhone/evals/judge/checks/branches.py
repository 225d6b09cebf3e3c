"""Finds the branches that a candidate adds or changes, and the thresholds that its code tests."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.probing.affected_arms import ArgumentFlow, changed_names
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.source.module import Function, SourceFile, calls, is_kernel, is_launch, last_name, loads, stores
from kernelhone.sandbox.protocol import SourceSpan

_FOLDED: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: lambda a, b: a << min(abs(b), 64),
    ast.Pow: lambda a, b: int(a ** min(abs(b), 64)),
}
_ABOUT_THE_DEVICE = re.compile(r"cuda|hip\b|device|capability", re.IGNORECASE)
_ABOUT_THE_GENERATION = re.compile(r"\.m(aj|in)or\b|get_device_capability")
# Without a GPU, kernels are compiled for this generation.
_OFFLINE_GENERATION = 9
_MAX_THRESHOLDS = 10
_INTEGER_LIMITS = {"int8": 1 << 7, "uint8": 1 << 8, "int16": 1 << 15, "uint16": 1 << 16}
# Every size is tried on both sides of a smaller block anyway.
_LARGE_BLOCK = 256
# The place of a threshold that no term is compared with.
_NOWHERE = SourceSpan(file="", start=(0, 0), end=(0, 0))
_CLAMPS = ("min", "max", "minimum", "maximum")
# The condition of a branch that is an exception handler.
_EXCEPT = "except"
# Past this, a block as wide as the row is slow to compile.
_MAX_OLD_THRESHOLD = 4096


@dataclass(frozen=True)
class Branch:
    """Code that only some calls run. A `fallback` is the old path under a new condition."""

    stretch: SourceSpan
    condition: str
    fallback: bool
    symbol: Symbol
    # The Triton function that contains the branch, which may lie inside the symbol.
    kernel: str | None
    # Whether its code and its test are the baseline's, and only the values that it works on may have changed.
    is_unedited: bool = False
    # Whether it is the arm that runs when the test holds.
    is_taken_if_true: bool = True

    def holds(self, other: "Branch") -> bool:
        ours, theirs = self.stretch, other.stretch
        return ours.file == theirs.file and ours.start <= theirs.start and theirs.end <= ours.end

    @property
    def is_about_the_device(self) -> bool:
        return bool(_ABOUT_THE_DEVICE.search(self.condition))

    def __str__(self) -> str:
        when = "on" if self.is_taken_if_true or self.condition == _EXCEPT else "unless"
        return f"the branch at {self.stretch.file}:{self.stretch.start[0]}, {when} `{self.condition}`"


@dataclass(frozen=True)
class Threshold:
    """A constant, and the term that the code compares with it. `stretch` locates that term in the source."""

    number: int
    stretch: SourceSpan
    is_new: bool


def _arms(node: ast.AST) -> Iterator[tuple[ast.expr | None, list[Any]]]:
    """Yields each arm of each conditional, with its test. The code after an early return counts as an arm too."""
    for child in ast.walk(node):
        if isinstance(child, ast.IfExp):
            yield from ((child.test, [arm]) for arm in (child.body, child.orelse))
        elif isinstance(child, ast.If):
            yield from ((child.test, arm) for arm in (child.body, child.orelse) if arm)
        elif isinstance(child, ast.ExceptHandler):
            yield None, child.body
        for block in (getattr(child, name, None) for name in ("body", "orelse")):
            for index, statement in enumerate(block[:-1] if isinstance(block, list) else []):
                if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return):
                    yield statement.test, block[index + 1 :]  # type: ignore[index]


def _constant_value(node: ast.AST, source: SourceFile, depth: int = 0) -> int | None:
    """The positive integer that a constant expression evaluates to, or None if it is not one."""
    if isinstance(node, ast.Constant):
        return int(node.value) if isinstance(node.value, int | float) and 1 <= node.value < 1e18 else None
    if isinstance(node, ast.Call) and last_name(node) == "constexpr" and node.args:
        return _constant_value(node.args[0], source, depth)
    if isinstance(node, ast.Name) and depth < 4:
        values = [getattr(statement, "value", None) for statement in source.symbols.get(node.id, [])]
        return _constant_value(values[-1], source, depth + 1) if values and values[-1] else None
    if isinstance(node, ast.BinOp) and type(node.op) in _FOLDED:
        left, right = (_constant_value(operand, source, depth) for operand in (node.left, node.right))
        return _FOLDED[type(node.op)](left, right) if left and right else None
    return None


def _stretch(file: str, first: Any, last: Any, term: str = "") -> SourceSpan:
    return SourceSpan(
        file=file, start=(first.lineno, first.col_offset), end=(last.end_lineno, last.end_col_offset), term=term
    )


def _branches(symbol: Symbol, function: Function, known: set[str], earlier: list[ast.AST]) -> Iterator[Branch]:
    """Yields the arms whose code or test is not among the `known` syntax, or whose values the edit may change."""
    kernels = (node for node in ast.walk(function) if isinstance(node, Function) and is_kernel(node))
    owners = {node: kernel.name for kernel in kernels for statement in kernel.body for node in ast.walk(statement)}
    conditionals = [node for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp)]
    first_arms = {node.body[0] if isinstance(node.body, list) else node.body for node in conditionals}
    for test, arm in _arms(function):
        is_new = any(ast.dump(statement) not in known for statement in arm)
        has_new_test = test is not None and ast.dump(test) not in known
        changed = changed_names(earlier, function, arm[0]) if earlier else set()
        is_affected = test is not None and any(changed & (loads(part) | stores(part)) for part in arm)
        if (is_new or has_new_test or is_affected) and not isinstance(arm[-1], ast.Raise | ast.Pass):
            does_work = isinstance(arm[0], ast.expr) or any(is_launch(node) for part in arm for node in ast.walk(part))
            yield Branch(
                _stretch(symbol.file, arm[0], arm[-1]),
                condition=ast.unparse(test) if test else _EXCEPT,
                fallback=has_new_test and not is_new and does_work,
                symbol=symbol,
                kernel=owners.get(arm[0]),
                is_unedited=not (is_new or has_new_test),
                is_taken_if_true=arm[0] in first_arms,
            )


def _thresholds(file: str, source: SourceFile, root: ast.AST, known: set[str] | None) -> Iterator[Threshold]:
    """Yields the thresholds that are not among the `known` syntax. If that is None, all count as old ones."""
    # Only a new division into blocks is of interest. The launches show the old ones.
    functions = _CLAMPS if known is None else (*_CLAMPS, "cdiv")
    for node in ast.walk(root):
        parts: list[ast.expr] = []
        if isinstance(node, ast.Compare):
            parts = [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            parts = [node.left, node.right]
        elif isinstance(node, ast.Call) and last_name(node) in functions:
            parts = node.args
        if not parts or ast.dump(node) in (known or ()):
            continue
        numbers = [_constant_value(part, source) for part in parts]
        terms = (part for part, number in zip(parts, numbers, strict=True) if number is None)
        for term in (part for part in terms if not _ABOUT_THE_GENERATION.search(ast.unparse(part))):
            stretch = _stretch(file, term, term, ast.unparse(term))
            yield from (Threshold(number, stretch, known is not None) for number in numbers if number and number > 1)


def _limits_of_types(function: Function, known: set[str]) -> Iterator[Threshold]:
    """Yields the limits that new code sets without a test: those of a narrow integer dtype, and of a fixed tile."""
    for node in (node for node in ast.walk(function) if ast.dump(node) not in known):
        if isinstance(node, ast.Attribute) and node.attr in _INTEGER_LIMITS:
            yield Threshold(_INTEGER_LIMITS[node.attr], _NOWHERE, True)
        elif isinstance(node, ast.Call) and last_name(node) == "arange" and len(node.args) == 2:
            end = getattr(node.args[1], "value", None)
            yield from [Threshold(end, _NOWHERE, True)] if isinstance(end, int) and end > 2 else []


def _may_be_a_mask(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Constant) else None
    # A power of two is a size.
    return isinstance(value, int | float) and 1e3 <= value < 1e6 and int(value).bit_count() > 1


class Additions:
    """The branches, thresholds and calls that a candidate adds to the code."""

    def __init__(self, case: GateInput) -> None:
        self._case = case
        self.branches: list[Branch] = []
        self.thresholds: list[Threshold] = []
        self._calls: list[ast.Call] = []
        self._comparisons: list[ast.Compare] = []
        # Whether it has a new constant that may stand for infinity, and that real values could pass.
        self.has_finite_mask = False
        for symbol in case.candidate.symbols:
            before, after = case.before[symbol.file], case.after[symbol.file]
            known = {
                ast.dump(child) for node in before.symbols.get(symbol.name, [before.tree]) for child in ast.walk(node)
            }
            for node in (
                definition for definition in after.symbols.get(symbol.name, []) if isinstance(definition, Function)
            ):
                self.branches += _branches(symbol, node, known, [*before.symbols.get(symbol.name, [])])
                self.thresholds += _thresholds(symbol.file, after, node, known)
                self.thresholds += _limits_of_types(node, known)
                self._comparisons += [
                    test for test in ast.walk(node) if isinstance(test, ast.Compare) and ast.dump(test) not in known
                ]
                self.has_finite_mask |= any(
                    ast.dump(part) not in known for part in filter(_may_be_a_mask, ast.walk(node))
                )
                self._calls += [call for call in calls(node) if ast.dump(call) not in known]
        self.thresholds = list(dict.fromkeys(self.thresholds))[:_MAX_THRESHOLDS]

    @functools.cached_property
    def _flow(self) -> ArgumentFlow:
        return ArgumentFlow(self._case.after, self._case.sites)

    def _runs_only_on_import(self, symbol: Symbol, function: Function) -> bool:
        """Whether only decorators and top-level statements call it, as they do a maker of autotune configurations."""
        code = self._case.after
        nodes = [node for user in code.users(symbol) for node in code[user.file].symbols[user.name]]
        bodies = [statement for node in nodes if isinstance(node, Function) for statement in node.body]
        is_called = any(calls(node, function.name) for node in nodes)
        runs_later = any(function.name in loads(part) or calls(part, function.name) for part in bodies)
        return is_called and not (runs_later or function.args.args)

    def is_beyond_probes(self, branch: Branch) -> bool:
        """Whether no call of the site on this machine could change the outcome of the branch's test."""
        function = self._case.after[branch.symbol.file].definition(branch.symbol.name)
        if not branch.kernel and isinstance(function, Function) and self._runs_only_on_import(branch.symbol, function):
            return True
        if not branch.is_unedited:
            return branch.is_about_the_device and not self._case.profile.device.can_time
        return branch.is_about_the_device or not self._flow.depends_on_arguments(branch.condition)

    def compared_with(self, name: str) -> list[float]:
        """The numbers that the new code compares a variable of that name with, in any case."""
        pairs = [
            pair for test in self._comparisons for pair in itertools.permutations([test.left, *test.comparators], 2)
        ]
        numbers = [getattr(other, "value", None) for term, other in pairs if last_name(term).lower() == name]
        return [number for number in dict.fromkeys(numbers) if isinstance(number, int | float)]

    def thresholds_of(self, site: Site, new_blocks: set[int]) -> list[Threshold]:
        """The new thresholds and large blocks, then the old thresholds of the site's host code and edited kernels.

        The old ones matter because a fault may lie on a path that the baseline already chooses by size.
        """
        code, old = self._case.after, list[Threshold]()
        for symbol in sorted(code.reach(site.entries), key=str):
            node = code[symbol.file].definition(symbol.name)
            if isinstance(node, Function) and (symbol in self._case.candidate.symbols or not is_kernel(node)):
                old += _thresholds(symbol.file, code[symbol.file], node, None)
        return (
            self.thresholds
            + [
                Threshold(block, _NOWHERE, True)
                for block in sorted(new_blocks)
                if _LARGE_BLOCK < block <= _MAX_OLD_THRESHOLD
            ]
            + [threshold for threshold in old if 4 < threshold.number <= _MAX_OLD_THRESHOLD][:_MAX_THRESHOLDS]
        )

    @property
    def other_generations(self) -> list[int]:
        """The GPU generations to pretend to have, so that both arms of a new test of the generation run."""
        code, own = self._case.after, self._case.profile.device.generation
        # The test may also be a launch's argument, on which the kernel branches.
        edited = [branch for branch in self.branches if not branch.is_unedited]
        texts = [branch.condition for branch in edited if branch.condition != _EXCEPT]
        texts += map(ast.unparse, self._calls if edited else [])
        named = set().union(*(loads(ast.parse(text)) for text in texts))
        called = {symbol for symbol in code.reach(self._case.candidate.symbols) if symbol.name in named}
        texts += [ast.unparse(node) for symbol in called for node in code[symbol.file].symbols.get(symbol.name, [])]
        if not any(map(_ABOUT_THE_GENERATION.search, texts)):
            return []
        return [own - 1] if own else [_OFFLINE_GENERATION]

    @property
    def stretches(self) -> list[SourceSpan]:
        return [branch.stretch for branch in self.branches]
