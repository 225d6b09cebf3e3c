"""Stops long work from another thread. Whatever waits on a process or a server looks here as it waits."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_signal: ContextVar[threading.Event | None] = ContextVar("signal", default=None)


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
