"""Takes the GPU's lock on behalf of a workload, whose processes cannot reach it.

A process asks with a file `gpu-PID.KIND.wanted`, which becomes `.granted`. It keeps the lease by touching that file, so
one that is compiling or loading data holds nobody up. `worker/record/gpu_leases.py` is the other side.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelhone import cancel
from kernelhone.sandbox.process import gpu_lock

_POLL_S = 0.01
_LEASE_S = 0.7


@dataclass
class _Leases:
    """The leases of one kind. The lock is held from the first grant until none has been renewed for a while."""

    folder: Path
    kind: str
    lock: Callable[[], contextlib.AbstractContextManager[None]]
    holding: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    renewed_s: float = 0

    def files(self, state: str) -> list[Path]:
        return list(self.folder.glob(f"gpu-*.{self.kind}.{state}"))

    def review(self, is_recalled: bool = False) -> None:
        """Takes back what has lapsed. After a recall the lock is kept until a process has stopped and asks again."""
        for lease in self.files("granted"):
            with contextlib.suppress(OSError):
                self.renewed_s = max(self.renewed_s, lease.lstat().st_mtime)
                if is_recalled or self._has_lapsed:
                    lease.unlink()
        if self._has_lapsed:
            self.holding.close()

    @property
    def _has_lapsed(self) -> bool:
        return time.time() - self.renewed_s > _LEASE_S

    def grant(self, request: Path) -> None:
        self.holding.enter_context(self.lock())
        self.renewed_s = time.time()
        with contextlib.suppress(OSError):
            request.rename(request.with_suffix(".granted"))


@contextlib.contextmanager
def served(folder: Path) -> Iterator[None]:
    """Grants the leases that are asked for in the folder: `use` to share the GPU, and `time` to have it alone."""
    over = threading.Event()
    using = _Leases(folder, "use", gpu_lock.used)
    timing = _Leases(folder, "time", functools.partial(gpu_lock.held, drained=True))

    def serve() -> None:
        with cancel.when(over), contextlib.suppress(cancel.Cancelled), using.holding, timing.holding:
            while not over.wait(_POLL_S):
                timing.review()
                using.review(is_recalled=gpu_lock.is_held_by_another())
                for leases in (timing, using):
                    for request in leases.files("wanted"):
                        using.holding.close()
                        leases.grant(request)

    (server := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        over.set()
        server.join()
