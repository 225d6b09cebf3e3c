"""What the orchestrator asked of this process, and where the repository's files are."""

from __future__ import annotations

import atexit
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

JOB: dict[str, Any] = json.loads(os.environ.get("_KERNELHONE_JOB", "{}"))
# Folders that hold a copy of the repository's source: the workspace, then the tuner's variants.
ROOTS: list[str] = [JOB["workspace"]] if "workspace" in JOB else []
_PYTHON = os.path.realpath(sys.base_prefix)
_State = TypeVar("_State")
_relative: dict[str, str | None] = {}


def below(path: str, root: str) -> str | None:
    """The path relative to `root`, unless it lies outside or belongs to an environment installed there."""
    if not path.startswith(root + os.sep):
        return None
    # A conda environment inside the checkout holds a standard library too.
    if _PYTHON.startswith(root + os.sep) and path.startswith(_PYTHON + os.sep):
        return None
    rest = path[len(root) + 1 :]
    return None if {"site-packages", "dist-packages", ".kernelhone"} & set(rest.split(os.sep)) else rest


def relative(path: str) -> str | None:
    """The repository's name for a source file, or None if it is not the repository's."""
    if path not in _relative:
        found = (below(os.path.abspath(path), root) for root in ROOTS)
        _relative[path] = next(filter(None, found), None) if path.endswith(".py") else None
    return _relative[path]


def in_checkout(path: str) -> str | None:
    """The repository's name for a file that was loaded from the user's checkout and not from the workspace."""
    return None if relative(path) else below(os.path.realpath(path), JOB["origin"])


def portable(text: str) -> str:
    """Replaces this process's workspace by `{workspace}`, so that the text holds in any. Python's own paths stay."""
    workspace, python = re.escape(ROOTS[0]), re.escape(_PYTHON)
    installed = f"(?!{python}(?:$|[/:]))" if _PYTHON.startswith(ROOTS[0] + os.sep) else ""
    text = re.sub(rf"(?<![^\s=:]){installed}{workspace}(?=$|[/:])", "{workspace}", text)
    mirror = ROOTS[0].removesuffix(JOB["origin"])
    return text.replace(mirror, "") if mirror else text


def loaded_modules() -> dict[str, str]:
    """The module name of each of the repository's loaded files. An importable name wins over `__main__`."""
    found: dict[str, str] = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and (file := relative(path)) and (file not in found or not name.startswith("__m")):
            found[file] = "__main__" if name == "__mp_main__" else name
    return found


def report(kind: str, document: dict[str, Any]) -> None:
    path = os.path.join(JOB["out"], f"{kind}-{os.getpid()}.json")
    with open(path + ".draft", "w", encoding="utf-8") as stream:
        json.dump(document, stream)
    os.replace(path + ".draft", path)


def per_process(make: Callable[[], _State]) -> Callable[[], _State]:
    """Returns a getter for state that is made now, and made again in each forked child that asks for it."""
    states = {os.getpid(): make()}

    def current() -> _State:
        if (pid := os.getpid()) not in states:
            states[pid] = make()
        return states[pid]

    return current


def at_exit(finish: Callable[[], None]) -> None:
    """Runs `finish` however this process ends. multiprocessing exits by `os._exit` or SIGTERM, which skip `atexit`."""
    real_exit, owner = os._exit, os.getpid()

    def finish_here() -> None:
        if os.getpid() == owner:
            finish()

    def finish_and_exit(status: int) -> NoReturn:
        try:
            finish_here()
        finally:
            real_exit(status)

    def on_termination(number: int, _: object) -> None:
        # A launcher may pass on a signal that this process has had too, which must not cut `finish` short.
        signal.signal(number, signal.SIG_IGN)
        os._exit(128 + number)

    atexit.register(finish_here)
    os._exit = finish_and_exit
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_termination)
