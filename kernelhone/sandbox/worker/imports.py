"""Sends the repository's imports to the workspace, and runs our hooks when a library is imported."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType

from . import job

_before: dict[str, list[Callable[[], None]]] = defaultdict(list)
_after: dict[str, list[Callable[[], None]]] = defaultdict(list)
_SLOW_S = 1.0
# The installed modules that the repository's files import, and that took longer than `_SLOW_S` to load.
slow: list[str] = []


def before_import(name: str, hook: Callable[[], None]) -> None:
    _before[name].append(hook)


def after_import(name: str, hook: Callable[[], None]) -> None:
    if name in sys.modules:
        hook()
    else:
        _after[name].append(hook)


class Finder:
    """Redirects imports to the workspace. An installed package would otherwise load its own unpatched files."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (parent := job.JOB.get("packages", {}).get(name)) is not None:
            return PathFinder.find_spec(name, [os.path.normpath(os.path.join(job.ROOTS[0], parent))])
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            return spec
        if (file := job.in_checkout(spec.origin)) and os.path.exists(copy := os.path.join(job.ROOTS[0], file)):
            return importlib.util.spec_from_file_location(name, copy)
        if job.JOB.get("mode") == "trace" and not job.relative(spec.origin) and _is_imported_by_the_repository():
            _time_import(name)
        if name in _before or name in _after:
            _add_hooks(name, spec)
        return spec


def _is_imported_by_the_repository() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return bool(frame and job.relative(frame.f_code.co_filename))


def _time_import(name: str) -> None:
    # Every worker has these two already.
    if name.partition(".")[0] in ("torch", "triton"):
        return
    began: list[float] = []

    def note_if_slow() -> None:
        if time.monotonic() - began[0] > _SLOW_S:
            slow.append(name)

    before_import(name, lambda: began.append(time.monotonic()))
    _after[name].append(note_if_slow)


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
