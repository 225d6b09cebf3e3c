"""Notes which of the repository's data files the workload reads or looks for, and from which lines."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import job

# Tables get room of their own, since a data set can have any number of files.
_MAX_FILES, _MAX_FILES_WITH_TABLES = 2000, 4000
_TABLES = (".json", ".toml", ".yaml", ".yml")
_MAX_STACKS = 16
_CODE = (".py", ".pyc", ".so")
# For each file, the stacks of the repository's lines that led to it, outermost first.
found: dict[str, set[tuple[tuple[str, int], ...]]] = {}


def _note(path: Any) -> None:
    if not isinstance(path, (str, os.PathLike)) or (name := str(path)).endswith(_CODE):
        return
    file = job.below(os.path.abspath(name), job.ROOTS[0])
    limit = _MAX_FILES_WITH_TABLES if name.endswith(_TABLES) else _MAX_FILES
    if not file or (file not in found and len(found) >= limit):
        return
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if source := job.relative(frame.f_code.co_filename):
            lines.append((source, frame.f_lineno))
        frame = frame.f_back
    if len(stacks := found.setdefault(file, set())) < _MAX_STACKS:
        stacks.add(tuple(reversed(lines)))


def _noting_absence(test: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(test)
    def noting(path: Any, *args: Any, **kwargs: Any) -> bool:
        if not (exists := test(path, *args, **kwargs)):
            _note(path)
        return exists

    return noting


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
        _note(arguments[0])


def install() -> None:
    sys.addaudithook(_audit)
    # A patch may add a table that the baseline looks for in vain, and such a look raises no audit event.
    for owner, names in ((os.path, ("exists", "isfile")), (pathlib.Path, ("exists", "is_file"))):
        for name in names:
            setattr(owner, name, _noting_absence(getattr(owner, name)))
    # `pickle` must find these under their own names.
    os.path.exists.__module__ = os.path.isfile.__module__ = os.path.__name__
