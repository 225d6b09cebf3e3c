"""Switches a warm worker between variants of the source, by running only the definitions that differ.

This is for the tuner, whose results are proposals. The judge loads a candidate from a workspace of its own.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
from typing import Any

from . import job, loader

Binding = tuple[dict[str, Any], str, Any, Any]
_variants: dict[str, list[Binding]] = {}
_active: list[Binding] = []


def activate(folder: str | None) -> None:
    """`folder` holds the variant's edited files. None returns to the workspace's own source."""
    global _active
    for namespace, name, old, _ in _active:
        namespace[name] = old
    _active = []
    if folder is None:
        return
    if folder not in _variants:
        _variants[folder] = _load(folder)
    _active = _variants[folder]
    for namespace, name, _, new in _active:
        namespace[name] = new


def _statements(path: str) -> dict[str, ast.stmt]:
    with open(path, "rb") as stream:
        return {ast.dump(each): each for each in ast.parse(stream.read(), path).body}


_own_statements = functools.cache(_statements)


def _changed(path: str, file: str) -> list[ast.stmt]:
    known = _own_statements(os.path.join(job.ROOTS[0], file))
    statements = _statements(path).items()
    return [each for text, each in statements if text not in known or getattr(each, "module", None) == "__future__"]


def _load(folder: str) -> list[Binding]:
    job.ROOTS.append(folder)
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    changes = {path: _changed(path, os.path.relpath(path, folder)) for path in paths}
    # One file may import what another has just gained.
    paths.sort(
        key=lambda path: any(isinstance(each, ast.ImportFrom) and each.module != "__future__" for each in changes[path])
    )
    return [binding for path in paths for binding in _bindings(path, os.path.relpath(path, folder), changes[path])]


def _bindings(path: str, file: str, changed: list[ast.stmt]) -> list[Binding]:
    namespace = vars(loader.module_for(file))
    before = dict(namespace)
    try:
        exec(compile(ast.Module(changed, []), path, "exec", dont_inherit=True), namespace)
        replaced = {id(old): namespace[name] for name, old in before.items() if namespace[name] is not old}
    finally:
        namespace.update(before)
    # Other modules hold the old function under their own names.
    namespaces = [namespace, *(vars(sys.modules[name]) for name in job.loaded_modules().values())]
    return [
        (each, name, old, replaced[id(old)]) for each in namespaces for name, old in each.items() if id(old) in replaced
    ]
