from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show


def resume(
    context: typer.Context,
    run: options.RunId = None,
    repo: options.Repo = Path(),
    budget: Annotated[
        str | None, typer.Option(help="Time to spend from now. The default is what the run had left.")
    ] = None,
    model: options.Model = None,
    context_tokens: options.ContextTokens = None,
    token_limit: options.TokenLimit = None,
    cost_limit: options.CostLimit = None,
    apply: options.Apply = False,
    json: options.Json = False,
) -> None:
    """Go on with a run that was interrupted, from its last finished step."""
    from kernelhone.agent import runs

    flags = options.settings_flags(context)
    with progress() as say:
        ledger = runs.resume(repo, run, flags.pop("budget"), say, **flags)
    show(ledger, json, apply)
