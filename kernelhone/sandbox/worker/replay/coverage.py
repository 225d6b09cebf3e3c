"""Finds which watched stretches of source a call runs. Host code is traced, and a kernel's branches are decided."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from .. import job
from ..triton_compat import branch_decisions, launch_hook

Position = tuple[int, int]
# A file, with a start and an end. Python 3.10 gives no columns, which shows as -1.
Span = tuple[str, Position, Position]


@functools.cache
def _kernel_node(path: str, name: str, line: int) -> ast.FunctionDef | None:
    with open(path, "rb") as stream:
        tree = ast.parse(stream.read())
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name]
    return min(found, key=lambda node: abs(node.lineno - line), default=None)


@functools.cache
def _decidable(kernel: ast.FunctionDef) -> list[CodeType | None]:
    """The compiled code of each `if` test that needs only a launch's own arguments, and None for the others."""
    assigned = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return [
        None
        if any(isinstance(node, ast.Call) or getattr(node, "id", None) in assigned for node in ast.walk(test))
        else compile(ast.Expression(test), "<test>", "eval")
        for test in branch_decisions.branch_tests(kernel)
    ]


def _decide(test: CodeType | None, names: dict[str, Any]) -> bool | None:
    if test is None:
        return None
    try:
        outcome = eval(test, dict(names))
        return None if isinstance(outcome, torch.Tensor) else bool(outcome)
    except Exception:
        return None


def _returns(node: ast.AST, outcomes: dict[ast.expr, bool | None]) -> bool:
    if isinstance(node, ast.If) and (outcome := outcomes.get(node.test)) is not None:
        return any(_returns(statement, outcomes) for statement in (node.body if outcome else node.orelse))
    return isinstance(node, ast.Return)


def _live(node: ast.AST, outcomes: dict[ast.expr, bool | None]) -> Iterator[Position]:
    """Yields the start of each statement and expression that can run, given how the tests are decided."""
    if isinstance(node, (ast.stmt, ast.expr)):
        yield node.lineno, node.col_offset
    parts = dict(ast.iter_fields(node))
    if isinstance(node, (ast.If, ast.IfExp)) and (outcome := outcomes.get(node.test)) is not None:
        del parts["orelse" if outcome else "body"]
    for part in parts.values():
        for child in (item for item in (part if isinstance(part, list) else [part]) if isinstance(item, ast.AST)):
            positions = _live(child, outcomes)
            # A conditional expression begins where its first arm does, which must not count as that arm.
            if isinstance(child, ast.IfExp):
                next(positions)
            yield from positions
            if _returns(child, outcomes):
                break


@functools.cache
def _live_spans(file: str, kernel: ast.FunctionDef, outcomes: branch_decisions.Outcomes) -> frozenset[Span]:
    by_test = dict(zip(branch_decisions.branch_tests(kernel), outcomes, strict=True))
    return frozenset((file, position, position) for position in _live(kernel, by_test))


class Coverage:
    def __init__(self, watched: list[dict[str, Any]], asks_compiler: bool = False) -> None:
        self._watched, self._asks_compiler = watched, asks_compiler
        self.is_watching = bool(watched)
        # The largest value of each watched term, by its index in `watched`.
        self.terms: dict[int, int] = {}
        self._files = {stretch["file"] for stretch in watched}
        self._term_lines = {stretch["start"][0] for stretch in watched if stretch["term"]}
        self._instructions: set[tuple[CodeType, int, int]] = set()
        self._spans: set[Span] = set()

    def note_launch(self, launch: launch_hook.PendingLaunch) -> None:
        if self._asks_compiler:
            self._note_compiled(launch)
        elif found := self._find(launch.function):
            file, node = found
            names = launch.function.__globals__ | launch.arguments()
            self._spans |= _live_spans(file, node, tuple(_decide(test, names) for test in _decidable(node)))
            self._evaluate(file, range(node.lineno, (node.end_lineno or 0) + 1), names)

    def _note_compiled(self, launch: launch_hook.PendingLaunch) -> None:
        # An autotuner's other configurations have probes of their own.
        with self.tracing(on=False):
            compiled = [] if launch.tuning else branch_decisions.decided_branches(launch)
        for function, outcomes in compiled:
            if found := self._find(function):
                self._spans |= _live_spans(*found, outcomes)

    def _find(self, function: Any) -> tuple[str, ast.FunctionDef] | None:
        code = function.__code__
        if not (file := job.relative(code.co_filename)) or file not in self._files:
            return None
        node = _kernel_node(code.co_filename, code.co_name, code.co_firstlineno)
        return (file, node) if node else None

    def _evaluate(self, file: str | None, lines: range, names: dict[str, Any]) -> None:
        for number, stretch in enumerate(self._watched if self._term_lines else ()):
            if stretch["term"] and stretch["file"] == file and stretch["start"][0] in lines:
                with contextlib.suppress(Exception):
                    if type(value := eval(stretch["term"], dict(names))) is int:
                        self.terms[number] = max(value, self.terms.get(number, value))

    def _enter(self, frame: FrameType, event: str, _: Any) -> Any:
        if job.relative(frame.f_code.co_filename) not in self._files:
            return None
        frame.f_trace_opcodes = True
        return self._step

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno in self._term_lines:
            line = range(frame.f_lineno, frame.f_lineno + 1)
            self._evaluate(job.relative(frame.f_code.co_filename), line, {**frame.f_globals, **frame.f_locals})
        if event in ("opcode", "line"):
            self._instructions.add((frame.f_code, frame.f_lasti, frame.f_lineno))
        return self._step

    @contextlib.contextmanager
    def tracing(self, on: bool = True) -> Iterator[None]:
        if not self._files:
            yield
            return
        previous = sys.gettrace()
        # Python 3.12 sends no opcode events unless some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(self._enter if on else None)
        try:
            # The trace function belongs to this thread, so the backward pass must run here.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            sys.settrace(previous)

    def reached(self) -> list[int]:
        """The indices of the watched stretches that ran."""
        spans = set(self._spans)
        for code, offset, line in self._instructions:
            file = job.relative(code.co_filename) or ""
            if not hasattr(code, "co_positions"):
                spans.add((file, (line, -1), (line, -1)))
            elif None not in (position := _positions(code)[offset // 2]):
                first_line, last_line, first_column, last_column = position
                spans.add((file, (first_line, first_column), (last_line, last_column)))

        by_line: dict[tuple[str, int], list[Span]] = {}
        for span in spans:
            by_line.setdefault((span[0], span[1][0]), []).append(span)

        def is_reached(stretch: dict[str, Any]) -> bool:
            low, high = tuple(stretch["start"]), tuple(stretch["end"])
            near = (span for line in range(low[0], high[0] + 1) for span in by_line.get((stretch["file"], line), ()))
            return any(start[1] < 0 or (low <= start and end <= high) for _, start, end in near)

        return [number for number, stretch in enumerate(self._watched) if is_reached(stretch)]


@functools.cache
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())
