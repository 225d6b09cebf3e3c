"""Fills Triton's caches on all cores. A quarter of a compilation holds the GIL, so threads would use only four."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import json
import math
import mmap
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NoReturn

from ..triton_compat import compiler

Compiler = Callable[[], Any]
# Another run may be timing. On Linux this lowers the priority of one thread and of the assemblers that it starts.
_NICENESS = 10
_USUAL_CORES = 16
_WALL_FACTOR = 5
_WAITING, _BEGUN, _ENDED = range(3)


def _cpu_time_s() -> tuple[float, float]:
    """The CPU time of this process, and that of the assemblers that it has run."""
    used = os.times()
    return used.user + used.system, used.children_user + used.children_system


def _assembler_hit_cpu_limit(error: BaseException | None) -> bool:
    """Triton raises its own error while it handles the one that holds the assembler's exit status."""
    while error is not None:
        if getattr(error, "returncode", None) == -signal.SIGXCPU:
            return True
        error = error.__context__
    return False


def _build_in_time(build: Compiler, limit_s: float | None) -> bool:
    """Whether the build ended within its CPU time. Past the limit, Linux kills this process or its assembler."""
    own_s, assemblers_s = _cpu_time_s()
    if limit_s:
        hard_limit = resource.getrlimit(resource.RLIMIT_CPU)[1]
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(own_s + limit_s), hard_limit))
        # A fork that hangs, as on a lock that another of its parent's threads held, uses no CPU time.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(_WALL_FACTOR * limit_s))
    try:
        build()
    except Exception as error:
        if limit_s and _assembler_hit_cpu_limit(error):
            return False
        # A tool may hide its exit status. The limit's clock and this one differ, the more so on a busy machine.
        return not limit_s or _cpu_time_s()[1] - assemblers_s < 0.9 * limit_s
    return True


def _claim_builds(states: mmap.mmap, lock: IO[bytes], until: float) -> Iterator[int]:
    """Yields the indices of this fork's builds. Builds differ in length, so a fork claims one only when it is free."""
    while time.monotonic() < until:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if (number := states.find(bytes([_WAITING]))) >= 0:
            states[number] = _BEGUN
        fcntl.lockf(lock, fcntl.LOCK_UN)
        if number < 0:
            return
        yield number


def _work(
    builds: list[Compiler], claims: Iterator[int], states: mmap.mmap, target: Any, limit_s: float | None
) -> NoReturn:
    try:
        # A fork cannot use the GPU, not even to free a tensor.
        gc.disable()
        compiler.fix_target(target)
        os.nice(_NICENESS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in claims:
            if _build_in_time(builds[number], limit_s):
                states[number] = _ENDED
    finally:
        os._exit(0)


def _in_forks(
    builds: list[Compiler], cores: int, limit_s: float | None, start_within_s: float = math.inf
) -> dict[int, bool]:
    """Builds into the cache on disk, in forks. For each that crashed or had too little time, says if it was begun."""
    target, earlier, until = compiler.current_target(), None, time.monotonic() + start_within_s
    with mmap.mmap(-1, len(builds)) as states, tempfile.TemporaryFile() as lock:
        while (waiting := states[:].count(_WAITING)) != earlier:
            children, earlier = [], waiting
            with contextlib.suppress(OSError):
                for _ in range(min(cores, waiting)):
                    if (pid := os.fork()) == 0:
                        _work(builds, _claim_builds(states, lock, until), states, target, limit_s)
                    children.append(pid)
            for pid in children:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)
        unfinished = (_BEGUN, _WAITING) if time.monotonic() >= until else (_BEGUN,)
        return {number: states[number] == _BEGUN for number in range(len(builds)) if states[number] in unfinished}


class NotBegunError(TimeoutError):
    """Other kernels took all the time, so nothing is known about this one."""


def _usable_cores(max_cores: int) -> int:
    return min(max_cores, len(os.sched_getaffinity(0)))


def results_from_forks(tasks: list[Compiler], max_cores: int, limit_s: float) -> list[Any]:
    """Runs the tasks in forks. Returns each one's result, which must be JSON, or None if it crashed or timed out."""

    def keep(task: Compiler, path: Path) -> None:
        path.with_suffix(".draft").write_text(json.dumps(task()))
        path.with_suffix(".draft").replace(path)

    if not tasks:
        return []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(number)) for number in range(len(tasks))]
        keepers: list[Compiler] = [functools.partial(keep, *pair) for pair in zip(tasks, paths, strict=True)]
        _in_forks(keepers, _usable_cores(max_cores), limit_s)
        return [json.loads(path.read_text()) if path.exists() else None for path in paths]


def in_parallel(
    compilers: list[Compiler], max_cores: int, limit_s: float | None = None, is_hurried: bool = False
) -> dict[Hashable, bool]:
    """Compiles ahead, so that calling a compiler afterwards gives its kernel at once, or its error free of any race.

    Returns the keys of the kernels that were given up, which happens only under a time limit, and whether each was
    begun. If `is_hurried` is set, none is begun after that limit, which is stretched on a machine with few cores.
    """
    cores, missing = _usable_cores(max_cores), compiler.missing_builds(compilers)
    keys, given_up = list(missing), {}
    if missing and (limit_s or min(cores, len(missing)) > 1):
        start_within_s = limit_s * max(1, _USUAL_CORES / cores) if limit_s and is_hurried else math.inf
        unfinished = _in_forks(list(missing.values()), cores, limit_s, start_within_s)
        given_up = {keys[number]: was_begun for number, was_begun in unfinished.items() if limit_s}
    builds = [build for key, build in missing.items() if key not in given_up]
    with ThreadPoolExecutor(cores, initializer=os.nice, initargs=(_NICENESS,)) as pool:
        built = [pool.submit(build) for build in builds]
        kernels = [future.result() for future in built if not future.exception() and future.result()]
        for launcher in compiler.launcher_builds(kernels):
            pool.submit(launcher)
    return given_up
