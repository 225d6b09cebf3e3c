"""Switches a warm worker between variants of the source, by running only the definitions that differ.

This is for the tuner, whose results are proposals. The judge loads a candidate from a workspace of its own.
"""

from __future__ import annotations

import ast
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
        job.ROOTS.append(folder)
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
        _variants[folder] = [binding for path in paths for binding in _bindings(path, os.path.relpath(path, folder))]
    _active = _variants[folder]
    for namespace, name, _, new in _active:
        namespace[name] = new


def _statements(path: str) -> list[ast.stmt]:
    with open(path, "rb") as stream:
        return ast.parse(stream.read(), path).body


def _bindings(path: str, file: str) -> list[Binding]:
    namespace = vars(loader.module_for(file))
    known = {ast.dump(statement) for statement in _statements(os.path.join(job.ROOTS[0], file))}
    changed = [
        statement
        for statement in _statements(path)
        if ast.dump(statement) not in known or getattr(statement, "module", None) == "__future__"
    ]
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
