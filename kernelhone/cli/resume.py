from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show


def resume(
    run: options.RunId = None,
    repo: options.Repo = Path(),
    budget: Annotated[
        str | None, typer.Option(help="Time to spend from now. The default is what the run had left.")
    ] = None,
    apply: options.Apply = False,
    json: options.Json = False,
) -> None:
    """Go on with a run that was interrupted, from its last finished step."""
    from kernelhone.agent import runs

    with progress() as say:
        ledger = runs.resume(repo, run, budget, say)
    show(ledger, json, apply)
