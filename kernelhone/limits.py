"""How large and how deeply nested an input may be. Each check is quick, and runs before the costly work."""

import ast
import contextlib
import importlib.util
import io
import itertools
import re
import tokenize
import tomllib
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

MAX_PATCH_BYTES = 8 << 20
MAX_PATCH_FILES = 1000
MAX_PATCH_HUNKS = 10_000
MAX_PATH_DEPTH = 64
MAX_SOURCE_BYTES = 4 << 20
# Python's parser takes up to a kilobyte of memory for each token.
MAX_SOURCE_TOKENS = 500_000
# The rewrites and LibCST spend up to five of Python's 1,000 frames on each level.
MAX_SOURCE_DEPTH = 150
# Settings, a record, a skill, a model's reply, or the edits of one submission.
MAX_DOCUMENT_BYTES = 1 << 20
MAX_DOCUMENT_DEPTH = 32
MAX_DOCUMENT_VALUES = 100_000
MAX_FRONT_MATTER_BYTES = 64 << 10
MAX_REPLAY_BYTES = 16 << 20
MAX_EDITS = 200

_TOKEN = re.compile(rb"\w+|\S")
# tomllib needs memory by the square of the number of parts in a dotted key.
_DEEP_TOML_KEY = re.compile(
    rf"""(?:^|[{{,])[ \t\[]*+(?:(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DOCUMENT_DEPTH}}}""",
    re.MULTILINE,
)
_LITERALS = (ast.Constant, ast.JoinedStr)


class LimitError(ValueError):
    """An input is past a limit. Whoever reads the input adds its name."""


def check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        limit = f"{limit_bytes >> 20} MB" if limit_bytes >> 20 else f"{limit_bytes >> 10} KB"
        raise LimitError(f"it is larger than {limit}")


def read_bytes(file: Path, limit_bytes: int) -> bytes:
    """Reads a file up to a limit. It may be a pipe, whose size is not known beforehand."""
    with file.open("rb") as stream:
        content = stream.read(limit_bytes + 1)
    check_size(len(content), limit_bytes)
    return content


def _too_deep(limit: int) -> LimitError:
    return LimitError(f"it is nested more than {limit} levels deep")


@contextlib.contextmanager
def parsing(depth_limit: int = MAX_DOCUMENT_DEPTH) -> Iterator[None]:
    """Surrounds a recursive parser, which runs out of stack before the depth of its result can be measured."""
    try:
        yield
    # Python's own parser reports a full stack as a MemoryError.
    except (RecursionError, MemoryError):
        raise _too_deep(depth_limit) from None


def _check_levels(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    """Checks a tree's depth and size. A value counts each time it is reached, so YAML's aliases count in full."""
    level, room = [root], MAX_DOCUMENT_VALUES
    for _ in range(MAX_DOCUMENT_DEPTH + 1):
        level = list(itertools.islice((child for parent in level for child in children(parent)), room + 1))
        if not level:
            return
        if (room := room - len(level)) < 0:
            raise LimitError(f"it holds more than {MAX_DOCUMENT_VALUES:,} values")
    raise _too_deep(MAX_DOCUMENT_DEPTH)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def check_document(document: Any) -> None:
    """Checks the depth and size of a parsed JSON or TOML document."""
    _check_levels(document, _members)


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_TOML_KEY.search(text):
        raise _too_deep(MAX_DOCUMENT_DEPTH)
    with parsing():
        document = tomllib.loads(text)
    check_document(document)
    return document


def _yaml_children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def parse_front_matter(text: str) -> Any:
    check_size(len(text), MAX_FRONT_MATTER_BYTES)
    with parsing():
        _check_levels(yaml.compose(text, yaml.SafeLoader), _yaml_children)
        return yaml.safe_load(text)


def parse_statements(content: bytes) -> ast.Module:
    """Parses a file without the slow check of its depth, for a reader that looks into no expression."""
    check_size(len(content), MAX_SOURCE_BYTES)
    if len(content) > MAX_SOURCE_TOKENS and any(itertools.islice(_TOKEN.finditer(content), MAX_SOURCE_TOKENS, None)):
        raise LimitError(f"it holds more than {MAX_SOURCE_TOKENS:,} words and signs")
    with parsing(MAX_SOURCE_DEPTH), warnings.catch_warnings(action="ignore"):
        return ast.parse(content)


def parse_python(content: bytes) -> ast.Module:
    if any(map(_is_long_string, check_syntax_tree(tree := parse_statements(content)))):
        # LibCST never gets to see a file that cannot be decoded.
        with contextlib.suppress(UnicodeError, SyntaxError, tokenize.TokenError):
            _check_adjacent_strings(content)
    return tree


def check_source(file: str, content: bytes) -> None:
    """Checks a source file against the limits only. Whether it parses is for the judge to say."""
    check_size(len(content), MAX_SOURCE_BYTES)
    try:
        if file.endswith(".py"):
            parse_python(content)
    except LimitError:
        raise
    except (SyntaxError, ValueError):
        return


def check_syntax_tree(tree: ast.AST) -> list[ast.Constant | ast.JoinedStr]:
    """Checks a syntax tree's depth, and returns its literals. Each `elif`, and each operator of a chain, is a level.

    That includes `and` and `or`, which LibCST nests although `ast` does not.
    """
    pending, literals = [(tree, 0, 1)], []
    while pending:
        node, depth, line = pending.pop()
        line = getattr(node, "lineno", line)
        if depth > MAX_SOURCE_DEPTH:
            raise LimitError(f"{_too_deep(MAX_SOURCE_DEPTH)} at line {line}, counting each `elif` and each operator")
        if isinstance(node, _LITERALS):
            literals.append(node)
        step = len(node.values) - 1 if isinstance(node, ast.BoolOp) else 1
        pending += [(child, depth + step, line) for child in ast.iter_child_nodes(node)]
    return literals


def _is_long_string(node: ast.Constant | ast.JoinedStr) -> bool:
    return max((node.end_lineno or 0) - node.lineno, (node.end_col_offset or 0) - node.col_offset) >= MAX_SOURCE_DEPTH


def _check_adjacent_strings(content: bytes) -> None:
    """Limits a run of adjacent string literals, which LibCST nests although `ast` joins them into one."""
    count = 0
    for token in tokenize.generate_tokens(io.StringIO(importlib.util.decode_source(content)).readline):
        if token.type not in (tokenize.NL, tokenize.COMMENT):
            count = count + 1 if token.type == tokenize.STRING else 0
        if count > MAX_SOURCE_DEPTH:
            raise LimitError(f"it joins more than {MAX_SOURCE_DEPTH} string literals at line {token.start[0]}")
