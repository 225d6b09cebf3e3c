"""The driver's side of a job: it runs the job in a slot, and keeps the local ledger up to date."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelhone import atomic, cache, storage
from kernelhone.agent.jobs import gpu_slots, protocol
from kernelhone.agent.jobs.gpu_slots import GpuSlot
from kernelhone.agent.jobs.llm_proxy import ProxyServer
from kernelhone.agent.jobs.protocol import (
    LEDGER_FILE,
    ArchiveChunk,
    ArchiveRequest,
    Ended,
    JobMessage,
    JobPayload,
    JobRequest,
    ModelRequest,
    Progress,
)
from kernelhone.agent.jobs.scheduler import Scheduler, Task
from kernelhone.agent.llm.transport import DirectTransport
from kernelhone.errors import InputError, JobLostError, ModelError, NoHostError, StorageError
from kernelhone.ledger import Ledger, Run, Store
from kernelhone.manifest import check_base
from kernelhone.sandbox.backends import archive
from kernelhone.sandbox.backends.backend import Backend, Channel
from kernelhone.sandbox.backends.registry import backend_for
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.settings import Settings
from kernelhone.skills.loader import documents_in

Log = Callable[[str], None]
_CHUNK_BYTES = 1 << 20


class JobClient:
    """Runs jobs that share one pinned base."""

    def __init__(self, store: Store, settings: Settings, backend: Backend, scheduler: Scheduler) -> None:
        self._backend = backend
        self.scheduler, self._repo, self._base, self._settings = scheduler, store.repo, store.pinned, settings
        self.base_digest = archive.digest(self._base)
        self._open: set[Channel] = set()
        self._lock, self._packing, self._is_closed = threading.Lock(), threading.Lock(), False

    def close(self) -> None:
        """Stops every job, and leaves each fit to be resumed."""
        self.scheduler.close()
        with self._lock:
            self._is_closed = True
        with ThreadPoolExecutor(64) as pool:
            pool.map(lambda channel: channel.close(), list(self._open))
        self.scheduler.join()

    def run_job(self, ledger: Ledger, run: Run, slot: GpuSlot, afresh: bool, log: Log) -> None:
        """Runs a job to its end. A run resumes only in the slot where it began, so all its timings are of one GPU."""
        if afresh:
            run = ledger.start_over(run, slot.name)
        else:
            ledger.save_run(run)
        asks_model = run.kind == "optimize" and run.settings.model
        transport = DirectTransport(run.settings) if self._backend.is_remote and asks_model else None
        payload = self._payload(ledger, run, transport) if self._backend.is_remote else None
        with storage.named_faults(ledger.folder), self._channel(slot) as channel:

            def send(message: JobMessage) -> None:
                channel.send(message.line())

            gpu_slots.read_handshake(channel)
            send(
                JobRequest(
                    run=run, repo=self._repo, base=self._base, gpu=slot.gpu, slot_index=slot.index, payload=payload
                )
            )
            ending = self._serve(channel, send, ledger, ProxyServer(transport, send) if transport else None, log)
        if ending.by_storage:
            raise StorageError(f"at {slot.name}: {ending.cause}", ending.advice)
        if ending.cause:
            raise (ModelError if ending.by_model else InputError)(ending.cause, ending.advice)

    def _serve(
        self, channel: Channel, send: Callable[[JobMessage], None], ledger: Ledger, proxy: ProxyServer | None, log: Log
    ) -> Ended:
        messages = map(protocol.read, gpu_slots.lines(channel))
        while not isinstance(message := next(messages), Ended):
            if isinstance(message, Progress):
                _mirror(ledger, message.files)
                if message.log_line:
                    log(message.log_line)
            elif isinstance(message, ArchiveRequest):
                with self._packing:
                    packed = self._packed
                for start in [*range(0, len(packed), _CHUNK_BYTES), len(packed)]:
                    send(ArchiveChunk(data=packed[start : start + _CHUNK_BYTES]))
            elif isinstance(message, ModelRequest) and proxy:
                proxy.receive(message)
        return message

    @functools.cached_property
    def _packed(self) -> bytes:
        return archive.pack(self._base, self._repo, self._settings.remote_repo)

    def _payload(self, ledger: Ledger, run: Run, transport: DirectTransport | None) -> JobPayload:
        files = {f"sources/{run.offered[file]}": content for file, content in ledger.sources(run.offered).items()}
        if folder := self._settings.skills:
            for skill in [*folder.glob("*/SKILL.md"), *folder.glob("SKILL.md")]:
                home = skill.parent
                for file in documents_in(home):
                    files[f"skills/{home.resolve().name / file.relative_to(home)}"] = file.read_bytes()
        model = {"model_host": transport.host, "prefers_responses": transport.prefers_responses} if transport else {}
        digest = cache.digest(self.base_digest, self._repo.name, self._settings.remote_repo)[:16]
        return JobPayload(digest=digest, files=files, python=workload_python()).model_copy(update=model)

    @contextlib.contextmanager
    def _channel(self, slot: GpuSlot) -> Iterator[Channel]:
        with self._lock:
            if self._is_closed:
                raise JobLostError("it was stopped")
            self._open.add(channel := self._backend.start(slot.host, gpu_slots.JOB_MODULE))
        try:
            yield channel
        finally:
            channel.close()
            self._open.discard(channel)


def _mirror(ledger: Ledger, files: dict[str, bytes | None]) -> None:
    """Copies a remote ledger's files here. `run.json` is written last, since it says whether the run has finished."""
    if "run.json" not in files:
        return
    for file in [*ledger.folder.glob("candidates/*"), *ledger.folder.glob("conversations/*")]:
        if file.relative_to(ledger.folder).as_posix() not in files:
            file.unlink()
    for name, content in sorted(files.items(), key=lambda item: item[0] == "run.json"):
        if content is not None and LEDGER_FILE.fullmatch(name):
            atomic.write(ledger.folder / Path(name), content, private=name.endswith(".json"))


@contextlib.contextmanager
def opened(store: Store, settings: Settings, note: Callable[[str, str], None]) -> Iterator[JobClient]:
    with contextlib.closing(backend_for(settings)) as backend:
        slots, unusable = gpu_slots.find_slots(backend, settings.jobs_per_gpu)
        for host, why in unusable.items():
            note(host, f"it cannot be used: {why}")
        scheduler = Scheduler(slots, lambda slot: gpu_slots.is_alive(backend, slot.host), note)
        with contextlib.closing(JobClient(store, settings, backend, scheduler)) as client:
            yield client


def run_as_job(ledger: Ledger, run: Run, log: Log) -> None:
    """Finishes one run as a job, in the first free slot of its back end."""
    check_base(ledger)
    with opened(ledger, run.settings, lambda what, why: log(f"{what}: {why}")) as client:

        def work(slot: GpuSlot, afresh: bool) -> None:
            log(f"{'starting' if afresh else 'resuming'} on {slot.name}")
            client.run_job(ledger, run, slot, afresh, log)

        client.scheduler.submit(task := Task(f"run {run.id}", work, prefers=run.seat))
        try:
            task.result.result()
        except JobLostError as error:
            raise NoHostError(f"run {run.id} was lost at every try: {error}") from None
    shutil.rmtree(ledger.work, ignore_errors=True)
