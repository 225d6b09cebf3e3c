"""Watches a call's host code in a dry run, for what it shows about the shapes that it takes."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import job
from . import dry_run

_MAX_STEPS = 1 << 16


@contextlib.contextmanager
def _tracing(steps: list[tuple[CodeType, int]]) -> Iterator[None]:
    def step(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            steps.append((frame.f_code, frame.f_lasti))
        return step if len(steps) < _MAX_STEPS else None

    def enter(frame: FrameType, *_: Any) -> Any:
        frame.f_trace_opcodes = bool(job.relative(frame.f_code.co_filename))
        return step if frame.f_trace_opcodes else None

    previous = sys.gettrace()
    # Python 3.12 sends no opcode events unless some frame has asked for them beforehand.
    sys._getframe().f_trace_opcodes = True
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(previous)


def progress(replay_of: Any, accepted: dict[str, Any], calls: list[dict[str, Any]]) -> list[int]:
    """For each call, how many of the repository's instructions it runs before it departs from the `accepted` one."""

    def steps_of(call: dict[str, Any]) -> list[tuple[CodeType, int]]:
        steps: list[tuple[CodeType, int]] = []
        dry_run.run(replay_of, call, under=_tracing(steps), is_brief=True)
        return steps

    usual = steps_of(accepted)
    pairs = (zip(usual, steps_of(call), strict=False) for call in calls)
    return [len([*itertools.takewhile(lambda pair: pair[0] == pair[1], steps)]) for steps in pairs]


class _AxisWatcher(TorchFunctionMode):
    def __init__(self, replay: Any) -> None:
        super().__init__()
        self._replay, self._shapes = replay, [tensor.shape for tensor in replay.load()[1]]
        self.added: dict[int, int] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and torch.is_tensor(args[0]) and torch.is_tensor(result) and result.dim() == args[0].dim() + 1:
            index, old = self._replay.index_of(result), args[0].shape
            axes = [axis for axis in range(result.dim()) if result.shape == (*old[:axis], 1, *old[axis:])]
            if index is not None and axes and old == self._shapes[index]:
                self.added.setdefault(index, axes[0])
        return result


def added_axes(replay_of: Any, call: dict[str, Any]) -> dict[int, int]:
    """For each input tensor that the host code views with one more axis, of size one, the position of that axis."""
    watcher = _AxisWatcher(replay := replay_of(call))
    dry_run.run(lambda _: replay, call, under=watcher, is_brief=True)
    return watcher.added
