"""Executes one request, in the job process."""

import contextlib
import os
import queue
import shutil
import signal
import socket
import threading
from collections.abc import Iterator
from typing import BinaryIO

from kernelhone import cache, storage
from kernelhone.agent import preflight, runner
from kernelhone.agent.jobs import protocol, remote_workdir
from kernelhone.agent.jobs.handshake import LINE_PREFIX
from kernelhone.agent.jobs.llm_proxy import ProxyClient
from kernelhone.agent.jobs.protocol import (
    ArchiveChunk,
    ArchiveRequest,
    Ended,
    JobMessage,
    JobRequest,
    ModelReply,
    Progress,
)
from kernelhone.errors import InputError, ModelError, StorageError
from kernelhone.ledger import Ledger, Run


class _Driver:
    """The job's connection to the driver."""

    def __init__(self, request: JobRequest, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._outgoing, self._sending = outgoing, threading.RLock()
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.mirror: remote_workdir.LedgerMirror | None = None
        payload = request.payload
        self.proxy = ProxyClient(payload.model_host, payload.prefers_responses, self.send) if payload else None
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def send(self, message: JobMessage) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._outgoing.write(message.line())
            self._outgoing.flush()

    def log(self, line: str) -> None:
        with self._sending:
            self.send(Progress(log_line=line, files=self.mirror.changes() if self.mirror else {}))

    def archive(self) -> Iterator[bytes]:
        self.send(ArchiveRequest())
        return iter(self._chunks.get, b"")

    def _listen(self, incoming: BinaryIO) -> None:
        try:
            for line in incoming:
                message = protocol.read(line.removeprefix(LINE_PREFIX))
                if isinstance(message, ArchiveChunk):
                    self._chunks.put(message.data)
                elif isinstance(message, ModelReply) and self.proxy:
                    self.proxy.receive(message)
        finally:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def execute(request_line: bytes, incoming: BinaryIO, outgoing: BinaryIO) -> None:
    request = protocol.read(request_line.removeprefix(LINE_PREFIX))
    assert isinstance(request, JobRequest)
    driver, ending = _Driver(request, incoming, outgoing), Ended()
    _use_slot(request)
    try:
        with storage.named_faults():
            _run(request, driver)
    except InputError as error:
        by_model, by_storage = isinstance(error, ModelError), isinstance(error, StorageError)
        ending = Ended(cause=error.cause, advice=error.advice, by_model=by_model, by_storage=by_storage)
        if not (by_model or by_storage or request.payload):
            shutil.rmtree(Ledger(request.repo, request.run.id).work, ignore_errors=True)
    driver.send(ending)


def _run(request: JobRequest, driver: _Driver) -> None:
    if request.payload:
        with remote_workdir.opened(request, driver.archive) as (ledger, run):
            driver.mirror = remote_workdir.LedgerMirror(ledger)
            try:
                _finish(ledger, run, driver)
            finally:
                driver.log("")
    else:
        ledger = Ledger(request.repo, request.run.id)
        remote_workdir.pin(request.base, ledger)
        _finish(ledger, request.run, driver)


def _use_slot(request: JobRequest) -> None:
    if request.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu
    # Hosts may share a home folder, and Triton's cache is not safe across them.
    slot_id = cache.digest(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), request.slot_index)[:12]
    os.environ["TRITON_CACHE_DIR"] = str(cache.location().parent / "compiled" / slot_id)


def _finish(ledger: Ledger, run: Run, driver: _Driver) -> None:
    with ledger.locked():
        if run.finished:
            return
        preflight.admit(run, ledger.repo, driver.log)
        ledger.save_run(run)
        with runner.opened(ledger, run, driver.log, transport=driver.proxy) as way:
            way.finish()
