"""Puts text that someone else wrote into a source file: whole definitions by name, or one passage for another."""

import ast
import collections
import io
import textwrap
import tokenize
from typing import Any

from kernelhone.errors import DraftError
from kernelhone.evidence import Model
from kernelhone.kernels.source.module import (
    Function,
    SourceFile,
    all_statements,
    is_text,
    last_name,
    loads,
    parse,
    span,
    stores,
)

_METHOD_DECORATORS = {"staticmethod", "classmethod", "property"}
_Import = ast.Import | ast.ImportFrom
_USE_OLD = "Give the passage that changes as `old`"


class Edit(Model):
    """An edit of one file.

    If `old` is given, that passage becomes `new`. Otherwise `new` holds whole definitions and imports.
    """

    file: str
    old: str = ""
    new: str


def apply(edit: Edit, content: bytes) -> bytes:
    """The file's content after the edit. The file keeps its encoding and its line ends."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        text, new = content.decode(encoding), edit.new.replace("\r\n", "\n")
        line_end = "\r\n" if "\r\n" in text else "\n"
        text = text.replace("\r\n", "\n")
        text = _replace(text, edit.old.replace("\r\n", "\n"), new) if edit.old.strip() else _define(text, new)
        return text.replace("\n", line_end).encode(encoding)
    except SyntaxError as error:
        quote = f", at `{error.text.strip()}`" if error.text else ""
        raise DraftError(f"the code for {edit.file} does not parse: {error.msg}{quote}") from None
    except ValueError as error:
        raise DraftError(f"the edit to {edit.file} does not fit: {error}") from None


def _replace(text: str, old: str, new: str) -> str:
    if text.count(old) == 1:
        return text.replace(old, new)
    # A passage that occurs twice may still be one run of whole lines; and spaces at line ends are easily lost.
    lines, wanted = text.split("\n"), [line.rstrip() for line in old.strip("\n").split("\n")]
    bare = [line.rstrip() for line in lines]
    starts = [start for start in range(len(lines)) if bare[start : start + len(wanted)] == wanted]
    if len(starts) != 1:
        count = len(starts) or text.count(old)
        raise ValueError(f"the old text that begins `{wanted[0].strip()}` occurs {count} times, and must occur once")
    return "\n".join([*lines[: starts[0]], *new.strip("\n").splitlines(), *lines[starts[0] + len(wanted) :]])


def _text(lines: list[str], node: Any, with_comments: bool) -> list[str]:
    first = span(node).start - 1
    while with_comments and first and lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return [line.removeprefix(lines[node.lineno - 1][: node.col_offset]) for line in lines[first : node.end_lineno]]


def _indented(lines: list[str], indent: str) -> list[str]:
    return [indent + line if line else line for line in lines]


def _define(text: str, code: str) -> str:
    if not text.strip():
        return code.strip("\n") + "\n"
    code = textwrap.dedent(code)
    given, tree = code.split("\n"), parse(_utf8(code)).tree
    _check_each_is_given_once(tree.body)
    for statement in tree.body:
        _check_top_level(statement, parse(_utf8(text)), loads(tree))
    definitions = {_name(statement): statement for statement in tree.body if not _rebinds(statement)}
    # The last goes in first, so that a new definition finds the one that uses it already in position.
    for statement in reversed(tree.body):
        if _rebinds(statement) and _name(statement) in definitions:
            text = _put(text, given, definitions[_name(statement)], "")
        text = _put(text, given, statement, "")
    return text


def _bound(statement: Any) -> set[str]:
    """The names that a statement binds, without those of a comprehension in its value."""
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", statement)]
    return {name for target in targets for name in stores(target)}


def _name(statement: ast.AST) -> str:
    """The one name that a definition binds. It is empty for any other statement."""
    is_definition = isinstance(statement, Function | ast.ClassDef | ast.Assign | ast.AnnAssign)
    return min(names) if is_definition and len(names := _bound(statement)) == 1 else ""


def _rebinds(statement: ast.AST) -> bool:
    """Whether it is like `f = wrap(f)`, which follows the definition of `f` and cannot replace it."""
    return isinstance(statement, ast.Assign | ast.AnnAssign) and _name(statement) in loads(statement)


def _check_each_is_given_once(statements: list[ast.stmt]) -> None:
    given = [(_name(statement), _rebinds(statement)) for statement in statements if _name(statement)]
    if repeated := [name for (name, _), count in collections.Counter(given).items() if count > 1]:
        raise ValueError(f"it defines `{repeated[0]}` more than once. {_USE_OLD}")


def _check_top_level(statement: ast.stmt, source: SourceFile, used: set[str]) -> None:
    """Refuses a method or a nested function that comes alone, since nothing would call it at the top of the file."""
    if not isinstance(statement, Function):
        return
    is_method = bool(_METHOD_DECORATORS & set(map(last_name, statement.decorator_list)))
    if not is_method and (statement.name in source.symbols or statement.name in used):
        return
    owners = [
        f"`{outer.name}`"
        for outer in all_statements(source.tree)
        if isinstance(outer, Function | ast.ClassDef)
        and any(isinstance(inner, Function) and inner.name == statement.name for inner in outer.body)
    ]
    if owners or is_method:
        raise ValueError(
            f"`{statement.name}` belongs inside {' or '.join(owners) or 'a class'}. "
            "Give a method under its `class` line, and a nested function with the one around it"
        )


def _check_header(new: ast.ClassDef, old: ast.ClassDef) -> None:
    """A class may be given without its bases or decorators, but not with others."""
    for part in ("bases", "keywords", "decorator_list"):
        given, present = (list(map(ast.dump, getattr(node, part))) for node in (new, old))
        if given and given != present:
            raise ValueError(f"it changes the bases or decorators of `{new.name}`, and not only members. {_USE_OLD}")


def _replaced_by(statement: ast.stmt, peers: list[Any]) -> Any:
    """Of the statements that bind its name, the one whose place it takes, if any."""
    name, alike = _name(statement), [peer for peer in peers if _rebinds(peer) == _rebinds(statement)]
    if not alike or isinstance(alike[-1], _Import):
        return None
    if sum(not isinstance(peer, _Import) for peer in alike) > 1 or _name(alike[-1]) != name:
        raise ValueError(f"the file defines `{name}` more than once, or together with other names. {_USE_OLD}")
    return alike[-1]


def _utf8(text: str) -> bytes:
    """The text as bytes for the parser, without a declaration of an encoding that it no longer has."""
    head = text.split("\n", 2)
    return "\n".join([*("" if tokenize.cookie_re.match(line) else line for line in head[:2]), *head[2:]]).encode()


def _put(text: str, given: list[str], statement: ast.stmt, owner: str) -> str:
    """The text with one import or definition added or replaced. `owner` names the class of a member."""
    source, lines = parse(_utf8(text)), text.split("\n")
    if isinstance(statement, _Import):
        return _import(source, lines, ast.unparse(statement))
    if isinstance(statement, ast.Pass) or is_text(statement):
        return text
    if not (name := _name(statement)):
        raise ValueError(f"`{ast.unparse(statement).splitlines()[0]}` is not a definition or an import")
    parent = source.definition(owner) if owner else None
    peers: list[Any] = (
        [member for member in parent.body if name in _bound(member)]
        if parent
        else [peer for peer in source.symbols.get(name, []) if name in _bound(peer) or isinstance(peer, _Import)]
    )
    old = _replaced_by(statement, peers)
    if isinstance(statement, ast.ClassDef) and isinstance(old, ast.ClassDef) and not owner:
        _check_header(statement, old)
        _check_each_is_given_once(statement.body)
        # The members that are left out stay.
        for member in statement.body:
            text = _put(text, given, member, name)
        return text
    if old:
        new = _indented(_text(given, statement, False), lines[old.lineno - 1][: old.col_offset])
        return "\n".join([*lines[: span(old).start - 1], *new, *lines[old.end_lineno :]])
    new = _text(given, statement, True)
    if parent or (peers and _rebinds(statement)):
        last: Any = parent.body[-1] if parent else peers[-1]
        new = _indented(new, lines[last.lineno - 1][: last.col_offset])
        return "\n".join([*lines[: last.end_lineno], "", *new, *lines[last.end_lineno :]])
    return _insert(source, lines, new, name, loads(statement))


def _insert(source: SourceFile, lines: list[str], new: list[str], name: str, used: set[str]) -> str:
    """Inserts a new definition above its first user, and below the constants that it may need as it is defined."""
    body = source.tree.body
    needs = [
        statement
        for statement in body
        if not isinstance(statement, Function | ast.ClassDef) and stores(statement) & used
    ]
    after = body.index(needs[-1]) + 1 if needs else 0
    user = next((statement for statement in body[after:] if name in loads(statement)), None)
    if user is None:
        return "\n".join([*"\n".join(lines).rstrip("\n").split("\n"), "", "", *new, ""])
    position = user.end_lineno - len(_text(lines, user, True))  # type: ignore[operator]
    return "\n".join([*lines[:position], *new, "", "", *lines[position:]])


def _import(source: SourceFile, lines: list[str], statement: str) -> str:
    wanted = parse(statement.encode()).imports
    if all(set(targets) <= set(source.imports.get(name, [])) for name, targets in wanted.items()):
        return "\n".join(lines)
    position = 0
    for existing in source.tree.body:
        if isinstance(existing, Function | ast.ClassDef):
            break
        if isinstance(existing, _Import) or (not position and isinstance(existing, ast.Expr)):
            position = existing.end_lineno or 0
    return "\n".join([*lines[:position], statement, *lines[position:]])
