"""Ends a workload that would go on for a long time, once enough of it has been seen."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from .. import job

_LOOK_EVERY = 8
_STOP_SIGNAL = signal.SIGRTMAX - 1
_MAIN_THREAD_S = 1.0
_steps = 0


def install() -> None:
    signal.signal(_STOP_SIGNAL, lambda *_: stop())


def stop() -> None:
    """Ends this process as if it had finished. Only the main thread can collect the profiler's events."""
    thread, main = threading.current_thread(), threading.main_thread()
    if thread is main:
        job.report("stopped", {})
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)
    # Autograd's threads go on, since the main thread waits for them where it cannot take a signal.
    if main.ident and not isinstance(thread, threading._DummyThread):
        # A main thread that has work of its own gets the time to stop between two calls.
        time.sleep(_MAIN_THREAD_S)
        signal.pthread_kill(main.ident, _STOP_SIGNAL)
        time.sleep(10 * _MAIN_THREAD_S)


def count_step() -> None:
    global _steps
    _steps += 1
    if 0 < job.JOB.get("last_step", 0) < _steps:
        stop()


class Agreement:
    """Stops all the workload's processes after the same number of events, so that no rank is left in a collective."""

    def __init__(self, has_seen_enough: Callable[[], bool], may_stop: bool) -> None:
        self._has_seen_enough, self._file = has_seen_enough, os.path.join(job.JOB["out"], "last-event")
        self._may_stop = may_stop
        self.events = 0
        self._last: int | None = None

    def count(self) -> None:
        """Counts an event that is about to happen, or stops in its place."""
        self.events += 1
        if self._last is None and self._may_stop and self.events % _LOOK_EVERY == 0:
            # A link's target is written at once, and only by the first to try. Other ranks may be a little ahead.
            with contextlib.suppress(OSError):
                if self._has_seen_enough():
                    os.symlink(str(self.events + self.events // 20 + 2 * _LOOK_EVERY), self._file)
            with contextlib.suppress(OSError):
                self._last = int(os.readlink(self._file))
        if self._last is not None and self.events > self._last:
            stop()
