"""Lets one user's runs share a GPU: while one times, the others keep their work off it."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelhone import cache, cancel

_POLL_S = 0.002
# A holder may have been suspended. Timings are paired, so going on without the GPU costs only precision.
_PATIENCE_S = 120.0
# Work that lasts longer is mostly compiling, and every other run waits meanwhile.
_DRAIN_S = 5.0
# Untimed work is many short requests, and would wait for a whole timing before each. Once one has waited this long,
# no timing starts for a while.
_STARVED_S, _INTERMISSION_S = 1.5, 1.5
# Whoever is next may have been suspended too, so a run that has waited this long need not be next.
_QUEUE_S = 1.0
_held = threading.local()


def _opened(stack: contextlib.ExitStack, kind: str) -> int:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    file = Path(tempfile.gettempdir(), f"kernelhone-{os.getuid()}-{kind}-{cache.digest(first)[:12]}.lock")
    stack.callback(os.close, descriptor := os.open(file, os.O_CREAT | os.O_NOFOLLOW, 0o600))
    return descriptor


def _try_lock(descriptor: int, how: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        return True
    return False


def _wait_until(is_over: Callable[[], bool], patience_s: float) -> None:
    deadline = time.monotonic() + patience_s
    while not is_over() and time.monotonic() < deadline:
        cancel.check()
        time.sleep(_POLL_S)


def _is_intermission(timing: int) -> bool:
    """The time at which an intermission ends is kept as the lock's time of modification."""
    return 0 < os.fstat(timing).st_mtime - time.time() <= _INTERMISSION_S


def _is_mine() -> bool:
    return bool(vars(_held).get("gpu"))


def is_held_by_another() -> bool:
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        return not (_is_mine() or _try_lock(_opened(stack, "timing"), fcntl.LOCK_SH))
    return False


@contextlib.contextmanager
def held(drained: bool = False) -> Iterator[None]:
    """Holds the GPU for a timing, and may be nested. Where no lock can be made, the GPU is taken to be free.

    A timing that cannot repeat a disturbed turn wants it `drained` of the untimed work that began earlier.
    """
    with contextlib.ExitStack() as stack:
        if not _is_mine():
            with contextlib.suppress(OSError), contextlib.ExitStack() as waiting:
                timing, queue = _opened(stack, "timing"), _opened(waiting, "queue")
                began = time.monotonic()

                def is_granted() -> bool:
                    """Whoever is next holds the queue's lock, so a run cannot take the GPU twice ahead of it."""
                    is_next = _try_lock(queue, fcntl.LOCK_EX) or time.monotonic() - began > _QUEUE_S
                    return is_next and not _is_intermission(timing) and _try_lock(timing, fcntl.LOCK_EX)

                _wait_until(is_granted, _PATIENCE_S)
                if drained:
                    work = _opened(waiting, "work")
                    _wait_until(lambda: _try_lock(work, fcntl.LOCK_EX), _DRAIN_S)
            _held.gpu = True
            stack.callback(vars(_held).clear)
        yield


@contextlib.contextmanager
def used() -> Iterator[None]:
    """Marks work that is not timed. It starts when nobody is timing, and shares the GPU with other such work."""
    began = time.monotonic()

    def is_admitted() -> bool:
        if time.monotonic() - began > _STARVED_S:
            os.utime(timing, (0, time.time() + _INTERMISSION_S))
        return _is_mine() or _try_lock(timing, fcntl.LOCK_SH)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError), contextlib.ExitStack() as admission:
            timing = _opened(admission, "timing")
            _wait_until(is_admitted, _PATIENCE_S)
            _try_lock(_opened(stack, "work"), fcntl.LOCK_SH)
        yield
