"""Forks workers from a process of the workload's own Python, which pays for importing torch once."""

import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelhone.errors import WorkerLostError
from kernelhone.sandbox.processes import Process, last_lines

_START_S = 300


class ForkServer:
    def __init__(self, start: Callable[[int], Process]) -> None:
        """`start` gets the descriptor that the server is to take orders on."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(_START_S)
        with theirs:
            self._process = start(theirs.fileno())
        # A candidate writes its results here and the baseline reads them. It vanishes with the last process.
        self._exchange = os.memfd_create("kernelhone-results")

    @property
    def alive(self) -> bool:
        return self._process.status is None

    def fork(self, order: dict[str, Any], log: Path) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        try:
            with theirs, log.open("ab") as output:
                descriptors = [theirs.fileno(), self._exchange, output.fileno()]
                socket.send_fds(self._control, [b"fork"], descriptors)
            pid = int(self._control.recv(32))
            ours.sendall(json.dumps(order).encode() + b"\n")
            return pid, ours
        except (OSError, ValueError) as error:
            ours.close()
            raise WorkerLostError(f"no worker could be started: {last_lines(self._process.log, 1) or error}") from None

    def close(self) -> None:
        self._process.kill()
        self._control.close()
        os.close(self._exchange)
