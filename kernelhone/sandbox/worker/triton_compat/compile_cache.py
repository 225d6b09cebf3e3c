"""Makes Triton's cache on disk give two versions of the source the same binary exactly when it would compile one."""

from __future__ import annotations

import contextlib
import glob
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import cache, jit

from .. import job
from .patching import wrap


def _identity(value: Any) -> bytes:
    """What stands for the value in a key. An address differs in each process, so such an object gives nothing."""
    if isinstance(value, jit.JITCallable):
        return str(value.cache_key).encode()
    text = f"{value.__module__}.{value.__name__}" if isinstance(value, types.FunctionType) else repr(value)
    return b"" if " at 0x" in text else text.encode()


def _complete_keys() -> None:
    """Triton's key leaves out a global dtype, an alias of a builtin, a helper's defaults and other modules' constants.

    A patch to one of those would be judged on the baseline's binary.
    """

    @wrap(jit.DependenciesFinder, "record_reference")
    def _(record: Callable[..., Any], finder: Any, value: Any, namespace: Any = None, *args: Any) -> Any:
        missing = [value]
        if isinstance(value, jit.JITCallable):
            parameters = value.signature.parameters.values()
            missing = [parameter.default for parameter in parameters if parameter.default is not parameter.empty]
        elif value is None or isinstance(value, types.ModuleType) or (namespace and isinstance(value, tl.constexpr)):
            missing = []
        finder.hasher.update(b",".join(map(_identity, missing)))
        return record(finder, value, namespace, *args)


def _ignore_moves() -> None:
    """The key holds a kernel's line, so a line added above it would have every configuration compiled again."""

    @wrap(jit.JITCallable, "__init__")
    def _(construct: Callable[..., None], kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(kernel, *args, **kwargs)
        first, path = kernel.starting_line_number, inspect.getfile(inspect.unwrap(kernel.fn))
        # A variant's file has other lines than the workspace's.
        for old, new, count in job.JOB.get("moved_lines", {}).get(job.below(os.path.abspath(path), job.ROOTS[0]), ()):
            if new <= first and first + len(kernel.raw_src) <= new + count:
                kernel.starting_line_number += old - new


def _read_through(shared: str) -> None:
    """Lets an isolated process, which writes to a cache of its own, read what the shared one has."""

    @wrap(cache.FileCacheManager, "__init__")
    def _(open_entry: Callable[..., None], entry: Any, key: str, *args: Any, **kwargs: Any) -> None:
        open_entry(entry, key, *args, **kwargs)
        for file in glob.glob(os.path.join(glob.escape(shared), key, "*")):
            with contextlib.suppress(OSError):
                os.symlink(file, os.path.join(entry.cache_dir, os.path.basename(file)))


def install() -> None:
    _complete_keys()
    _ignore_moves()
    if shared := os.environ.get("_KERNELHONE_SHARED_CACHE"):
        _read_through(shared)
