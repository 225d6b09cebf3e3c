"""A batch's runs. Each has a key, and is run once however often the batch is resumed."""

import math
import shlex
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kernelhone.agent import memory
from kernelhone.agent.jobs.gpu_slots import GpuSlot
from kernelhone.agent.jobs.job_client import JobClient, Log
from kernelhone.agent.jobs.scheduler import Task
from kernelhone.batches import Batch, BatchStore, Job, LostItem
from kernelhone.errors import InputError, JobLostError, ModelError, StorageError
from kernelhone.ledger import Ledger, Run
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.settings import Settings, Workload, amended

# The most of the driver's time that `save_if_due` may take.
_SAVING_SHARE = 0.01


class OutOfTimeError(Exception):
    """The batch's budget leaves no time for this job."""


class Journal:
    """The batch in memory, which several threads add to, and which is saved as they do."""

    def __init__(self, store: BatchStore, batch: Batch, log: Log) -> None:
        self.store, self.batch, self.log = store, batch, log
        self.lock, self._counted = threading.RLock(), time.monotonic()
        self._due = self._counted

    @property
    def spent_s(self) -> float:
        return self.batch.spent_s + time.monotonic() - self._counted

    @property
    def left_s(self) -> float:
        """The time that jobs may still take. Those that publishing asks of a finished batch have no such limit."""
        return math.inf if self.batch.finished or self.batch.until_s is None else self.batch.until_s - self.spent_s

    def save(self) -> None:
        with self.lock:
            self.batch.spent_s, self._counted = self.spent_s, time.monotonic()
            self.store.save(self.batch)
            self._due = self._counted + (time.monotonic() - self._counted) / _SAVING_SHARE

    def save_if_due(self) -> None:
        """Saves what could be worked out again from the jobs. The larger the batch, the less often it is saved."""
        with self.lock:
            if time.monotonic() >= self._due:
                self.save()

    def stored(self, job: Job) -> Run | None:
        ledger = self.store.ledger(job.run)
        return ledger.run() if job.run and (ledger.folder / "run.json").exists() else None

    def note(self, item: str, why: str) -> None:
        with self.lock:
            if (fault := LostItem(item=item, why=why)) not in self.batch.faults:
                self.batch.faults.append(fault)
                self.log(f"{item}: {why}")
                self.save()


def settings_for(batch: Batch, workload: Workload) -> Settings:
    own: dict[str, Any] = {"workloads": [], "site": [], "probe": None}
    if workload.tests or workload.metric or workload.step or workload.client:
        own |= {"metric": None, "metric_goal": None, "step": None}
    if workload.tests or workload.step:
        own |= {"client": None, "ready": None}
    if workload.tests:
        own |= {"test": workload.command}
    return amended(batch.settings.model_copy(update=own), workload.own_settings)


def new_run(journal: Journal, workload: Workload, settings: dict[str, Any], **fields: Any) -> tuple[Ledger, Run]:
    repo, words = journal.store.repo, shlex.split(workload.command)
    if not ((folder := (repo / workload.folder).resolve()).is_dir() and folder.is_relative_to(repo)):
        raise InputError(f"its folder `{workload.folder}` is not a folder of the repository")
    own = settings_for(journal.batch, workload).model_copy(update=settings)
    is_script = len(words) == 1 and words[0].endswith(".py")
    command = [workload_python(), *words] if is_script else words
    ledger, cwd = Ledger.create(repo), str(folder.relative_to(repo))
    known = {"id": ledger.run_id, "batch": journal.batch.id, "timed": not workload.tests}
    known |= {"root_commit": memory.root_commit(repo)}
    return ledger, Run.model_validate(known | fields | {"command": command, "cwd": cwd, "settings": own})


class Jobs:
    def __init__(self, journal: Journal, client: JobClient) -> None:
        self.journal, self.client = journal, client

    def submit(self, key: str, label: str, priority: float, create: Callable[[], tuple[Ledger, Run]]) -> Future[Job]:
        """Schedules the run with this key, unless it has ended. `create` is called once a slot is free."""
        job = self.journal.batch.jobs.get(key)
        run = self.journal.stored(job) if job and not job.fault else None
        task = Task(label, lambda slot, afresh: self._work(key, label, create, slot, afresh), priority)
        if job and (job.fault or (run and run.finished)):
            task.result.set_result(job)
        else:
            task.prefers = run.seat if run else ""
            self.client.scheduler.submit(task)
        return task.result

    def wait(self, future: Future[Job]) -> Job:
        try:
            return future.result()
        except JobLostError as error:
            return Job(run="", fault=f"its job was lost at every try: {error}")

    def _work(self, key: str, label: str, create: Callable[[], tuple[Ledger, Run]], slot: GpuSlot, afresh: bool) -> Job:
        journal, job = self.journal, self.journal.batch.jobs.get(key, Job(run=""))
        ledger = None
        try:
            if run := journal.stored(job):
                ledger = journal.store.ledger(job.run)
                run.settings = _with_latest_model(run.settings, journal.batch.settings)
            else:
                ledger, run = create()
                ledger.save_run(run)
                job = self._save_job(key, Job(run=run.id))
            afresh = afresh or not run.seat
            journal.log(f"{label}: run {run.id} {'starts' if afresh else 'resumes'} on {slot.name}")
            self.client.run_job(ledger, run, slot, afresh, lambda line: journal.log(f"{label}: {line}"))
            if run.kind == "verify" and is_unjudged(finished := ledger.run()):
                # As a fault, it is not reused by the next batch.
                job = Job(run=job.run, fault=finished.reason)
        except (ModelError, StorageError):
            raise
        except InputError as error:
            if ledger and not _has_results(ledger):
                ledger.discard()
            job = Job(run=job.run, fault=" ".join([f"{error.cause}.", *error.advice.splitlines()]))
        return self._save_job(key, job)

    def _save_job(self, key: str, job: Job) -> Job:
        with self.journal.lock:
            self.journal.batch.jobs[key] = job
        self.journal.store.save_job(key, job)
        self.journal.save_if_due()
        return job


def is_unjudged(run: Run) -> bool:
    """Whether the run's time ran out before it could say if its change holds."""
    return run.ran_out_of_time and not run.end_to_end


def _has_results(ledger: Ledger) -> bool:
    return bool(ledger.candidates() or ledger.conversations() or ledger.usage().requests)


def _with_latest_model(own: Settings, latest: Settings) -> Settings:
    """Takes the model's settings from the batch, since `resume` may have changed the model or turned it off."""
    changes = latest.model_dump(include={"model", "context_tokens"})
    return own.model_copy(update=changes | {"token_limit": min(own.token_limit, latest.token_limit)})
