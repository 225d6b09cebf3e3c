"""Tells the repository's code that it has another GPU, so that its other paths run too."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .. import job
from ..triton_compat import other_targets
from . import timing

# CUDA keeps this much of an SM's shared memory for each block.
_RESERVED_BYTES = 1024


class _Properties:
    def __init__(self, overrides: dict[str, Any]) -> None:
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(timing.properties(torch.cuda.is_initialized()), name)


def _for_the_repository(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    def answer_or_forward(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and other_targets.relays_target(frame.f_code):
            frame = frame.f_back
        return answer if job.relative(frame.f_code.co_filename) else real(*args, **kwargs)

    return answer_or_forward


@contextlib.contextmanager
def pretending(major: int, minor: int = 0, name: str = "", shared_bytes_per_block: int = 0) -> Iterator[None]:
    """Makes the repository's code see another GPU. A property that is not given keeps its real value.

    torch and Triton still see the real GPU, and compile for it.
    """
    overrides: dict[str, Any] = {"major": major, "minor": minor}
    answers = other_targets.driver_answers(10 * major + minor, shared_bytes_per_block)
    answers += [(torch.cuda, "is_initialized", True), (torch.cuda, "get_device_capability", (major, minor))]
    if name:
        overrides["name"] = name
        answers.append((torch.cuda, "get_device_name", name))
    if shared_bytes_per_block:
        overrides["shared_memory_per_block_optin"] = shared_bytes_per_block
        overrides["shared_memory_per_multiprocessor"] = shared_bytes_per_block + _RESERVED_BYTES
    answers.append((torch.cuda, "get_device_properties", _Properties(overrides)))
    with contextlib.ExitStack() as stack:
        for owner, function_name, answer in answers:
            answer_or_forward = _for_the_repository(getattr(owner, function_name), answer)
            stack.enter_context(mock.patch.object(owner, function_name, answer_or_forward))
        yield


def _is_cuda(tensor: torch.Tensor) -> bool:
    code = sys._getframe(1).f_code
    # A constant may name the variable `TRITON_INTERPRET`.
    words = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())]
    asks_for_the_interpreter = any("interpret" in word.lower() for word in words)
    return asks_for_the_interpreter and bool(job.relative(code.co_filename))


def passing_device_guards(call: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets a worker that has neither a GPU nor the interpreter past a guard such as `x.is_cuda or INTERPRETED`.

    Its dry runs then take the path that the interpreter does, and reach the kernels that replace plain PyTorch.
    """
    if not (job.JOB["offline"] and call["is_plain"]):
        return contextlib.nullcontext()
    return mock.patch.object(torch.Tensor, "is_cuda", property(_is_cuda))
