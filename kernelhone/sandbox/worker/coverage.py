"""Which of some stretches of source a call runs: host code by tracing it, kernels by deciding their branches."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from . import internals, job

Position = tuple[int, int]
# A file, with a start and an end. Python 3.10 gives no columns, which shows as -1.
Span = tuple[str, Position, Position]


@functools.cache
def _kernel_node(path: str, name: str, line: int) -> ast.FunctionDef | None:
    with open(path, "rb") as stream:
        tree = ast.parse(stream.read())
    found = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and each.name == name]
    return min(found, key=lambda each: abs(each.lineno - line), default=None)


@functools.cache
def _decidable(kernel: ast.FunctionDef) -> dict[ast.expr, CodeType]:
    """The tests that need no more than a launch's own numbers."""
    nodes = list(ast.walk(kernel))
    assigned = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return {
        test: compile(ast.Expression(test), "<test>", "eval")
        for test in (each.test for each in nodes if isinstance(each, (ast.If, ast.IfExp)))
        if not any(isinstance(each, ast.Call) or getattr(each, "id", None) in assigned for each in ast.walk(test))
    }


def _decide(test: CodeType, names: dict[str, Any]) -> bool | None:
    try:
        outcome = eval(test, dict(names))
        return None if isinstance(outcome, torch.Tensor) else bool(outcome)
    except Exception:
        return None


def _live(node: ast.AST, outcomes: dict[ast.expr, bool | None]) -> Iterator[Position]:
    if isinstance(node, (ast.stmt, ast.expr)):
        yield node.lineno, node.col_offset
    children: list[Any] = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.If, ast.IfExp)) and (outcome := outcomes.get(node.test)) is not None:
        arm = node.body if outcome else node.orelse
        children = [node.test, *(arm if isinstance(arm, list) else [arm])]
    # A conditional expression begins where its first arm does, which must not count as that arm.
    for child in children:
        positions = _live(child, outcomes)
        if isinstance(child, ast.IfExp):
            next(positions)
        yield from positions


@functools.cache
def _live_spans(file: str, kernel: ast.FunctionDef, outcomes: tuple[bool | None, ...]) -> frozenset[Span]:
    return frozenset((file, each, each) for each in _live(kernel, dict(zip(_decidable(kernel), outcomes, strict=True))))


class Coverage:
    def __init__(self, watched: list[dict[str, Any]]) -> None:
        self._watched = watched
        # The largest value of each watched term, by its place.
        self.terms: dict[int, int] = {}
        self._files = {each["file"] for each in watched}
        self._instructions: set[tuple[CodeType, int, int]] = set()
        self._spans: set[Span] = set()

    def note_launch(self, launch: internals.Launch) -> None:
        code = launch.function.__code__
        if (file := job.relative(code.co_filename)) not in self._files:
            return
        if file and (node := _kernel_node(code.co_filename, code.co_name, code.co_firstlineno)):
            names = launch.function.__globals__ | launch.arguments()
            self._spans |= _live_spans(file, node, tuple(_decide(each, names) for each in _decidable(node).values()))
            self._evaluate(file, range(node.lineno, (node.end_lineno or 0) + 1), names)

    def _evaluate(self, file: str | None, lines: range, names: dict[str, Any]) -> None:
        for number, each in enumerate(self._watched):
            if each["term"] and each["file"] == file and each["start"][0] in lines:
                with contextlib.suppress(Exception):
                    if type(value := eval(each["term"], dict(names))) is int:
                        self.terms[number] = max(value, self.terms.get(number, value))

    def _enter(self, frame: FrameType, event: str, _: Any) -> Any:
        if job.relative(frame.f_code.co_filename) not in self._files:
            return None
        frame.f_trace_opcodes = True
        return self._step

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and any(each["term"] and each["start"][0] == frame.f_lineno for each in self._watched):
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
        """The places, among the watched, of those that ran."""
        spans = set(self._spans)
        for code, offset, line in self._instructions:
            file = job.relative(code.co_filename) or ""
            if not hasattr(code, "co_positions"):
                spans.add((file, (line, -1), (line, -1)))
            elif None not in (place := _positions(code)[offset // 2]):
                spans.add((file, (place[0], place[2]), (place[1], place[3])))

        def is_reached(stretch: dict[str, Any]) -> bool:
            low, high = tuple(stretch["start"]), tuple(stretch["end"])
            return any(
                low[0] <= start[0] <= high[0] if start[1] < 0 else low <= start and end <= high
                for file, start, end in spans
                if file == stretch["file"]
            )

        return [number for number, each in enumerate(self._watched) if is_reached(each)]


@functools.cache
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())
