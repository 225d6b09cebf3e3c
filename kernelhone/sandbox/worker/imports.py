"""Sends the repository's imports to the workspace, and runs our hooks when a library is imported."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import job

_before: dict[str, list[Callable[[], None]]] = defaultdict(list)
_after: dict[str, list[Callable[[], None]]] = defaultdict(list)


def before_import(name: str, hook: Callable[[], None]) -> None:
    _before[name].append(hook)


def after_import(name: str, hook: Callable[[], None]) -> None:
    if name in sys.modules:
        hook()
    else:
        _after[name].append(hook)


class Finder:
    """An editable install or an absolute path entry would otherwise load the checkout's unpatched file."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            return spec
        if (file := job.in_checkout(spec.origin)) and os.path.exists(copy := os.path.join(job.ROOTS[0], file)):
            return importlib.util.spec_from_file_location(name, copy)
        if name in _before or name in _after:
            _add_hooks(name, spec)
        return spec


def _add_hooks(name: str, spec: ModuleSpec) -> None:
    assert spec.loader
    execute = spec.loader.exec_module

    def execute_with_hooks(module: ModuleType) -> None:
        for hook in _before.pop(name, []):
            hook()
        execute(module)
        for hook in _after.pop(name, []):
            hook()

    spec.loader.exec_module = execute_with_hooks  # type: ignore[method-assign]
