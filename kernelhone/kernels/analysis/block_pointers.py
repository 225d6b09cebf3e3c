"""Rewrites a kernel's block pointers as tiles of plain pointers with masks, which the dataflow analysis follows."""

import ast
from dataclasses import dataclass
from typing import Any

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.source.ast_builders import (
    argument,
    assigned,
    changed,
    expression,
    fresh,
    operand,
    rebuilt,
    statements,
    times,
    walk,
)
from kernelhone.kernels.source.module import calls, last_name, loads

_AXIS_NAMES = {1: ["index"], 2: ["rows", "cols"]}
# An integer cannot be cast to fp8.
_PADDING = {"": "0.0", "zero": "0.0", "nan": "float('nan')"}


def _entries(call: ast.Call, position: int | None, name: str) -> list[ast.expr]:
    """The entries of a tuple that the call gives for a parameter."""
    match argument(call, position, name):
        case None:
            return []
        case ast.Tuple(entries) | ast.List(entries) if not any(isinstance(entry, ast.Starred) for entry in entries):
            return entries
        case ast.Constant(int()) as single:
            return [single]
    raise DeclinedError(f"`{name}` is not written out")


def _is_zero(node: ast.expr) -> bool:
    return ast.unparse(node) == "0"


@dataclass
class _Pointer:
    """One variable that holds a block pointer. `indices` names the variable with its indices on each axis."""

    name: str
    indices: list[str]
    shape: list[ast.expr]
    strides: list[ast.expr]
    # The axes on which an offset is ever anything but 0.
    shifted: set[int]

    def index(self, axis: int) -> str:
        return self.indices[axis] + ("" if len(self.indices) == 1 else ("[:, None]", "[None, :]")[axis])

    def made(self, call: ast.Call, language: str) -> list[str]:
        lines, terms = [], []
        for axis, (offset, size) in enumerate(
            zip(_entries(call, 3, "offsets"), _entries(call, 4, "block_shape"), strict=True)
        ):
            start = "" if _is_zero(offset) else f"{operand(offset)} + "
            lines.append(f"{self.indices[axis]} = {start}{language}arange(0, {ast.unparse(size)})")
            # A block pointer multiplies in 64 bits.
            widened = "" if ast.unparse(self.strides[axis]) == "1" else f".to({language}int64)"
            terms.append(times(self.index(axis) + widened, self.strides[axis]))
        base = argument(call, 0, "base")
        assert base
        return [*lines, f"{self.name} = {' + '.join([ast.unparse(base), *terms])}"]

    def advanced(self, call: ast.Call) -> list[str]:
        steps = {axis: step for axis, step in enumerate(_entries(call, 1, "offsets")) if not _is_zero(step)}
        distance = " + ".join(times(step, self.strides[axis]) for axis, step in steps.items()) or "0"
        return [
            f"{self.name} += {distance}",
            *(f"{self.indices[axis]} += {ast.unparse(step)}" for axis, step in steps.items()),
        ]

    def accessed(self, call: ast.Call) -> ast.Call:
        tests = []
        axes = {str(axis): axis for axis in range(len(self.indices))}
        checked = [ast.unparse(entry) for entry in _entries(call, None, "boundary_check")]
        option = getattr(argument(call, None, "padding_option") or ast.Constant(""), "value", None)
        require(axes.keys() >= {*checked} and option in _PADDING, "the checked axes or the padding are not written out")
        for axis in (axes[entry] for entry in checked):
            tests += [f"({self.index(axis)} >= 0)"] if axis in self.shifted else []
            tests.append(f"({self.index(axis)} < {operand(self.shape[axis])})")
        keywords = [keyword for keyword in call.keywords if keyword.arg not in ("boundary_check", "padding_option")]
        if tests:
            keywords.append(ast.keyword("mask", expression(" & ".join(tests))))
        if tests and last_name(call) == "load":
            keywords.append(ast.keyword("other", expression(_PADDING[str(option)])))
        return changed(call, keywords=keywords)


def _pointer(kernel: Kernel, name: str) -> _Pointer:
    """Declines unless the variable is only made, advanced, accessed and asked for its dtype, with one layout."""
    makes, advances, known_uses = list[ast.Call](), list[ast.Call](), 0
    for node in walk(kernel.node.body):
        match node:
            case ast.Assign([ast.Name(target)], ast.Call() as call) if target == name:
                is_advance = last_name(call) == "advance" and [*map(ast.unparse, call.args[:1])] == [name]
                require(is_advance or last_name(call) == "make_block_ptr", "the variable holds something else too")
                (advances if is_advance else makes).append(call)
                known_uses += 1 + is_advance
            case ast.Call(args=[ast.Name(first), *others]) if first == name and last_name(node) in ("load", "store"):
                known_uses += len(others) <= (last_name(node) == "store")
            case ast.Attribute(ast.Attribute(ast.Name(owner), "dtype"), "element_ty") if owner == name:
                known_uses += 1
    uses = sum(isinstance(node, ast.Name) and node.id == name for node in walk(kernel.node.body))
    require(makes and uses == known_uses, "the pointer is used in another way")
    layouts = [_entries(call, 1, "shape") + _entries(call, 2, "strides") for call in makes]
    require(len({str([*map(ast.dump, layout)]) for layout in layouts}) == 1, "the pointer has several layouts")
    # They are evaluated again at each access.
    is_steady = not calls(ast.Tuple(layouts[0]), "load") and not loads(ast.Tuple(layouts[0])) & _changing(
        kernel, makes[0]
    )
    require(is_steady and (rank := len(layouts[0]) // 2) in _AXIS_NAMES, "the layout may change, or has many axes")
    offsets = [_entries(call, 3, "offsets") for call in makes] + [_entries(call, 1, "offsets") for call in advances]
    blocks = [_entries(call, 4, "block_shape") for call in makes]
    require(all(len(given) == rank for given in [*offsets, *blocks]), "the offsets or the block are not written out")
    shifted = {axis for given in offsets for axis, offset in enumerate(given) if not _is_zero(offset)}
    indices = [fresh(f"{name}_{axis}", kernel.variables) for axis in _AXIS_NAMES[rank]]
    return _Pointer(name, indices, layouts[0][:rank], layouts[0][rank:], shifted)


def _changing(kernel: Kernel, made: ast.Call) -> set[str]:
    """The variables that may be assigned once the pointer has been made."""
    body = kernel.node.body
    first = next(position for position, statement in enumerate(body) if made in ast.walk(statement))
    return assigned(body[first:])


def with_plain_pointers(kernel: Kernel) -> Kernel:
    """The kernel without block pointers, or as it is if any of them cannot be rewritten."""
    made = {
        node.targets[0].id
        for node in walk(kernel.node.body)
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Name)
        and last_name(node.value) == "make_block_ptr"
    }

    def lower(_: ast.AST, node: ast.AST) -> Any:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call() as call) if name in made:
                is_advance = last_name(call) == "advance"
                lines = pointers[name].advanced(call) if is_advance else pointers[name].made(call, kernel.language)
                return statements("\n".join(lines))
            case ast.Call(args=[ast.Name(name), *_]) if name in made and last_name(node) in ("load", "store"):
                return pointers[name].accessed(node)
        return node

    try:
        pointers = {name: _pointer(kernel, name) for name in made}
        return kernel.with_body(rebuilt(kernel.node.body, lower)) if made else kernel
    except DeclinedError:
        return kernel
