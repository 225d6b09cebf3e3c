"""Starts and resumes runs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelhone.agent import handover, memory, preflight, runner, single_file, working_tree
from kernelhone.agent.jobs.job_client import run_as_job
from kernelhone.agent.proposers import edits_to_proposal
from kernelhone.agent.proposers.base import Proposer
from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.errors import InputError, ModelError, NoHostError
from kernelhone.evals.judge import gates
from kernelhone.evidence import Symbol
from kernelhone.kernels import kernelbench
from kernelhone.ledger import Ledger, Run
from kernelhone.records import Record, UserRequest
from kernelhone.sandbox.backends.registry import backend_for
from kernelhone.sandbox.repo import checkout, packages, patches
from kernelhone.sandbox.repo.against import Against
from kernelhone.sandbox.repo.command import Command
from kernelhone.sandbox.repo.workspace import Workspaces
from kernelhone.settings import amended, load_settings

Log = Callable[[str], None]


@dataclass
class Request:
    """A run to start. `folder` is where the command runs, anywhere in the repository, and `flags` are settings."""

    kind: Literal["profile", "optimize", "verify"]
    folder: Path
    command: list[str]
    flags: dict[str, Any]
    patch: Path | None = None
    record: Record | None = None
    user_request: UserRequest = field(default_factory=UserRequest)
    # Whether candidates are submitted from outside, one by one.
    receives: bool = False
    # The commit or branch against which `verify` judges the working tree, in place of a patch.
    against: str | None = None
    # The one site to search, of all that are profiled.
    only: Symbol | None = None
    # Whether a model's code will be judged on this run's profile, which is then made under isolation too.
    is_for_a_model: bool = False


def start(request: Request, log: Log, proposer: Proposer | None = None) -> Ledger:
    with _created(request, log, proposer, may_be_remote=proposer is None) as (ledger, run):
        _finish(ledger, run, log, proposer)
    return ledger


@contextlib.contextmanager
def begun(
    request: Request, log: Log, proposer: Proposer | None = None, profiled: Ledger | None = None
) -> Iterator[runner.GraphRunner]:
    """Opens a new run on this machine, and leaves its first step to the caller.

    It takes its source and its profile from `profiled`, which is an open run of the same command, if one is given.
    """
    with (
        _created(request, log, proposer, may_be_remote=False, profiled=profiled) as (ledger, run),
        resumable(ledger.run_id),
        runner.opened(ledger, run, log, proposer) as graph_runner,
    ):
        graph_runner.context.given_profile = profiled.run().profile if profiled else None
        yield graph_runner


@contextlib.contextmanager
def _created(
    request: Request, log: Log, proposer: Proposer | None, may_be_remote: bool, profiled: Ledger | None = None
) -> Iterator[tuple[Ledger, Run]]:
    """Creates the run and holds its lock. If the input turns out to be bad, no trace of the run is left."""
    began = time.monotonic()
    location = single_file.locate(request.folder.resolve(), request.command)
    repo = checkout.find_repo(location.folder)
    # A repository's settings describe its own workload, which a problem is not.
    settings = (
        load_settings(repo, request.flags | kernelbench.SETTINGS)
        if location.is_problem
        else load_settings(single_file.root(request.folder.resolve()), request.flags)
    )
    if backend_for(settings).is_remote and not may_be_remote:
        raise InputError(
            f"this cannot run on the back end `{settings.backend}`",
            "Run it on the GPU host itself, or here with KERNELHONE_BACKEND=local.",
        )
    preflight.check_settings(
        settings, proposes=request.kind == "optimize" and not request.receives, wish=request.user_request
    )
    if request.record:
        edits_to_proposal.check_record(request.record)
    patch = patches.read_patch(request.patch) if request.patch else None
    against = Against(repo, request.against) if request.against else None
    ledger = Ledger.create(repo)
    run = Run(
        id=ledger.run_id,
        kind=request.kind,
        command=location.command,
        cwd=str(location.folder.relative_to(repo)),
        settings=settings.model_copy(update={"workloads": []}),
        root_commit=memory.root_commit(repo),
        offered_record=request.record,
        wish=request.user_request,
        receives=request.receives,
        only=request.only,
        single_file=location.single_file,
        is_problem=location.is_problem,
    )
    try:
        with ledger.locked():
            if not backend_for(settings).is_remote:
                has_custom_proposer = proposer is not None and not isinstance(proposer, BuiltinProposer)
                preflight.admit(run, repo, log, has_custom_proposer or request.is_for_a_model)
            if profiled:
                handover.copy_work(profiled, ledger, run)
            workspaces = Workspaces(ledger)
            if not profiled:
                _pin_packages(run, workspaces, patch or b"")
            if against:
                run.against = against.commit
                files = against.judged(run.command, location.folder, log)
                files = working_tree.without_bystanders(files, against.old_sources, workspaces.base, log)
                run.offered = ledger.store(against.rewind(workspaces, files))
                if not run.offered:
                    raise InputError(f"the working tree has no change against {request.against} that can be judged")
            if patch:
                run.offered = ledger.store(patches.apply_patch(workspaces, patch, run.cwd, log))
            run.spent_s = time.monotonic() - began
            ledger.save_run(run)
            log(f"run {run.id}")
            yield ledger, run
    except BaseException as error:
        is_bad_input = type(error) is InputError and not (ledger.candidates() or ledger.conversations())
        if is_bad_input or not (ledger.folder / "run.json").exists():
            ledger.discard()
        raise


def _pin_packages(run: Run, workspaces: Workspaces, patch: bytes) -> None:
    """Pins the installed packages that the settings or the patch name. Profiling finds any others."""
    cwd = workspaces.repo / run.cwd
    for name in dict.fromkeys([*run.settings.package, *packages.named_in(patch, workspaces.base)]):
        if installed := packages.locate(name, Command.parse(run.command, cwd), cwd):
            run.packages[name] = packages.pin(workspaces.base, name, installed)
        elif name in run.settings.package:
            raise InputError(
                f"--package {name}: the workload's Python has no such package", "Give the name that is imported."
            )


def _finish(ledger: Ledger, run: Run, log: Log, proposer: Proposer | None = None) -> None:
    with resumable(ledger.run_id):
        if backend_for(run.settings).is_remote:
            return run_as_job(ledger, run, log)
        with runner.opened(ledger, run, log, proposer) as graph_runner:
            return graph_runner.finish()


@contextlib.contextmanager
def resumable(name: str) -> Iterator[None]:
    """Tells the user how to go on with the run or the batch of that id."""
    try:
        yield
    except (ModelError, NoHostError) as error:
        advice = f"Nothing is lost. Go on with: kernelhone resume {name}"
        if isinstance(error, ModelError):
            advice += "\nAdd --token-limit 0 to finish without the model."
        raise type(error)(error.cause, f"{error.advice}\n{advice}".strip()) from None


def resume(folder: Path, run_id: str | None, budget: str | None, log: Log, **flags: Any) -> Ledger:
    """Finishes a stopped run. `budget` replaces the time that it had left, and `flags` replace its model's settings.

    Given a `budget`, it also takes up a finished run whose verdict is open because its time ran out.
    """
    ledger = single_file.find(folder, run_id)
    with ledger.locked():
        run = ledger.run()
        if run.finished and not (budget and run.can_go_on):
            log(f"run {run.id} has {'spent its budget' if run.can_go_on else 'already finished'}")
            return ledger
        if run.batch:
            raise InputError(f"run {run.id} belongs to a batch", f"Go on with: kernelhone resume {run.batch}")
        if not ledger.pinned.exists():
            raise InputError(f"run {run.id} cannot be resumed: its pinned base in {ledger.work} is gone")
        if flags.get("model") and not run.settings.uses_model:
            raise InputError(f"run {run.id} began with no model", "Start another with: kernelhone optimize --model …")
        run.settings = amended(run.settings, flags)
        if budget:
            more_s = load_settings(ledger.repo, {"budget": budget}).budget
            run.settings = run.settings.model_copy(update={"budget": run.spent_s + more_s})
        if run.finished:
            _reopen(ledger, run)
        log(f"resuming run {run.id}")
        _finish(ledger, run, log)
    return ledger


def _reopen(ledger: Ledger, run: Run) -> None:
    """Takes back the verdict of a run whose time ran out. Without checkpoints, it goes on from its ledger."""
    for candidate in (candidates := ledger.candidates()):
        # A new win could not join those that are already being timed.
        was_being_judged = candidate is candidates[-1] and candidate.left_for_later and not run.pairs
        if candidate.is_finalist or was_being_judged:
            gates.reopen(candidate)
            ledger.save(candidate)
    for file in ledger.folder.glob(f"{ledger.checkpoints.name}*"):
        file.unlink()
    run.verdict, run.reason, run.end_to_end, run.ran_out_of_time = None, "", None, False
    run.passes = [skip for skip in run.passes if not skip.ran_out_of_time]
    ledger.save_run(run)


def apply(ledger: Ledger) -> bool:
    """Writes the run's change into the checkout if it was accepted, and returns whether it was."""
    run = ledger.run()
    if run.verdict == "accepted":
        checkout.apply(*single_file.destination(ledger, run))
    return run.verdict == "accepted"
