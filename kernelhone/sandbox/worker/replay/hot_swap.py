"""Switches a warm worker between variants of the source, by running only the definitions that differ.

This is for the tuner, whose results are proposals. The judge loads a candidate from a workspace of its own.
"""

from __future__ import annotations

import ast
import copy
import functools
import gc
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .. import job, loader

# A setter, the workspace's own value, and the variant's value.
Binding = tuple[Callable[[Any], None], Any, Any]
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")
_variants: dict[str, list[Binding]] = {}
_active: list[Binding] = []


def activate(folder: str | None) -> None:
    """Switches to the variant whose edited files are in `folder`. None returns to the workspace's own source."""
    global _active
    _undo(_active)
    _active = []
    if folder is None:
        return
    if folder not in _variants:
        _variants[folder] = _load(folder)
    _active = _apply(_variants[folder])


def _apply(bindings: list[Binding]) -> list[Binding]:
    for set_value, _, new in bindings:
        set_value(new)
    return bindings


def _undo(bindings: list[Binding]) -> None:
    for set_value, old, _ in reversed(bindings):
        set_value(old)


def _statements(path: str) -> dict[str, ast.stmt]:
    with open(path, "rb") as stream:
        return {ast.dump(statement): statement for statement in ast.parse(stream.read(), path).body}


_own_statements = functools.cache(_statements)


def _changed(path: str, file: str) -> list[ast.stmt]:
    known, changed = _own_statements(os.path.join(job.ROOTS[0], file)), list[ast.stmt]()
    for text, statement in _statements(path).items():
        if text not in known or _is_future(statement) or _decorates(statement, changed):
            changed.append(statement)
    return changed


def _decorates(statement: ast.stmt, changed: list[ast.stmt]) -> bool:
    """Whether the statement wraps a changed kernel, and so holds the old one.

    Examples are `tuned = triton.autotune(...)(kernel)` and `kernel = triton.jit(kernel)`.
    """
    if not isinstance(statement, ast.Assign):
        return False
    functions = {earlier.name: earlier for earlier in changed if isinstance(earlier, ast.FunctionDef)}
    assignments = [statement, *(earlier for earlier in changed if isinstance(earlier, ast.Assign))]
    jitted = {name for assignment in assignments for name in _wrapped(assignment, _is_jit)} & functions.keys()
    kernels = jitted | {name for name, function in functions.items() if function.decorator_list}
    return bool(kernels & _wrapped(statement, lambda wrap: isinstance(wrap, ast.Call) or _is_jit(wrap)))


def _is_jit(wrap: ast.expr) -> bool:
    return ast.unparse(getattr(wrap, "func", wrap)).rpartition(".")[2] == "jit"


def _wrapped(statement: ast.stmt, by: Callable[[ast.expr], bool]) -> set[str]:
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call) and by(node.func)]
    return {argument.id for call in calls for argument in call.args if isinstance(argument, ast.Name)}


def _load(folder: str) -> list[Binding]:
    job.ROOTS.append(folder)
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    changes = {path: _changed(path, os.path.relpath(path, folder)) for path in paths}
    # One file may import what another has just gained.
    paths.sort(
        key=lambda path: any(
            isinstance(statement, ast.ImportFrom) and not _is_future(statement) for statement in changes[path]
        )
    )
    steps = [(path, os.path.relpath(path, folder), changes[path]) for path in paths]
    with open(f"{folder}.json", "rb") as stream:
        for symbol in json.load(stream):
            edited = os.path.join(folder, symbol["file"])
            path = edited if edited in changes else os.path.join(job.ROOTS[0], symbol["file"])
            steps.append((path, symbol["file"], _defining(path, symbol["name"])))
    bindings: list[Binding] = []
    try:
        # Each step may build on the ones before it.
        for step in steps:
            bindings += _apply(_bindings(*step))
    finally:
        _undo(bindings)
    return bindings


def _defining(path: str, name: str) -> list[ast.stmt]:
    """The file's statements that bind the name."""

    def binds(statement: ast.AST) -> bool:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return statement.name == name
        if isinstance(statement, ast.Name):
            return statement.id == name and isinstance(statement.ctx, ast.Store)
        return any(map(binds, ast.iter_child_nodes(statement)))

    statements = _statements(path).values()
    return [statement for statement in statements if binds(statement) or _is_future(statement)]


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _plain_function(statement: ast.stmt, file: str, namespace: dict[str, Any]) -> Any:
    """The function that the statement would define anew, if its decorators stay and have only wrapped it in others."""
    own = _own_statements(os.path.join(job.ROOTS[0], file)).values()
    if not isinstance(statement, ast.FunctionDef):
        return None
    earlier = [other for other in own if isinstance(other, ast.FunctionDef) and other.name == statement.name]
    if [[*map(ast.dump, other.decorator_list)] for other in earlier] != [[*map(ast.dump, statement.decorator_list)]]:
        return None
    found = namespace.get(statement.name)
    if hasattr(found, "_init_fn"):
        # A custom operator that is defined again replaces the old one for good, in torch's own table.
        functions = (held for held in gc.get_referrers(namespace) if isinstance(held, types.FunctionType))
        namesakes = (function for function in functions if function.__qualname__ == statement.name)
        found = next((function for function in namesakes if not _is_a_variants(function)), None)
    while isinstance(found, types.FunctionType) and hasattr(found, "__wrapped__"):
        found = found.__wrapped__
    if not isinstance(found, types.FunctionType) or found.__closure__ or found.__globals__ is not namespace:
        return None
    return found if found.__code__.co_name == found.__qualname__ == statement.name else None


def _is_a_variants(function: types.FunctionType) -> bool:
    return any(job.below(function.__code__.co_filename, folder) for folder in job.ROOTS[1:])


def _undecorated(statement: Any) -> Any:
    bare = copy.copy(statement)
    bare.decorator_list = []
    return bare


def _bindings(path: str, file: str, changed: list[ast.stmt]) -> list[Binding]:
    namespace = vars(loader.module_for(file))
    before = dict(namespace)
    # A registry may hold a function, and refuse a second of its name. So the old one is given the new one's code.
    functions = {statement: found for statement in changed if (found := _plain_function(statement, file, namespace))}
    statements = [_undecorated(statement) if statement in functions else statement for statement in changed]
    try:
        exec(compile(ast.Module(statements, []), path, "exec", dont_inherit=True), namespace)
        recoded = [(old, namespace.pop(old.__code__.co_name)) for old in functions.values()]
        replaced = {id(old): namespace[name] for name, old in before.items() if namespace.get(name, old) is not old}
    finally:
        namespace.update(before)
    # Other modules hold the old kernel or class under their own names.
    namespaces = [namespace, *(vars(sys.modules[name]) for name in job.loaded_modules().values())]
    bindings: list[Binding] = [
        (functools.partial(setattr, old, attribute), getattr(old, attribute), getattr(new, attribute))
        for old, new in recoded
        for attribute in _FUNCTION_ATTRIBUTES
    ]
    return bindings + [
        (functools.partial(holder.__setitem__, name), old, replaced[id(old)])
        for holder in namespaces
        for name, old in holder.items()
        if id(old) in replaced
    ]
