"""Starts and resumes runs."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelhone.agent import journey, single
from kernelhone.agent.builtin import BuiltinProposer
from kernelhone.agent.model.client import address
from kernelhone.agent.model.drafting import read_recording
from kernelhone.agent.proposer import Proposer
from kernelhone.errors import InputError, ModelError
from kernelhone.evals.judge.counterexample import read_probe
from kernelhone.kernels import problems
from kernelhone.ledger import Ledger, Run
from kernelhone.records import Record, Wish
from kernelhone.sandbox import checkout, isolation, patches
from kernelhone.sandbox.command import Command
from kernelhone.sandbox.workspace import Workspaces
from kernelhone.settings import Settings, amended, load_settings
from kernelhone.skills.loader import read_skills

Say = Callable[[str], None]


@dataclass
class Request:
    """`folder` is where the command runs, anywhere in the repository. `flags` are settings."""

    kind: Literal["profile", "optimize", "verify"]
    folder: Path
    command: list[str]
    flags: dict[str, Any]
    patch: Path | None = None
    record: Record | None = None
    wish: Wish = field(default_factory=Wish)
    receives: bool = False


def start(request: Request, say: Say, proposer: Proposer | None = None) -> Ledger:
    with begun(request, say, proposer) as way:
        way.finish()
    return way.context.ledger


@contextlib.contextmanager
def begun(request: Request, say: Say, proposer: Proposer | None = None) -> Iterator[journey.Journey]:
    """A new run, before its first step. Bad input leaves no trace of it."""
    place = single.place(request.folder.resolve(), request.command)
    repo = checkout.find_repo(place.folder)
    # A repository's settings describe its own workload, which a problem is not.
    settings = (
        load_settings(repo, request.flags | problems.SETTINGS)
        if place.is_problem
        else load_settings(single.root(request.folder.resolve()), request.flags)
    )
    _check(settings, request, place)
    patch = patches.read_patch(request.patch) if request.patch else None
    asks_model = request.kind == "optimize" and settings.uses_model and not request.receives
    outsider = proposer is not None and not isinstance(proposer, BuiltinProposer)
    confinement = _isolation(settings, bool(patch), asks_model or outsider or request.receives)
    if confinement.startswith("none"):
        say(f"warning: the candidate's code runs with your own rights. Isolation: {confinement}")
    ledger = Ledger.create(repo)
    run = Run(
        id=ledger.run_id,
        kind=request.kind,
        command=place.command,
        cwd=str(place.folder.relative_to(repo)),
        settings=settings,
        offered_record=request.record,
        wish=request.wish,
        receives=request.receives,
        single_file=place.single_file,
        is_problem=place.is_problem,
        isolation=confinement,
    )
    try:
        with ledger.locked():
            workspaces = Workspaces(ledger)
            if patch:
                run.offered = ledger.store(patches.apply_patch(workspaces, patch))
            ledger.save_run(run)
            say(f"run {run.id}")
            with _resumable(ledger), journey.opened(ledger, run, say, proposer) as way:
                yield way
    except BaseException as error:
        is_bad_input = isinstance(error, InputError) and not (ledger.candidates() or ledger.conversations())
        if is_bad_input or not (ledger.folder / "run.json").exists():
            ledger.discard()
        raise


def _check(settings: Settings, request: Request, place: single.Place) -> None:
    read_skills(settings.skills)
    Command.parse(place.command, place.folder)
    if settings.test and request.kind != "profile":
        Command.parse(shlex.split(settings.test), place.folder)
    if settings.probe:
        read_probe(settings.probe)
    if request.kind == "optimize" and not request.receives:
        if not settings.uses_model and (request.wish.text or not settings.rules):
            raise InputError("nothing would propose a change", "Name a model with --model, or leave the rules on.")
        _check_model(settings)


def _check_model(settings: Settings) -> None:
    if settings.replay:
        read_recording(settings.replay)
    elif settings.model:
        address()


def _isolation(settings: Settings, has_patch: bool, written_elsewhere: bool) -> str:
    """The built-in rewrites run no code but the user's own. A patch is one that the user chose to run."""
    if not (has_patch or written_elsewhere):
        return ""
    if not settings.isolation:
        return "none: it was turned off"
    if (means := isolation.means()).lack and written_elsewhere:
        raise InputError(
            f"model-written code cannot be isolated here: {means.lack}",
            "To run it with your own rights all the same, give --no-isolation.",
        )
    return str(means)


@contextlib.contextmanager
def _resumable(ledger: Ledger) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        ways = (
            f"Nothing is lost. Go on with: kernelhone resume {ledger.run_id}\n"
            "Add --token-limit 0 to finish without the model."
        )
        raise ModelError(error.cause, f"{error.advice}\n{ways}".strip()) from None


def resume(folder: Path, run_id: str | None, budget: str | None, say: Say, **flags: Any) -> Ledger:
    """`budget` is time to spend from now, in place of what the run had left. `flags` replace the model's settings."""
    ledger = single.find(folder, run_id)
    with ledger.locked():
        run = ledger.run()
        if run.finished:
            say(f"run {run.id} has already finished")
            return ledger
        if not (ledger.work / "base").exists():
            raise InputError(f"run {run.id} cannot be resumed: its pinned base in {ledger.work} is gone")
        if flags.get("model") and not run.settings.uses_model:
            raise InputError(f"run {run.id} began with no model", "Start another with: kernelhone optimize --model …")
        run.settings = amended(run.settings, flags)
        if budget:
            more_s = load_settings(ledger.repo, {"budget": budget}).budget
            run.settings = run.settings.model_copy(update={"budget": run.spent_s + more_s})
        say(f"resuming run {run.id}")
        with _resumable(ledger), journey.opened(ledger, run, say) as way:
            way.finish()
    return ledger


def apply(ledger: Ledger) -> bool:
    """Write an accepted change into the checkout. Any other is left where it is."""
    run = ledger.run()
    if run.verdict == "accepted":
        checkout.apply(*single.destination(ledger, run))
    return run.verdict == "accepted"
