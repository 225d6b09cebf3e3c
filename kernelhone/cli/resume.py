from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show, show_batch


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
    backend: options.Backend = None,
    host: options.Host = None,
    remote_python: options.RemotePython = None,
    ray_address: options.RayAddress = None,
    apply: options.Apply = False,
    json: options.Json = False,
) -> None:
    """Go on with a run or a batch that was interrupted or ran out of time, from its last finished step."""
    from kernelhone.agent import runs, single_file
    from kernelhone.agent.batch import runs as batches
    from kernelhone.errors import InputError

    flags = options.settings_flags(context)
    if store := single_file.find_batch(repo, run):
        if apply:
            raise InputError("--apply is for a single run", "A batch commits its changes to a branch.")
        with progress() as log:
            batches.resume(store, flags.pop("budget"), log, **flags)
        return show_batch(store, json)
    with progress() as log:
        ledger = runs.resume(repo, run, flags.pop("budget"), log, **flags)
    return show(ledger, json, apply)
