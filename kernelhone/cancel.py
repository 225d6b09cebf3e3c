"""Stops long work from another thread. Whatever waits on a process or a server looks here as it waits."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextvars import ContextVar

_signal: ContextVar[threading.Event | None] = ContextVar("signal", default=None)
_POLL_S = 0.25


class Cancelled(BaseException):
    """Like Ctrl-C it is no `Exception`, so that no gate blames it on a candidate."""


@contextlib.contextmanager
def when(signal: threading.Event) -> Iterator[None]:
    token = _signal.set(signal)
    try:
        yield
    finally:
        _signal.reset(token)


def check() -> None:
    if (signal := _signal.get()) and signal.is_set():
        raise Cancelled


def together(steps: Sequence[Callable[[], None]]) -> None:
    """Each in a thread of its own. Whatever stops this thread stops them."""
    over = threading.Event()

    def take(step: Callable[[], None]) -> None:
        with when(over):
            step()

    with futures.ThreadPoolExecutor(max(1, len(steps))) as pool:
        try:
            taken = [pool.submit(take, step) for step in steps]
            while futures.wait(taken, _POLL_S).not_done:
                check()
        finally:
            over.set()
    for each in taken:
        each.result()
