"""Runs of the workload that take turns on the GPU, timed by the orchestrator's own clock."""

import contextlib
import math
import selectors
import signal
import socket
import time

from kernelhone import cancel
from kernelhone.errors import WorkerLostError
from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.process.processes import Limits, Process, signal_group
from kernelhone.sandbox.protocol import Turn
from kernelhone.sandbox.requests import Pairing

_EXIT_POLL_S = 0.05
_LIMIT_POLL_S = 2.0


class Side:
    """One run of a pair. Between its turns all its processes are stopped, so that no data loader works ahead.

    A run with several ranks is never held up, since one rank may be waiting for another.
    """

    def __init__(self, listener: socket.socket, process: Process, limits: Limits, pairing: Pairing) -> None:
        self._turns: list[Turn] = []
        # With several ranks, each one's turns, with the moments at which they ended.
        self._ends: dict[socket.socket, list[tuple[float, Turn]]] | None = {} if pairing.ranks > 1 else None
        self.failure = ""
        self.finished = False
        self._listener, self._process, self._limits = listener, process, limits
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._waiting: socket.socket | None = None
        self._began = time.perf_counter()
        self._spent_s = 0.0
        self._last_stop = max(pairing.stops, default=math.inf)

    @property
    def turns(self) -> list[Turn]:
        """The run's turns. One of several ranks ends when the slowest rank has ended it."""
        if not self._ends:
            return self._turns
        most = max(map(len, self._ends.values()))
        turns, last_s = [], 0.0
        for ends in zip(*(own for own in self._ends.values() if len(own) == most), strict=True):
            end_s, slowest = max(ends, key=lambda end: end[0])
            compile_s = max(turn.compile_s for _, turn in ends)
            turns.append(slowest.model_copy(update={"elapsed_s": end_s - last_s, "compile_s": compile_s}))
            last_s = end_s
        return turns

    @property
    def starting_or_ending(self) -> bool:
        return not self.turns or self.turns[-1].kind == "left" or self.turns[-1].steps >= self._last_stop

    def release(self) -> None:
        signal_group(self._process.pid, signal.SIGCONT)
        self._began = time.perf_counter()
        if self._waiting:
            with contextlib.suppress(OSError):
                self._waiting.send(b".")
            self._waiting = None

    def wait(self) -> None:
        """Waits until the run reaches its next stop, or ends."""
        checked = self._began
        try:
            while not self.finished and not self._receive():
                cancel.check()
                self.finished = self._process.status is not None
                if (now := time.perf_counter()) - checked > _LIMIT_POLL_S:
                    checked = now
                    self._limits.enforce(self._process.pid, self._spent_s + now - self._began)
        except WorkerLostError as error:
            self.failure, self.finished = str(error), True
            self._process.kill()

    def _receive(self) -> bool:
        for key, _ in self._selector.select(_EXIT_POLL_S):
            elapsed_s = time.perf_counter() - self._began
            connection = key.fileobj
            assert isinstance(connection, socket.socket)
            if connection is self._listener:
                self._selector.register(connection.accept()[0], selectors.EVENT_READ)
                continue
            try:
                turn = Turn.model_validate_json(connection.recv(1 << 16))
            except (OSError, ValueError):
                self._selector.unregister(connection)
                connection.close()
                continue
            if self._ends is not None:
                self._ends.setdefault(connection, []).append((elapsed_s, turn))
                with contextlib.suppress(OSError):
                    connection.send(b".")
                continue
            signal_group(self._process.pid, signal.SIGSTOP)
            turn.elapsed_s, self._waiting = elapsed_s, connection
            self._turns.append(turn)
            self._spent_s += elapsed_s
            return True
        return False

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()


def take_turns(sides: list[Side]) -> None:
    """Runs the sides in turn until all have ended. The order flips each round, so none always follows another."""
    with contextlib.ExitStack() as timing:
        while running := [side for side in sides if not side.finished]:
            cancel.check()
            if together := all(side.starting_or_ending for side in running):
                timing.close()
            else:
                timing.enter_context(gpu_lock.held(drained=True))
            for group in [running] if together else [[side] for side in running]:
                for side in group:
                    side.release()
                for side in group:
                    side.wait()
            sides = sides[::-1]
