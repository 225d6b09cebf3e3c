"""How a user takes a change to an installed package, which kernelhone never writes to."""

import os
import shlex
from pathlib import Path

from kernelhone.ledger import Ledger, Run, patch_part
from kernelhone.sandbox.repo.command import split_variables


def patch_for(patch: Path, owner: str) -> Path:
    """The patch that applies in that owner's checkout."""
    return part if (part := patch_part(patch, owner)).exists() else patch


def releases(run: Run, names: list[str]) -> str:
    return ", ".join(run.packages[name].release or name for name in names)


def _command_with(folder: Path, command: list[str]) -> str:
    """The command as a line for a shell, with the folder ahead of the PYTHONPATH that it would have had."""
    variables, words = split_variables(command)
    if (own := variables.pop("PYTHONPATH", None)) is None:
        path = shlex.quote(str(folder)) + "${PYTHONPATH:+:$PYTHONPATH}"
    else:
        path = shlex.quote(os.pathsep.join(filter(None, [str(folder), own])))
    others = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([f"PYTHONPATH={path}", *others, shlex.join(words)])


def upstream_steps(ledger: Ledger, names: list[str]) -> str:
    lines = []
    for name in names:
        patch = shlex.quote(str(patch_for(ledger.patch, name)))
        lines.append(f"To send it upstream, run in a checkout of {name}: git apply {patch}")
    return "\n".join([*lines, "Add --directory=src if the package is in that folder there."])


def package_steps(ledger: Ledger, run: Run, names: list[str]) -> str:
    if not ledger.patched_packages.exists():
        return upstream_steps(ledger, names)
    return f"To use it now: {_command_with(ledger.patched_packages, run.command)}\n{upstream_steps(ledger, names)}"


def remaining_part(ledger: Ledger, run: Run) -> str:
    """What is needed beside the repository's part of the change. It is empty if that part is all."""
    if not (names := run.copied_packages(ledger.accumulated())):
        return ""
    return (
        f"The change to {releases(run, names)} is needed too, since the parts were checked and timed together. "
        f"What is installed was left alone.\n{package_steps(ledger, run, names)}"
    )
