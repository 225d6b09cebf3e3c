"""Stops long work, from another thread or at a deadline. Whatever waits on a process or a server calls `check`."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import TypeVar

_signal = contextvars.ContextVar[threading.Event | None]("signal", default=None)
# When all work must end, and when optional work must, by `time.monotonic`.
_deadlines = contextvars.ContextVar("deadlines", default=(math.inf, math.inf))
_POLL_S = 0.25
_Result = TypeVar("_Result")
# With more time than this before the deadline, each allowance grows in proportion.
_USUAL_S = 480


class Cancelled(BaseException):
    """The work was cancelled. Like Ctrl-C, this is not an `Exception`, so no gate blames it on a candidate."""


class OutOfTime(BaseException):
    """The deadline has passed. This is not an `Exception` either."""


@dataclass
class Allowance:
    """Says, after its block, whether optional work was cut short."""

    ran_out: bool = False


@contextlib.contextmanager
def when(signal: threading.Event) -> Iterator[None]:
    """Within the block, `check` raises once the signal is set."""
    token = _signal.set(signal)
    try:
        yield
    finally:
        _signal.reset(token)


@contextlib.contextmanager
def within(time_s: float, optional_s: float = math.inf) -> Iterator[None]:
    """Within the block, `check` raises after `time_s`, and `optional` work ends after `optional_s` at the latest.

    An earlier deadline of an enclosing block still holds.
    """
    now, (end, optional_end) = time.monotonic(), _deadlines.get()
    token = _deadlines.set((min(end, now + time_s), min(optional_end, now + optional_s)))
    try:
        yield
    finally:
        _deadlines.reset(token)


@contextlib.contextmanager
def optional(usual_s: float = math.inf) -> Iterator[Allowance]:
    """Leaves the block quietly once it has had its time, or would take the time that required work needs.

    Where there is no deadline, the block has all the time that it needs.
    """
    allowance, spare_s = Allowance(), _deadlines.get()[1] - time.monotonic()
    try:
        with within(min(usual_s * max(1, left_s() / _USUAL_S), spare_s)):
            yield allowance
    except OutOfTime:
        check()
        allowance.ran_out = True


def left_s() -> float:
    return _deadlines.get()[0] - time.monotonic()


def check() -> None:
    if (signal := _signal.get()) and signal.is_set():
        raise Cancelled
    if left_s() <= 0:
        raise OutOfTime


@contextlib.contextmanager
def in_background(step: Callable[[], _Result]) -> Iterator[Callable[[], _Result]]:
    """Starts the step in a thread, and yields a function that waits for its result. Leaving the block stops it."""
    finished = threading.Event()

    def run_step() -> _Result:
        with when(finished):
            return step()

    def result() -> _Result:
        while futures.wait([running], _POLL_S).not_done:
            check()
        return running.result()

    with futures.ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(contextvars.copy_context().run, run_step)
            yield result
        finally:
            finished.set()


def together(steps: Sequence[Callable[[], object]]) -> None:
    """Runs each step in a thread of its own, under this thread's deadline. Whatever stops this thread stops them."""
    finished = threading.Event()

    def run_step(step: Callable[[], object]) -> None:
        with when(finished):
            step()

    with futures.ThreadPoolExecutor(max(1, len(steps))) as pool:
        try:
            running = [pool.submit(contextvars.copy_context().run, run_step, step) for step in steps]
            while futures.wait(running, _POLL_S).not_done:
                check()
        finally:
            finished.set()
    for future in running:
        future.result()
