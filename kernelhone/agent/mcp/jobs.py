"""Work that may outlast an MCP call. Clients give up on a call after a minute, so such work is polled by a handle."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kernelhone import cancel
from kernelhone.errors import InputError

PATIENCE_S = 40.0
_POLL_S = 0.02
Log = Callable[[str], None]


@dataclass
class Job:
    handle: int
    result: Future[str] = field(init=False)
    cancelled: threading.Event = field(default_factory=threading.Event)
    lines: list[str] = field(default_factory=list)
    # How many of the lines a client has been sent.
    reported: int = 0


class Jobs:
    """One thread does all the work, so jobs take turns. Only `cancel` stops one: a call that is dropped does not."""

    def __init__(self) -> None:
        self._thread, self._jobs = ThreadPoolExecutor(1), list[Job]()

    def start(self, work: Callable[[Log], str]) -> Job:
        def run() -> str:
            try:
                with cancel.when(job.cancelled):
                    cancel.check()
                    return work(job.lines.append)
            except cancel.Cancelled:
                return "It was cancelled."

        job = Job(len(self._jobs) + 1)
        job.result = self._thread.submit(run)
        self._jobs.append(job)
        return job

    def find(self, handle: int | None) -> Job:
        """The job with that handle. By default it is the one that is running, or else the latest."""
        found = [job for job in self._jobs if handle in (None, job.handle)]
        if not found:
            raise InputError("no work has that handle" if handle else "no work has been started")
        return next((job for job in found if not job.result.done()), found[-1])

    async def outcome(self, job: Job, report: Callable[[int, str], Awaitable[None]]) -> str:
        """The job's result, or after a while how to go on waiting for it."""
        until = time.monotonic() + PATIENCE_S
        while True:
            is_done = job.result.done()
            while job.reported < len(job.lines):
                job.reported += 1
                await report(job.reported, job.lines[job.reported - 1].strip())
            if is_done:
                return job.result.result()
            if time.monotonic() > until:
                latest = job.lines[-1].strip() if job.lines else "no step has ended yet"
                return f"It is still running ({latest}). Call `wait` with the handle {job.handle} for its result."
            await asyncio.sleep(_POLL_S)

    def close(self, last: Callable[[], None]) -> None:
        """Stops every job, and then runs `last` in their thread."""
        for job in self._jobs:
            job.cancelled.set()
        self._thread.submit(last).result()
