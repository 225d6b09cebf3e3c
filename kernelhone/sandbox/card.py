"""Lets one user's runs share a GPU: while one times, the others keep their work off it."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kernelhone import cache, cancel

_POLL_S = 0.002
_CLAIM_POLL_S = 0.01
# A holder may have been suspended. Timings are paired, so going on without the card costs only precision.
_PATIENCE_S = 120.0
_held = threading.local()


def _lock_file() -> Path:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    return Path(tempfile.gettempdir(), f"kernelhone-{os.getuid()}-card-{cache.digest(first)[:12]}.lock")


def _acquire(descriptor: int) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        cancel.check()
        time.sleep(_POLL_S)
    return None


@contextlib.contextmanager
def held() -> Iterator[None]:
    """For a timing. It may be nested. Where no lock can be made, the card is taken to be free."""
    with contextlib.ExitStack() as stack:
        if not vars(_held).get("card"):
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(_lock_file(), os.O_CREAT | os.O_NOFOLLOW, 0o600))
                _acquire(descriptor)
            _held.card = True
            stack.callback(vars(_held).clear)
        yield


def wait() -> None:
    """For work that is not timed: it starts when nobody is timing, and holds nobody up."""
    with held():
        pass


@contextlib.contextmanager
def lent(folder: Path) -> Iterator[None]:
    """Holds the card for a workload while any of its processes has a claim in the folder. See `worker/claims.py`."""
    over = threading.Event()

    def serve() -> None:
        with cancel.when(over), contextlib.suppress(cancel.Cancelled), contextlib.ExitStack() as holding:
            while not over.wait(_CLAIM_POLL_S):
                if not any(folder.glob("card-*")):
                    holding.close()
                for claim in folder.glob("card-*.wanted"):
                    holding.enter_context(held())
                    with contextlib.suppress(OSError):
                        claim.rename(claim.with_suffix(".granted"))

    (lender := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        over.set()
        lender.join()
