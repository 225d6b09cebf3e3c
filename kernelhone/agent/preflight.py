"""What is checked before a run's first step, so that bad input is refused at once."""

import shlex
from collections.abc import Callable
from pathlib import Path

from kernelhone.agent.llm.transport import address
from kernelhone.agent.proposers.llm.recording import Recording
from kernelhone.errors import InputError
from kernelhone.evals.judge.checks.shrink import read_probe
from kernelhone.ledger import Run
from kernelhone.records import UserRequest
from kernelhone.sandbox.process import isolation
from kernelhone.sandbox.repo.command import Command
from kernelhone.settings import Settings
from kernelhone.skills.loader import read_skills


def check_settings(settings: Settings, proposes: bool, wish: UserRequest) -> None:
    """Refuses settings that cannot work. It runs on the user's own machine."""
    read_skills(settings.skills)
    if settings.probe:
        read_probe(settings.probe)
    if not proposes:
        return
    if not settings.uses_model and (wish.text or not settings.rules):
        raise InputError("nothing would propose a change", "Name a model with --model, or leave the rules on.")
    if settings.replay:
        Recording(settings.replay)
    elif settings.model:
        address()


def admit(run: Run, repo: Path, log: Callable[[str], None], has_custom_proposer: bool = False) -> None:
    """Checks the commands and decides how the run is isolated. It runs on the machine that runs the workload."""
    settings = run.settings
    Command.parse(run.command, repo / run.cwd)
    if settings.test and run.kind != "profile":
        Command.parse(shlex.split(settings.test), repo / run.cwd)
    asks_model = run.kind == "optimize" and settings.uses_model
    is_model_written = asks_model or has_custom_proposer or run.receives or run.offered_by == "model"
    has_patch = run.kind == "verify" and run.offered_by == "user"
    run.isolation = _isolation(settings, has_patch, is_model_written)
    if run.isolation and not run.isolated:
        log(f"warning: the candidate's code runs with your own rights. Isolation: {run.isolation}")


def _isolation(settings: Settings, has_patch: bool, is_model_written: bool) -> str:
    """Describes how candidates are confined. The built-in rewrites need nothing: they run only the user's own code."""
    if not (has_patch or is_model_written):
        return ""
    if not settings.isolation:
        return "none: it was turned off"
    # A patch may run unconfined, since the user chose to run it.
    if (means := isolation.means()).lack and is_model_written:
        raise InputError(
            f"model-written code cannot be isolated here: {means.lack}",
            "To run it with your own rights all the same, give --no-isolation.",
        )
    return str(means)
