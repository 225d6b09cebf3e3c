"""Turns an exception into one line that names its cause and its location in the repository."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

import torch

from . import job
from .triton_compat import compiler, patching, precompiled


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def explain(error: BaseException) -> str:
    causes = list(_chain(error))
    frames = [frame for cause in causes for frame in traceback.extract_tb(cause.__traceback__)]
    locations = [f" ({file}:{frame.lineno})" for frame in frames if (file := job.relative(frame.filename))]
    root = causes[-1]
    # A compilation error quotes the kernel, and ends with the message.
    lines = str(getattr(root, "error_message", None) or root).strip().splitlines() or [""]
    quotes = [f", at `{line[:160]}`" for cause in causes if (line := compiler.offending_line(cause))]
    return f"{type(root).__name__}: {lines[0][:300]}{''.join(quotes[-1:])}{locations[-1] if locations else ''}"


def classify(error: BaseException) -> str:
    """The kind of fault that an exception is: "compile", "uncheckable" or "code"."""
    causes = list(_chain(error))
    if any(isinstance(cause, compiler.COMPILE_ERRORS) for cause in causes):
        return "compile"
    interpreter_gap = patching.interpreting() and len(causes) > 1 and isinstance(causes[-1], NotImplementedError)
    # torch's host allocator raises a plain RuntimeError, which only its text tells from any other.
    out_of_memory = isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)
    if interpreter_gap or out_of_memory or isinstance(error, precompiled.UnchosenBinaryError):
        return "uncheckable"
    return "code"


def as_fault(error: BaseException, kind: str = "") -> dict[str, str]:
    """The error as the orchestrator is told of it. `kind` replaces what `classify` would say."""
    root = list(_chain(error))[-1]
    return {"kind": kind or classify(error), "message": explain(error), "exception": type(root).__name__}
