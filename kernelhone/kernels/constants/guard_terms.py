"""The sizes that a guard around new values can test, from the variables that the functions were seen to hold."""

import ast
import math
from collections import defaultdict
from collections.abc import Collection

from kernelhone.kernels.constants.places import ConfigEntry, Place, earliest, is_settled
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, loads, stores
from kernelhone.sandbox.protocol import Frame, HostRun

_MAX_TENSORS = 2


def _may_be_none(function: Function) -> set[str]:
    """The names that the function compares with None, or that default to it."""
    given = function.args
    defaults = [*zip(reversed(given.args), reversed(given.defaults), strict=False)]
    defaults += [(name, value) for name, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value]
    found = {name.arg for name, value in defaults if ast.unparse(value) == "None"}
    for node in ast.walk(function):
        if isinstance(node, ast.Compare) and ast.unparse(node.comparators[-1]) == "None":
            found |= loads(node.left)
    return found


def _always_bound(block: list[ast.stmt], before: ast.stmt) -> set[str]:
    """The names that are bound on every path through the block to that statement."""
    found: set[str] = set()
    for statement in block:
        if statement is before:
            break
        if before in ast.walk(statement):
            inner = (getattr(statement, name, []) for name in ("body", "orelse"))
            return found.union(
                *(_always_bound(part, before) for part in inner if any(before in ast.walk(s) for s in part))
            )
        if isinstance(statement, ast.If):
            arms = [
                arm
                for arm in (statement.body, statement.orelse)
                if not (arm and isinstance(arm[-1], ast.Raise | ast.Return))
            ]
            found |= set.intersection(*(_always_bound(arm, before) for arm in arms)) if arms else set()
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            found |= stores(statement)
    return found


def _terms_in(function: Function, frame: Frame, statement: ast.stmt) -> dict[str, int]:
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    bound = (parameters | _always_bound(function.body, statement)) - _may_be_none(function)
    usable = {name for name in bound if is_settled(function, name, statement)}
    shapes = [tensor.shape for tensor in frame.tensors.values()]
    sizes = {size for shape in shapes for size in (*shape, math.prod(shape[:-1]), math.prod(shape))}
    # A helper that is given no tensor is given sizes.
    numbers = {
        name: value for name, value in frame.integers.items() if value in sizes or (not shapes and name in parameters)
    }
    terms = {name: value for name, value in numbers.items() if name in usable - {"_"} and "stride" not in name}
    tensors = [(name, tensor) for name, tensor in frame.tensors.items() if name in usable and tensor.shape]
    # The order must not depend on the sizes, or two calls would have different terms.
    for name, tensor in sorted(tensors, key=lambda pair: not pair[1].is_float)[:_MAX_TENSORS]:
        terms[f"{name}.shape[-1]"] = tensor.shape[-1]
        terms[f"{name}.shape[0]"] = tensor.shape[0]
        terms[f"{name}.numel()"] = tensor.elements
        terms[f"{name}.element_size()"] = tensor.item_bytes
    return terms


def guard_terms(code: Codebase, run: HostRun, changed: Collection[Place]) -> dict[str, int] | None:
    """The expressions that have one value at all the places, or None if the call does not run them all."""
    statements = defaultdict[tuple[str, Function], list[ast.AST]](list)
    for place in changed:
        if place.anchor:
            statements[place.file, place.anchor.function].append(place.anchor.statement)
    frames = {
        (frame.function.file, code[frame.function.file].function_at(frame.function.line)): frame for frame in run.frames
    }
    if not frames.keys() >= statements.keys():
        return None
    if not statements or any(not (place.anchor or isinstance(place, ConfigEntry)) for place in changed):
        return {}
    first, *others = (
        _terms_in(function, frames[file, function], earliest(function.body, anchors))
        for (file, function), anchors in statements.items()
    )
    return {term: value for term, value in first.items() if all(terms.get(term) == value for terms in others)}
