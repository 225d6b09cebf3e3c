"""Runs a server under load: starts it, waits until it is ready, runs its client, and stops it.

This is a script, run as `python -I -S serving.py READY CLIENT SERVER...`, so that the whole is one workload's command.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
import urllib.request

_POLL_S = 0.1
_EXIT_S = 60
# A server that is being timed has paid for its start, so it gets a load to warm it up and then this many.
_TIMED_LOADS = 3


def _answers(ready: str) -> bool:
    """Whether the URL answers with success, or the port takes a connection."""
    try:
        if ready.isdigit():
            socket.create_connection(("localhost", int(ready)), timeout=1).close()
        else:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(ready, timeout=5).close()
    except OSError:
        return False
    return True


def _forward(server: subprocess.Popen[str], pattern: str | None, has_printed: threading.Event) -> None:
    assert server.stdout
    for line in server.stdout:
        print(line, end="", flush=True)
        if pattern and re.search(pattern, line):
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


def main() -> None:
    ready, client, *command = sys.argv[1:]
    is_address, has_printed = ready.isdigit() or "://" in ready, threading.Event()
    if is_address and _answers(ready):
        sys.exit(f"something already answers at {ready}, so stop that server or give this one another port")
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    server = subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    reader = threading.Thread(target=_forward, args=(server, None if is_address else ready, has_printed), daemon=True)
    reader.start()
    try:
        while not (_answers(ready) if is_address else has_printed.is_set()):
            if server.poll() is not None:
                reader.join(1)
                sys.exit(f"the server exited with status {server.returncode} before it was ready")
            time.sleep(_POLL_S)
        is_timed = json.loads(os.environ["_KERNELHONE_JOB"])["mode"] == "timed_run"
        for number in range(1 + _TIMED_LOADS if is_timed else 1):
            _load(client, is_warm_up=is_timed and not number)
        if server.poll():
            sys.exit(f"the server exited with status {server.returncode} under its load")
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_EXIT_S)


if __name__ == "__main__":
    main()
