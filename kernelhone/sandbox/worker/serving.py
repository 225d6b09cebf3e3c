"""Runs a server under load: starts it, waits until it is ready, runs its client, and stops it.

This is a script, run as `python -I -S serving.py READY CLIENT SERVER...`, so that the whole is one workload's command.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

_POLL_S = 0.1
_EXIT_S = 60
# A server that is being timed has paid for its start, so it gets a load to warm it up and then this many.
_TIMED_LOADS = 3


def _why_no_answer(ready: str) -> str:
    """Empty if the URL answers with success, or the port takes a connection."""
    try:
        if ready.isdigit():
            socket.create_connection(("localhost", int(ready)), timeout=1).close()
        else:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(ready, timeout=5).close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"the last try of {ready} gave {error}"
    return ""


def _forward(server: subprocess.Popen[str], pattern: str | None, has_printed: threading.Event) -> None:
    assert server.stdout
    for line in server.stdout:
        print(line, end="", flush=True)
        # A line that was copied from a log may not match itself as a regular expression.
        if pattern and (pattern in line or re.search(pattern, line)):
            has_printed.set()


def _load(client: str, is_warm_up: bool) -> None:
    # The client is no part of what is profiled.
    variables = {name: value for name, value in os.environ.items() if name != "_KERNELHONE_JOB"}
    began = time.perf_counter()
    done = subprocess.run(shlex.split(client), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    time_s = time.perf_counter() - began
    if done.returncode or not is_warm_up:
        print(done.stdout.decode(errors="replace"), flush=True)
    if done.returncode:
        sys.exit(f"the client exited with status {done.returncode}")
    if not is_warm_up:
        print(f"the load took {time_s:.4f} s", flush=True)


def _parents() -> dict[int, int]:
    """The parent of each process that has not ended."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found[int(pid)] = int(parent)
    return found


def _stop(server: subprocess.Popen[str]) -> None:
    """Ends the server's descendants too, since a shell passes no signal on, and lets them write their reports."""
    parents, family = _parents(), [server.pid] if server.poll() is None else []
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    for pid in family:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _EXIT_S
    while (server.poll() is None or _parents().keys() & family) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def main() -> None:
    ready, client, *command = sys.argv[1:]
    is_address, has_printed = ready.isdigit() or ready.startswith(("http://", "https://")), threading.Event()
    job = json.loads(os.environ["_KERNELHONE_JOB"])
    # The orchestrator reads this if time runs out first.
    not_ready = Path(job["out"], "not-ready")

    def why_not_ready() -> str:
        if is_address:
            return _why_no_answer(ready)
        return "" if has_printed.is_set() else f"it printed no line that matches `{ready}`"

    if is_address and not why_not_ready():
        sys.exit(f"something already answers at {ready}, so stop that server or give this one another port")
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    server = subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    reader = threading.Thread(target=_forward, args=(server, None if is_address else ready, has_printed), daemon=True)
    reader.start()
    try:
        while why := why_not_ready():
            not_ready.with_suffix(".draft").write_text(why, errors="replace")
            not_ready.with_suffix(".draft").replace(not_ready)
            if server.poll() is not None:
                reader.join(1)
                sys.exit(f"the server exited with status {server.returncode} before it was ready")
            time.sleep(_POLL_S)
        not_ready.unlink(missing_ok=True)
        is_timed = job["mode"] == "timed_run"
        for number in range(1 + _TIMED_LOADS if is_timed else 1):
            _load(client, is_warm_up=is_timed and not number)
        if server.poll():
            sys.exit(f"the server exited with status {server.returncode} under its load")
    finally:
        _stop(server)


if __name__ == "__main__":
    main()
