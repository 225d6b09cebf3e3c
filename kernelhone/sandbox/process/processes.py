"""Process groups under limits on time and memory."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from kernelhone import cancel
from kernelhone.errors import WorkerLostError
from kernelhone.sandbox.process.output import Output

POLL_S = 0.25


@dataclass(frozen=True)
class Limits:
    time_s: float
    time_setting: str
    memory_bytes: float
    processes: int

    def enforce(self, pid: int, elapsed_s: float) -> int:
        """Returns the bytes that the group holds, which are polled: CUDA reserves more than any rlimit could allow."""
        cancel.check()
        if elapsed_s > self.time_s:
            raise WorkerLostError(f"it ran past its time limit of {self.time_s:g} s (`{self.time_setting}`)")
        family, resident_bytes = [], [0]
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            family = [root, *root.children(recursive=True)]
        if len(family) > self.processes:
            raise WorkerLostError(f"it passed its limit of {self.processes} processes (`process_limit`)")
        for process in family:
            with contextlib.suppress(psutil.Error):
                usage = process.memory_info()
                resident_bytes.append(usage.rss - usage.shared)
        # Forked children share their parent's pages, so a sum would count those many times.
        if max(resident_bytes) > self.memory_bytes:
            raise WorkerLostError(f"it passed its memory limit of {self.memory_bytes / 2**30:g} GB (`memory_limit_gb`)")
        return sum(resident_bytes)


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def spawn(
    command: list[str], cwd: Path, environment: dict[str, str], output: int, keep: tuple[int, ...]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=keep,
        start_new_session=True,
    )


class Process:
    """A command in a group of its own."""

    def __init__(self, command: list[str], cwd: Path, environment: dict[str, str], keep: tuple[int, ...] = ()) -> None:
        self.output = Output()
        self.peak_bytes = 0
        try:
            self._popen = spawn(command, cwd, environment, self.output.descriptor, keep)
        finally:
            self.output.handed_over()
        self.pid = self._popen.pid

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    def wait(self, limits: Limits, is_over: Callable[[], bool] = lambda: False) -> int | None:
        start = time.monotonic()
        while not is_over():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._popen.wait(POLL_S)
            self.peak_bytes = max(self.peak_bytes, limits.enforce(self.pid, time.monotonic() - start))
        return None

    def kill(self) -> None:
        # A launcher such as torchrun gives each rank a group of its own.
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self.pid).children(recursive=True) if self.status is None else ():
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        signal_group(self.pid, signal.SIGKILL)
        self._popen.wait()
