"""Runs tasks in processes of their own, a few at a time, and hands on what they tell."""

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

Task = Callable[[Callable[[Any], None]], None]
_GRACE_S = 10


def _work(task: Task, news: Connection) -> None:
    # The parent passes Ctrl-C on. A second one would cut the cleaning up short.
    os.setpgrp()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        task(news.send)


def run(tasks: Mapping[str, Task], jobs: int, hear: Callable[[str, Any], None]) -> None:
    """With one job, they run in this process."""
    if jobs == 1:
        for name, task in tasks.items():
            task(functools.partial(hear, name))
        return
    waiting, context = list(tasks), multiprocessing.get_context("spawn")
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                running[ours] = name, context.Process(target=_work, args=(tasks[name], theirs))
                running[ours][1].start()
                theirs.close()
            for news in [each for each in wait(list(running)) if isinstance(each, Connection)]:
                name, process = running[news]
                try:
                    hear(name, news.recv())
                except EOFError:
                    process.join()
                    del running[news]
                    if process.exitcode:
                        hear(name, f"its process ended with status {process.exitcode}")
    finally:
        for _, process in running.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGINT)
        for _, process in running.values():
            process.join(_GRACE_S)
            process.kill()
