"""Forks workers from a process of the workload's own Python, which pays for importing torch once."""

import json
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from kernelhone import cancel
from kernelhone.errors import WorkerLostError
from kernelhone.sandbox.process.output import Output
from kernelhone.sandbox.process.processes import POLL_S, Process

_START_S = 300


class ForkServer:
    def __init__(self, start: Callable[[int], Process]) -> None:
        """`start` gets the descriptor that the server is to take requests on."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = start(theirs.fileno())
        self._control.settimeout(_START_S)
        self._requesting = threading.Lock()
        self._has_started = False

    @property
    def alive(self) -> bool:
        """Between requests, the control socket has something to read only if its other end is gone."""
        with self._requesting:
            return self._process.status is None and not self._is_readable(0)

    def _is_readable(self, wait_s: float) -> bool:
        (poller := select.poll()).register(self._control, select.POLLIN)
        return bool(poller.poll(1000 * wait_s))

    def _await_start(self) -> None:
        """Waits for the first answer, which comes only after the server's imports."""
        began = time.monotonic()
        try:
            while not (self._has_started or self._is_readable(POLL_S)):
                cancel.check()
                if time.monotonic() - began > _START_S:
                    raise TimeoutError("timed out")
        except BaseException:
            # Its late answer would be taken for the answer to the next request. It has no workers yet.
            self._process.kill()
            raise
        self._has_started = True

    def fork(self, request: dict[str, Any], results: int) -> tuple[int, socket.socket, Output]:
        """`results` is the descriptor of the memory in which workers exchange tensors."""
        (ours, theirs), output = socket.socketpair(), Output()
        try:
            with theirs, self._requesting:
                socket.send_fds(self._control, [b"fork"], [theirs.fileno(), results, output.descriptor])
                self._await_start()
                pid = int(self._control.recv(32))
            ours.sendall(json.dumps(request).encode() + b"\n")
            return pid, ours, output
        except (OSError, ValueError) as error:
            ours.close()
            cause = self._process.output.last_lines(1) or error
            raise WorkerLostError(f"no worker could be started: {cause}") from None
        finally:
            output.handed_over()

    def close(self) -> None:
        self._process.kill()
        self._control.close()
