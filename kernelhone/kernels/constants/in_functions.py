"""The places in a host function that may hold a tunable number: its variables, and its thresholds."""

import ast
import re
from collections.abc import Collection, Iterator

from kernelhone.kernels.constants.places import Anchor, Constant, Expression, Variable, blocks_of, earliest
from kernelhone.kernels.source.ast_builders import bindings
from kernelhone.kernels.source.module import Function, is_text, last_name, loads, stores
from kernelhone.sandbox.protocol import Frame

# The words with which people name a number that divides up work.
DIVIDES_WORK = re.compile(r"(?i:block|blk|chunk|tile|split|warps|stages|group_?(size_?)?[mb]$)|^B[A-Z]{1,2}$")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
# Smaller numbers are compared with ranks, item sizes and the like.
_MIN_THRESHOLD = 16


def _first_reads(block: list[ast.stmt], name: str, is_bound: bool) -> Iterator[ast.stmt]:
    """In this block, and then in each one inside it, the first statement that reads the name after it is bound."""
    for statement in block:
        if is_bound and name in loads(statement) and not is_text(statement):
            yield statement
            break
        is_bound |= name in stores(statement)
    for statement in block:
        for inner in blocks_of(statement) if not isinstance(statement, Function) else ():
            yield from _first_reads(inner, name, is_bound=False)


def _is_chosen_from_literals(value: ast.expr) -> bool:
    if isinstance(value, ast.IfExp):
        return all(map(_is_chosen_from_literals, (value.body, value.orelse)))
    return isinstance(value, ast.Constant)


def _assigned(function: Function, name: str) -> list[ast.expr]:
    return [value for node in ast.walk(function) for target, value in bindings(node) if name in stores(target)]


def variables(function: Function, frame: Frame, passed: Collection[str]) -> Iterator[Variable | Expression]:
    """The function's variables that have such a name, or that are `passed` to a kernel as a block size.

    Its own variables come first, then its parameters and the module's constants, then entries of dictionaries.
    """
    file, parameters = frame.function.file, {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    named = [
        name for name, value in frame.integers.items() if value > 0 and (DIVIDES_WORK.search(name) or name in passed)
    ]
    own = stores(ast.Module(function.body, []))

    def anchors(name: str) -> list[Anchor]:
        is_given = name in parameters and name not in own
        return [Anchor(function, statement) for statement in _first_reads(function.body, name, is_given)]

    for name in sorted(named, key=lambda name: name not in own):
        value, assigned = frame.integers[name], _assigned(function, name)
        if name not in own | parameters:
            uses = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == name]
            if uses := [node for node in uses if node.lineno >= function.body[0].lineno]:
                yield Expression(name, value, file, Anchor(function, earliest(function.body, [*uses])), (*uses,))
        elif not (_counts_parts(assigned, named) or any(map(_reads_a_size, assigned))):
            is_computed = name in own and not (assigned and all(map(_is_chosen_from_literals, assigned)))
            taken = [option for option in assigned if isinstance(option, ast.Constant) and option.value == value]
            literal = taken[0] if len(taken) == 1 and not is_computed else None
            yield from (Variable(name, value, file, anchor, "", literal, is_computed) for anchor in anchors(name))
    for dictionary in frame.dictionaries.keys() & (own | parameters):
        for name, value in frame.dictionaries[dictionary].items():
            if value > 0 and DIVIDES_WORK.search(name):
                yield from (Variable(name, value, file, anchor, dictionary) for anchor in anchors(dictionary))


def _reads_a_size(value: ast.expr) -> bool:
    """Whether the value is a tensor's own size, or several of them."""
    match value:
        case ast.Tuple(parts):
            return any(map(_reads_a_size, parts))
        case ast.Subscript(inner) | ast.Starred(inner):
            return _reads_a_size(inner)
    return last_name(value) in ("shape", "size", "numel", "stride", "len") and not isinstance(value, ast.Name)


def _counts_parts(assigned: list[ast.expr], named: Collection[str]) -> bool:
    """Whether a variable is a size divided by another tunable number, as a number of chunks is."""
    match assigned:
        case [ast.Call(ast.Attribute(_, "cdiv") | ast.Name("cdiv"), [_, part]) | ast.BinOp(_, ast.FloorDiv(), part)]:
            return not loads(part).isdisjoint(named)
    return False


def thresholds(function: Function, frame: Frame) -> Iterator[Constant]:
    """The limits with which the function's branches compare a size."""
    tests = [node.test for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp)]
    for node in (node for test in tests for node in ast.walk(test)):
        match node:
            case ast.Compare(ast.Name(size), [relation], [ast.Constant() | ast.Name() as written]):
                limit = written.value if isinstance(written, ast.Constant) else None
                if isinstance(written, ast.Name) and written.id.isupper() and written.id not in stores(function):
                    limit = frame.integers.get(written.id)
                value = frame.integers.get(size, 0)
                if isinstance(relation, _ORDERINGS) and type(limit) is int and min(limit, value) >= _MIN_THRESHOLD:
                    is_below = value < limit or (value == limit and isinstance(relation, ast.LtE | ast.Gt))
                    crossing = 1 << (value - 1).bit_length() - 1 if is_below else 1 << value.bit_length()
                    anchor = Anchor(function, earliest(function.body, [written]))
                    place = Expression(f"{size}_limit", limit, frame.function.file, anchor, (written,))
                    yield Constant(place.name, (place,), changes_the_sequence=True, crossing=crossing)
