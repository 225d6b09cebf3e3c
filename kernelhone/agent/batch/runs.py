"""Starts and resumes batches."""

import contextlib
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from kernelhone import storage
from kernelhone.agent import preflight
from kernelhone.agent.batch import branch, combine, planning, reuse, workloads
from kernelhone.agent.batch.budget import SEARCH_SHARE, Budget
from kernelhone.agent.batch.cross_check import CrossChecker
from kernelhone.agent.batch.jobs import Jobs, Journal, settings_for
from kernelhone.agent.batch.search import Searcher
from kernelhone.agent.jobs import job_client
from kernelhone.agent.runs import Log, resumable
from kernelhone.batches import Batch, BatchStore, LostItem
from kernelhone.errors import InputError
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.inventory import take_inventory
from kernelhone.manifest import check_base
from kernelhone.publish.commits import Repository
from kernelhone.records import UserRequest
from kernelhone.sandbox.repo import checkout, formatter
from kernelhone.sandbox.repo.snapshot import snapshot
from kernelhone.sandbox.repo.workspace import Workspaces
from kernelhone.settings import Settings, amended, load_settings

_MAX_THREADS = 2048


def formatter_for(repo: Path, settings: Settings, faults: list[LostItem]) -> str:
    command = formatter.detect(repo) if settings.formatter is None else settings.formatter
    if not command or formatter.is_installed(command, repo):
        return command
    if settings.formatter:
        raise InputError(f"the formatter `{command}` is not installed", 'Install it, or set `formatter = ""`.')
    faults.append(LostItem(item=command, why="the repository uses it, and it is not installed: nothing is formatted"))
    return ""


def start(folder: Path, flags: dict[str, Any], log: Log, is_fresh: bool = False) -> BatchStore:
    settings = load_settings(repo := checkout.find_repo(folder.resolve()), flags)
    preflight.check_settings(settings, proposes=True, wish=UserRequest())
    kernels, faults = take_inventory(repo)
    if not (found := settings.workloads or workloads.discover(repo, kernels)):
        raise InputError(
            f"{repo} has {len(kernels)} Triton kernels, and no test file or benchmark script that imports one",
            "Name a command with --workload, or draft the settings with `kernelhone init`.",
        )
    formatter_command = formatter_for(repo, settings, faults)
    batch = Batch(
        id="",
        settings=settings.model_copy(update={"workloads": []}),
        workloads=found,
        kernels=kernels,
        formatter=formatter_command,
        faults=faults,
        head=Repository(repo).find("HEAD"),
        search_until_s=SEARCH_SHARE * settings.batch_budget,
        until_s=settings.batch_budget,
    )
    # A workload with bad settings of its own is refused before anything is stored.
    for workload in found:
        settings_for(batch, workload)
    store = BatchStore.create(repo)
    batch.id, batch.is_fresh = store.batch_id, is_fresh
    try:
        with store.locked():
            snapshot(repo, store.pinned)
            store.save(batch)
            log(f"batch {batch.id}: {len(kernels)} kernels, {len(found)} workloads")
            _finish(Journal(store, batch, log))
    except BaseException as error:
        failed_on_bad_input = type(error) is InputError and not batch.surveys
        if failed_on_bad_input or not store.file.exists():
            store.discard()
        raise
    return store


def resume(store: BatchStore, budget: str | None, log: Log, **flags: Any) -> None:
    """Resumes a batch. `budget` is the time to spend from now. `flags` replace model and back end settings."""
    with store.locked():
        if (batch := store.batch()).finished:
            return log(f"batch {batch.id} has already finished")
        if not store.pinned.exists():
            raise InputError(f"batch {batch.id} cannot be resumed: its pinned base in {store.work} is gone")
        batch.settings = amended(batch.settings, flags)
        if budget:
            more_s = amended(batch.settings, {"batch_budget": budget}).batch_budget
            batch.search_until_s = batch.spent_s + SEARCH_SHARE * more_s
            batch.until_s = batch.spent_s + more_s
        log(f"resuming batch {batch.id}")
        return _finish(Journal(store, batch, log))


@contextlib.contextmanager
def _running(journal: Journal) -> Iterator[tuple[Jobs, ThreadPoolExecutor]]:
    """Opens the job client and a thread pool. On exit the jobs stop first, which frees the threads waiting on them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(resumable(journal.batch.id))
        stack.enter_context(storage.named_faults(journal.store.work))
        stack.callback(journal.save)
        threads = stack.enter_context(ThreadPoolExecutor(_MAX_THREADS))
        client = stack.enter_context(job_client.opened(journal.store, journal.batch.settings, journal.note))
        yield Jobs(journal, client), threads


def _finish(journal: Journal) -> None:
    store, batch, code = journal.store, journal.batch, Codebase(journal.store.pinned)
    check_base(store)
    with _running(journal) as (jobs, threads):
        if not batch.surveys:
            _plan(jobs, code)
        cross_checker = CrossChecker(jobs, code, planning.read_profiles(store, batch.surveys))
        searcher = Searcher(cross_checker, Budget(journal, len(jobs.client.scheduler)), Workspaces(store))
        open_sites = [outcome for outcome in batch.outcomes if outcome.needs_search]
        for done in as_completed([threads.submit(searcher.settle, outcome) for outcome in open_sites]):
            done.result()
        combine.settle(cross_checker)
    branch.commit(journal)
    batch.finished = True
    journal.save()
    shutil.rmtree(store.work, ignore_errors=True)


def _plan(jobs: Jobs, code: Codebase) -> None:
    journal, batch = jobs.journal, jobs.journal.batch
    if not (profile_runs := planning.profile_workloads(jobs)):
        raise InputError(
            "no workload can be run", "\n".join(f"{fault.item}: {fault.why}" for fault in batch.faults[-20:])
        )
    profiles = planning.read_profiles(journal.store, profile_runs)
    planning.mark_reached(batch.kernels, code, profiles)
    batch.outcomes = planning.plan(batch, code, profiles)
    if not batch.is_fresh:
        reuse.reuse_earlier_results(journal, Budget(journal, len(jobs.client.scheduler)))
    batch.surveys = profile_runs
    journal.save()
