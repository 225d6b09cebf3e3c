"""Starts and resumes runs."""

import contextlib
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kernelhone.agent.builtin import BuiltinProposer
from kernelhone.agent.context import Context
from kernelhone.agent.proposer import Proposer
from kernelhone.errors import InputError
from kernelhone.evals.judge.counterexample import read_probe
from kernelhone.ledger import Ledger, Run
from kernelhone.sandbox import checkout, isolation, patches
from kernelhone.sandbox.command import Command
from kernelhone.sandbox.local import LocalBackend
from kernelhone.sandbox.workspace import Workspaces
from kernelhone.settings import Settings, load_settings
from kernelhone.skills.loader import read_skills

Say = Callable[[str], None]
_MAX_GRAPH_STEPS = 100_000


@dataclass
class Request:
    """`folder` is where the command runs, anywhere in the repository. `flags` are settings."""

    kind: Literal["profile", "optimize", "verify"]
    folder: Path
    command: list[str]
    flags: dict[str, Any]
    patch: Path | None = None


def start(request: Request, say: Say, proposer: Proposer | None = None) -> Ledger:
    folder = request.folder.resolve()
    repo = checkout.find_repo(folder)
    settings = load_settings(repo, request.flags)
    read_skills(settings.skills)
    Command.parse(request.command, folder)
    if settings.test and request.kind != "profile":
        Command.parse(shlex.split(settings.test), folder)
    if settings.probe:
        read_probe(settings.probe)
    patch = patches.read_patch(request.patch) if request.patch else None
    if settings.skills:
        settings = settings.model_copy(update={"skills": settings.skills.resolve()})
    confinement = _isolation(settings, bool(patch), proposer)
    if confinement.startswith("none"):
        say(f"warning: the candidate's code runs with your own rights. Isolation: {confinement}")
    ledger = Ledger.create(repo)
    run = Run(
        id=ledger.run_id,
        kind=request.kind,
        command=request.command,
        cwd=str(folder.relative_to(repo)),
        settings=settings,
        isolation=confinement,
    )
    try:
        with ledger.locked():
            workspaces = Workspaces(ledger)
            if patch:
                run.offered = ledger.store(patches.apply_patch(workspaces, patch))
            ledger.save_run(run)
            say(f"run {run.id}")
            _travel(ledger, run, workspaces, say, proposer)
    except BaseException as error:
        if not (ledger.folder / "run.json").exists() or (isinstance(error, InputError) and not ledger.candidates()):
            ledger.discard()
        raise
    return ledger


def _isolation(settings: Settings, has_patch: bool, proposer: Proposer | None) -> str:
    """The built-in rewrites run no code but the user's own. A patch is one that the user chose to run."""
    written_elsewhere = proposer is not None and not isinstance(proposer, BuiltinProposer)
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


def resume(folder: Path, run_id: str | None, budget: str | None, say: Say) -> Ledger:
    """`budget` is time to spend from now, in place of what the run had left."""
    ledger = Ledger.find(checkout.find_repo(folder.resolve()), run_id)
    with ledger.locked():
        run = ledger.run()
        if run.finished:
            say(f"run {run.id} has already finished")
            return ledger
        if not (ledger.work / "base").exists():
            raise InputError(f"run {run.id} cannot be resumed: its pinned base in {ledger.work} is gone")
        if budget:
            more_s = load_settings(ledger.repo, {"budget": budget}).budget
            run.settings = run.settings.model_copy(update={"budget": run.spent_s + more_s})
        say(f"resuming run {run.id}")
        _travel(ledger, run, Workspaces(ledger), say, None)
    return ledger


def _travel(ledger: Ledger, run: Run, workspaces: Workspaces, say: Say, proposer: Proposer | None) -> None:
    with contextlib.closing(LocalBackend(ledger, run, workspaces)) as backend:
        context = Context(
            ledger, run, workspaces, backend, proposer or BuiltinProposer(), read_skills(run.settings.skills), say
        )
        # LangGraph takes seconds to import, which bad input should not have to wait for.
        from langgraph.checkpoint.sqlite import SqliteSaver

        from kernelhone.agent.graph import build_graph

        with SqliteSaver.from_conn_string(str(ledger.checkpoints)) as checkpoints:
            graph = build_graph(context).compile(checkpointer=checkpoints)
            config: Any = {"configurable": {"thread_id": run.id}, "recursion_limit": _MAX_GRAPH_STEPS}
            try:
                graph.invoke(None if checkpoints.get(config) else {"site": None}, config, durability="sync")
            finally:
                if context.open_lab:
                    context.open_lab.close()
    shutil.rmtree(ledger.work, ignore_errors=True)


def apply(ledger: Ledger) -> bool:
    """Write an accepted change into the checkout. Any other is left where it is."""
    run = ledger.run()
    if run.verdict == "accepted":
        checkout.apply(ledger.repo, ledger.sources(run.base), ledger.bundle())
    return run.verdict == "accepted"
