"""Edits to one file, made through LibCST so that comments, formatting, encoding and line ends are kept.

The analysis reads `ast` nodes, so an edit names its target by one, which is matched to LibCST's node by position.
"""

import ast
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from kernelhone.errors import DeclinedError
from kernelhone.kernels.source.ast_builders import is_written, walk
from kernelhone.kernels.source.formatting import DoubleQuotes, Printer, inserted, written
from kernelhone.kernels.source.module import SourceFile

_Position = tuple[int, int]
_Nodes = dict[int, list[cst.CSTNode]]
_TWO_BLANK_LINES = [cst.EmptyLine(indent=False)] * 2
_TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


@functools.lru_cache(maxsize=8)
def _parse(content: bytes) -> tuple[cst.Module, Mapping[cst.CSTNode, CodeRange], _Nodes, Printer]:
    wrapper = MetadataWrapper(cst.parse_module(content), unsafe_skip_copy=True)
    positions, by_line = wrapper.resolve(PositionProvider), defaultdict(list)
    for node, span in positions.items():
        by_line[span.start.line].append(node)
    return wrapper.module, positions, by_line, Printer(wrapper.module)


def _without_blank_lines(block: Sequence[Any], moved: Any) -> list[Any]:
    """The block without empty lines, and without the comments that now stand before the whole branch."""
    return [
        statement.with_changes(
            leading_lines=[
                line
                for line in statement.leading_lines
                if line.comment and not any(map(line.deep_equals, moved.leading_lines))
            ]
        )
        for statement in block
    ]


def _body_of(compound: Any) -> Any:
    """The statements of its block. The first takes over the comments before it."""
    if isinstance(compound.body, cst.SimpleStatementSuite):
        raise DeclinedError("a block stands on the line of its header")
    first, *rest = compound.body.body
    first = first.with_changes(leading_lines=[*compound.leading_lines, *first.leading_lines])
    return cst.FlattenSentinel([first, *rest]) if rest else first


class Edits:
    def __init__(self, source: SourceFile) -> None:
        self._module, self._positions, self._by_line, self._printer = _parse(source.content)
        self._indent = self._module.default_indent
        self._changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self._before: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._after: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._quotes_double = source.content.count(b"'") <= source.content.count(b'"')

    def __bool__(self) -> bool:
        return bool(self._changes or self._before or self._after)

    def text(self, node: ast.expr) -> str:
        """The expression as its author wrote it."""
        return (
            ast.unparse(node)
            if not is_written(node) or self._bare_tuple(node)
            else self._module.code_for_node(self._expression(node))
        )

    def operand(self, node: ast.expr) -> str:
        """The expression as its author wrote it, in parentheses if it needs them inside another expression."""
        needs_parentheses = isinstance(node, ast.IfExp | ast.Lambda | ast.BoolOp) and not self._expression(node).lpar
        return f"({self.text(node)})" if needs_parentheses else self.text(node)

    def replace(self, node: ast.expr, code: str) -> None:
        self._change(node, lambda _: self._styled(cst.parse_expression(code)))

    def insert_before(self, statement: ast.stmt, code: str) -> None:
        """Inserts code, which is indented with four spaces and takes the file's own indentation."""
        self._before[self._statement(statement)] += self._statements(code)

    def insert_after(self, statement: ast.stmt, code: str) -> None:
        self._after[self._statement(statement)] += self._statements(code)

    def remove(self, statement: ast.stmt) -> None:
        self._changes[self._statement(statement)].append(lambda _: cst.RemoveFromParent())

    def branch(self, statement: ast.stmt, test: str, other: "Edits", fallback: Sequence[ast.stmt] = ()) -> None:
        """Wraps the statement in an `if`.

        Where the test holds, the statement runs as the `other` edits leave it. Elsewhere the old statement runs, or
        `fallback` if that is given.
        """
        edited, condition = other.edited(statement), self._styled(cst.parse_expression(test))
        new = edited.nodes if isinstance(edited, cst.FlattenSentinel) else [edited]

        def choose(old: Any) -> cst.If:
            rest = [old if kept is statement else self._statement(kept) for kept in fallback]
            arms = [cst.IndentedBlock(_without_blank_lines(arm, old)) for arm in (new, rest or [old])]
            return cst.If(condition, arms[0], cst.Else(arms[1]), leading_lines=old.leading_lines)

        self._changes[self._statement(statement)].append(choose)

    def nest(self, statement: ast.stmt, header: str) -> None:
        """Makes the statement the body of a new `if` or `for`."""
        (outer,) = self._statements(f"{header}: pass")

        def nested(old: Any) -> Any:
            body = cst.IndentedBlock([old.with_changes(leading_lines=())])
            return outer.with_changes(body=body, leading_lines=old.leading_lines)

        self._changes[self._statement(statement)].append(nested)

    def unnest(self, statement: ast.For | ast.If) -> None:
        """Replaces a loop or a branch with its body."""
        self._changes[self._statement(statement)].append(_body_of)

    def edited(self, statement: ast.stmt) -> Any:
        return self._statement(statement).visit(_Apply(self))

    def define(self, function: "str | cst.FunctionDef", beside: ast.stmt, before: bool = False) -> None:
        """Adds a function, or another statement that needs blank lines around it, at the top level of the module."""
        node = self._statements(function)[0] if isinstance(function, str) else function
        (self._before if before else self._after)[self._statement(beside)].append(
            node.with_changes(leading_lines=_TWO_BLANK_LINES)
        )

    def rename(self, function: ast.FunctionDef, name: str) -> None:
        self._changes[self._statement(function)].append(lambda node: node.with_changes(name=cst.Name(name)))

    def replace_body(self, function: ast.FunctionDef, body: list[ast.stmt], docstring: str = "") -> None:
        """Gives a function a new body.

        A statement that comes from an old one keeps its comments, and if it is unchanged, its layout.
        """
        originals = {}
        for node in walk(function.body):
            if isinstance(node, ast.stmt):
                with contextlib.suppress(DeclinedError):
                    originals[node.lineno] = (ast.dump(node), self._statement(node))
        block = written(body, originals, self._styled)
        if docstring:
            block = block.with_changes(body=[*self._statements(f'"""{docstring}"""'), *block.body])
        self._changes[self._statement(function)].append(lambda node: node.with_changes(body=block))

    def add_argument(self, call: ast.Call, name: str | None, code: str) -> None:
        """Adds a keyword argument to a call. If `name` is None, `code` is a dictionary to unpack."""
        template = self._styled(cst.parse_expression(f"f({name}={code})" if name else f"f(**{code})")).args[0]

        def add(node: cst.Call) -> cst.Call:
            unpacked = (index for index, argument in enumerate(node.args) if name and argument.star == "**")
            position = next(unpacked, len(node.args))
            return node.with_changes(args=inserted(node.args, position, template, self._indent))

        self._changes[self._expression(call)].append(add)

    def add_parameter(self, function: ast.FunctionDef, code: str) -> None:
        template = self._statements(f"def f({code}): pass")[0].params.params[0]

        def add(node: cst.FunctionDef) -> cst.FunctionDef:
            longer = inserted(node.params.params, None, template, self._indent)
            return node.with_changes(params=node.params.with_changes(params=longer))

        self._changes[self._statement(function)].append(add)

    def remove_annotation(self, function: ast.FunctionDef, name: str) -> None:
        def bare(parameter: cst.Param) -> cst.Param:
            if parameter.name.value != name:
                return parameter
            return parameter.with_changes(annotation=None, equal=_TIGHT_EQUAL if parameter.default else parameter.equal)

        def remove(node: cst.FunctionDef) -> cst.FunctionDef:
            return node.with_changes(params=node.params.with_changes(params=list(map(bare, node.params.params))))

        self._changes[self._statement(function)].append(remove)

    def add_element(self, sequence: ast.List | ast.Tuple, code: str) -> None:
        def add(node: cst.List | cst.Tuple) -> Any:
            elements = inserted(
                node.elements, None, cst.Element(self._styled(cst.parse_expression(code))), self._indent
            )
            if isinstance(node, cst.Tuple) and len(elements) == 2 and "\n" not in self._module.code_for_node(node):
                elements[-1] = elements[-1].with_changes(comma=cst.MaybeSentinel.DEFAULT)
            return node.with_changes(elements=elements)

        self._change(sequence, add)

    def apply(self) -> bytes:
        return self._printer.printed(self._module.visit(_Apply(self)))

    def _change(self, node: ast.expr, change: Callable[[Any], Any]) -> None:
        def inside(old: Any) -> Any:
            given = old.slice[0].slice.value
            if len(old.slice) > 1 or isinstance(old.slice[0].comma, cst.Comma):
                given = cst.Tuple([cst.Element(element.slice.value, element.comma) for element in old.slice])
            return old.with_changes(slice=[cst.SubscriptElement(cst.Index(change(given)))])

        around = self._bare_tuple(node)
        self._changes[around or self._expression(node)].append(inside if around else change)

    def _bare_tuple(self, node: ast.expr) -> cst.Subscript | None:
        """The subscript around the tuple of `kernel[rows, tiles]`, since LibCST has no node for that tuple."""
        if not isinstance(node, ast.Tuple) or isinstance(first := self._expression(node), cst.Tuple):
            return None
        subscripts = (candidate for candidate in self._positions if isinstance(candidate, cst.Subscript))
        return next(
            (subscript for subscript in subscripts if getattr(subscript.slice[0].slice, "value", None) is first), None
        )

    def _styled(self, node: cst.CSTNode) -> Any:
        return node.visit(DoubleQuotes()) if self._quotes_double else node

    def _statements(self, code: str) -> list[Any]:
        module = self._styled(cst.parse_module(code + "\n"))
        # LibCST gives a comment before the first statement to the module.
        return [module.body[0].with_changes(leading_lines=module.header), *module.body[1:]]

    def _statement(self, node: ast.stmt) -> Any:
        found = self._find(node, cst.BaseStatement, cst.BaseSmallStatement)
        shares_a_line = isinstance(found, cst.SimpleStatementLine) and len(found.body) > 1
        is_inline_body = isinstance(found, cst.BaseSmallStatement)
        is_other_kind = hasattr(node, "body") == isinstance(found, cst.SimpleStatementLine)
        if shares_a_line or is_inline_body or is_other_kind:
            raise DeclinedError(f"line {node.lineno} holds more than one statement")
        return found

    def _expression(self, node: ast.expr) -> cst.BaseExpression:
        found: cst.BaseExpression = self._find(node, cst.BaseExpression)
        return found

    def _find(self, node: ast.expr | ast.stmt, *kinds: Any) -> Any:
        """The widest LibCST node inside the span: the two libraries differ over whether parentheses belong to it."""
        if not is_written(node):
            raise DeclinedError(f"`{ast.unparse(node)}` is not written out")
        start, end = (
            self._position(node.lineno, node.col_offset),
            self._position(node.end_lineno or 0, node.end_col_offset or 0),
        )
        spans = [
            (((span.start.line, span.start.column), (-span.end.line, -span.end.column)), candidate)
            for line in ([node.lineno] if isinstance(node, ast.stmt) else range(node.lineno, end[0] + 1))
            for candidate in self._by_line[line]
            if isinstance(candidate, kinds) and (span := self._positions[candidate]).end.line <= end[0]
        ]
        if isinstance(node, ast.stmt):
            return min(spans, key=lambda entry: (entry[0], isinstance(entry[1], cst.BaseSmallStatement)))[1]
        inside = [(key, candidate) for key, candidate in spans if key[0] >= start and (-key[1][0], -key[1][1]) <= end]
        named = [entry for entry in inside if type(entry[1]).__name__ == type(node).__name__]
        return min(named or inside, key=lambda entry: entry[0])[1]

    def _position(self, line: int, byte_column: int) -> _Position:
        return line, len(self._printer.lines[line - 1].encode()[:byte_column].decode())


class _Apply(cst.CSTTransformer):
    def __init__(self, edits: "Edits") -> None:
        super().__init__()
        self._changes, self._before, self._after = edits._changes, edits._before, edits._after
        self._positions = edits._positions
        self._lines = [self._positions[node].start.line for node in [*self._changes, *self._before, *self._after]]

    def on_visit(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.BaseStatement):
            return True
        first = self._positions[next(iter(getattr(node, "decorators", ())), node)].start.line
        return any(first <= line <= self._positions[node].end.line for line in self._lines)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self._changes.get(original_node, []):
            updated_node = change(updated_node)
        if original_node not in self._before and original_node not in self._after:
            return updated_node
        kept = [] if updated_node is cst.RemovalSentinel.REMOVE else [updated_node]
        return cst.FlattenSentinel([*self._before.get(original_node, []), *kept, *self._after.get(original_node, [])])
