"""Traces a site as `torch.compile(fullgraph=True)` would, and stops before anything is compiled or run."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from .. import job
from ..runtime import side_effects
from ..triton_compat import launch_hook
from . import hot_swap, launches
from .call import Replay

# Without a GPU these functions return False, and Dynamo would take a kernel for any other object.
_TRITON_TESTS = ("has_triton", "has_triton_tensor_descriptor_host_tma")


class _TracedError(Exception):
    pass


def _stop(*_: Any) -> NoReturn:
    raise _TracedError


def _refuse_launch(launch: launch_hook.PendingLaunch) -> NoReturn:
    raise RuntimeError(f"`{launch.function.__name__}` is launched on fake tensors, without `wrap_triton`")


@contextlib.contextmanager
def _enabled() -> Iterator[None]:
    """Switches torch.compile on, since workers run with it off."""
    from torch.utils import _triton

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"))
        stack.enter_context(torch._dynamo.config.patch(disable=False, suppress_errors=False))
        for name in _TRITON_TESTS if job.JOB["offline"] else ():
            stack.enter_context(mock.patch.object(_triton, name, lambda: True, create=True))
        stack.callback(torch._dynamo.reset)
        yield


def turn_on() -> None:
    """Switches torch.compile on for good. It holds for the functions that are decorated from now on."""
    side_effects.stop_watching()
    os.environ |= {"TORCHDYNAMO_DISABLE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    importlib.import_module("torch._dynamo").config.disable = False


def _explain(error: Exception) -> str:
    """Cuts Dynamo's message down to the cause, with which it begins, and the last line of the user's code in it."""
    text = str(error)
    cause = re.search(r"got (\w+\(.{0,200})", text) or re.search(r"(.{1,200})", text)
    frames = re.findall(r'File "(.+?)", line (\d+), in .*\n\s*(.*)', text.partition("from user code")[2])
    locations = [f", at `{code[:160]}` ({file}:{line})" for path, line, code in frames if (file := job.relative(path))]
    return (cause[1] if cause else type(error).__name__) + "".join(locations[-1:])


def graph_break(replay: Replay, dynamic: bool) -> str:
    """Why Dynamo cannot trace the call in one graph, or "" if it can.

    A custom operator is traced through its fake implementation, which for a `triton_op` is its own code.
    """

    def compiled(site: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return site(*args, **kwargs)

        def trace(*args: Any, **kwargs: Any) -> None:
            torch.compile(call, backend=lambda *_: _stop, fullgraph=True, dynamic=dynamic)(*args, **kwargs)
            # The site gave Dynamo nothing to put into a graph.
            _stop()

        return trace

    hot_swap.activate(None)
    invoke = replay.prepare(through=compiled)
    with _enabled(), launches.noting(dry=True) as noted:
        noted.on_launch = _refuse_launch
        try:
            with contextlib.suppress(_TracedError):
                invoke()
        except Exception as error:
            return _explain(error)
    return ""
