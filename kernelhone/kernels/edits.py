"""Edits to one file, made through LibCST so that comments, formatting, encoding and line ends are kept.

The analysis reads `ast` nodes, so an edit names its place by one; it is matched to LibCST's node by position.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from kernelhone.kernels.source import SourceFile

_Position = tuple[int, int]
_LEAST_WIDTH = 88
_CALL_STATEMENT = matchers.Expr(matchers.Call())


@functools.lru_cache(maxsize=8)
def _parse(content: bytes) -> tuple[cst.Module, Mapping[cst.CSTNode, CodeRange], list[str]]:
    wrapper = MetadataWrapper(cst.parse_module(content), unsafe_skip_copy=True)
    lines = wrapper.module.code.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return wrapper.module, wrapper.resolve(PositionProvider), lines


class Edits:
    def __init__(self, source: SourceFile) -> None:
        self._module, self._positions, self._lines = _parse(source.content)
        self._indent = self._module.default_indent
        self._changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self._before: dict[cst.CSTNode, list[str]] = defaultdict(list)

    def text(self, node: ast.expr) -> str:
        """The expression as its author wrote it."""
        return self._module.code_for_node(self._expression(node))

    def operand(self, node: ast.expr) -> str:
        """The same, safe to put inside another expression."""
        loose = isinstance(node, ast.IfExp | ast.Lambda | ast.BoolOp) and not self._expression(node).lpar
        return f"({self.text(node)})" if loose else self.text(node)

    def replace(self, node: ast.expr, code: str) -> None:
        self._changes[self._expression(node)].append(lambda _: cst.parse_expression(code))

    def insert_before(self, statement: ast.stmt, code: str) -> None:
        """`code` is indented with four spaces, and takes the file's own indentation."""
        self._before[self._find(statement, cst.BaseStatement)].append(code)

    def add_argument(self, call: ast.Call, name: str, code: str) -> None:
        template = cst.ensure_type(cst.parse_expression(f"f({name}={code})"), cst.Call).args[0]

        def add(node: cst.Call) -> cst.Call:
            place = next((index for index, each in enumerate(node.args) if each.star == "**"), len(node.args))
            return node.with_changes(args=_inserted(node.args, place, template, self._indent))

        self._changes[self._expression(call)].append(add)

    def add_parameter(self, function: ast.FunctionDef, code: str) -> None:
        template = cst.ensure_type(cst.parse_statement(f"def f({code}): pass"), cst.FunctionDef).params.params[0]
        self._changes[self._find(function, cst.FunctionDef)].append(
            lambda node: node.with_deep_changes(
                node.params, params=_inserted(node.params.params, None, template, self._indent)
            )
        )

    def add_element(self, sequence: ast.List | ast.Tuple, code: str) -> None:
        def add(node: cst.List | cst.Tuple) -> Any:
            elements = _inserted(node.elements, None, cst.Element(cst.parse_expression(code)), self._indent)
            if isinstance(node, cst.Tuple) and len(elements) == 2 and "\n" not in self._module.code_for_node(node):
                elements[-1] = elements[-1].with_changes(comma=cst.MaybeSentinel.DEFAULT)
            return node.with_changes(elements=elements)

        self._changes[self._expression(sequence)].append(add)

    def apply(self) -> bytes:
        edited = self._module.visit(_Apply(self._changes, self._before, self._positions))
        return _wrap_long_calls(edited, self._lines).bytes

    def _expression(self, node: ast.expr) -> cst.BaseExpression:
        found: cst.BaseExpression = self._find(node, cst.BaseExpression)
        return found

    def _find(self, node: ast.expr | ast.stmt, kind: Any) -> Any:
        """The widest LibCST node inside the span: the two libraries differ over whether parentheses belong to it."""
        start, end = (
            self._place(node.lineno, node.col_offset),
            self._place(node.end_lineno or 0, node.end_col_offset or 0),
        )
        spans = [
            (((span.start.line, span.start.column), (-span.end.line, -span.end.column)), each)
            for each, span in self._positions.items()
            if span.start.line >= node.lineno and span.end.line <= end[0] and isinstance(each, kind)
        ]
        if isinstance(node, ast.stmt):
            return min(spans, key=lambda entry: entry[0])[1]
        inside = [(key, each) for key, each in spans if key[0] >= start and (-key[1][0], -key[1][1]) <= end]
        named = [entry for entry in inside if type(entry[1]).__name__ == type(node).__name__]
        return min(named or inside, key=lambda entry: entry[0])[1]

    def _place(self, line: int, byte_column: int) -> _Position:
        return line, len(self._lines[line - 1].encode()[:byte_column].decode())


def _inserted(items: Sequence[Any], place: int | None, new: Any, indent: str) -> list[Any]:
    """Separated from its neighbours as they are from each other: on one line, or one to a line."""
    place = len(items) if place is None else place
    separator = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    if len(items) > 1 and isinstance(model := items[max(0, min(place, len(items) - 1) - 1)].comma, cst.Comma):
        separator = _without_comment(model)
    if place < len(items) or not items:
        return [*items[:place], new.with_changes(comma=separator) if items else new, *items[place:]]
    last = items[-1]
    gap = next((name for name in ("whitespace_after_arg", "whitespace_after_param") if hasattr(last, name)), None)
    if gap:
        new, last = new.with_changes(**{gap: getattr(last, gap)}), last.with_changes(**{gap: cst.SimpleWhitespace("")})
    if isinstance(last.comma, cst.Comma):
        new, ending = new.with_changes(comma=_without_comment(last.comma)), last.comma.whitespace_after
        if isinstance(ending, cst.ParenthesizedWhitespace):
            # The last item's comment stays on its line.
            wrapped = separator.whitespace_after
            if not isinstance(wrapped, cst.ParenthesizedWhitespace):
                # Several items share a line. The closing bracket's indent is not theirs.
                wrapped = ending.with_changes(last_line=cst.SimpleWhitespace(ending.last_line.value + indent))
            separator = separator.with_changes(
                whitespace_after=wrapped.with_changes(first_line=ending.first_line, empty_lines=ending.empty_lines)
            )
    return [*items[:-1], last.with_changes(comma=separator), new]


def _without_comment(comma: cst.Comma) -> cst.Comma:
    if not isinstance(space := comma.whitespace_after, cst.ParenthesizedWhitespace):
        return comma
    return comma.with_changes(whitespace_after=space.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=()))


def _wrap_long_calls(module: cst.Module, original: list[str]) -> cst.Module:
    """A call that an edit made longer than any line of the file is wrapped, as a formatter would wrap it."""
    width = max(_LEAST_WIDTH, *map(len, original))
    long_lines = {line.strip(): line for line in module.code.splitlines() if len(line) > width}
    for node in matchers.findall(module, _CALL_STATEMENT) if long_lines else []:
        call = cst.ensure_type(cst.ensure_type(node, cst.Expr).value, cst.Call)
        if call.args and (line := long_lines.get(module.code_for_node(call))):
            opened = cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(module.default_indent))
            closed, (*rest, last) = cst.ParenthesizedWhitespace(indent=True), call.args
            if len(line) - len(module.code_for_node(call.func)) - 2 + len(module.default_indent) <= width:
                last = last.with_changes(whitespace_after_arg=closed)
            else:
                rest = [each.with_changes(comma=cst.Comma(whitespace_after=opened)) for each in rest]
                last = last.with_changes(comma=cst.Comma(whitespace_after=closed))
            wrapped = call.with_changes(whitespace_before_args=opened, args=[*rest, last])
            return _wrap_long_calls(cst.ensure_type(module.deep_replace(call, wrapped), cst.Module), original)
    return module


class _Apply(cst.CSTTransformer):
    def __init__(
        self,
        changes: Mapping[cst.CSTNode, list[Callable[[Any], Any]]],
        before: Mapping[cst.CSTNode, list[str]],
        positions: Mapping[cst.CSTNode, CodeRange],
    ) -> None:
        super().__init__()
        self._changes, self._before, self._positions = changes, before, positions
        self._lines = [positions[node].start.line for node in [*changes, *before]]

    def on_visit(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.FunctionDef | cst.ClassDef):
            return True
        first = self._positions[node.decorators[0] if node.decorators else node].start.line
        return any(first <= line <= self._positions[node].end.line for line in self._lines)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self._changes.get(original_node, []):
            updated_node = change(updated_node)
        if original_node not in self._before:
            return updated_node
        statements = [each for code in self._before[original_node] for each in cst.parse_module(code + "\n").body]
        return cst.FlattenSentinel([*statements, updated_node])
