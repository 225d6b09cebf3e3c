from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show
from kernelhone.errors import InputError

EXIT_CODES = {"accepted": 0, "rejected": 1, "inconclusive": 3, "unmeasured": 3}


def verify(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATCH] -- COMMAND", help="A diff against the working tree, and the workload."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Judge the working tree against this commit, with no patch.")
    ] = None,
    repo: options.Repo = Path(),
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The patch's record, as JSON. Its predictions are checked.")
    ] = None,
    budget: options.Budget = None,
    policy: options.Policy = None,
    max_error: options.MaxError = None,
    metric: options.Metric = None,
    metric_goal: options.MetricGoal = None,
    step: options.Step = None,
    ready: options.Ready = None,
    client: options.Client = None,
    package: options.Package = None,
    test: options.Test = None,
    shapes: options.Shapes = None,
    reference: options.Reference = None,
    site: options.Site = None,
    probe: options.Probe = None,
    isolation: options.Isolation = None,
    network: options.Network = None,
    readable: options.Readable = None,
    writable: options.Writable = None,
    backend: options.Backend = None,
    host: options.Host = None,
    remote_python: options.RemotePython = None,
    ray_address: options.RayAddress = None,
    apply: options.Apply = False,
    json: options.Json = False,
) -> None:
    """Judge a patch, or your own edit. Exits 0 if accepted, 1 if rejected, 3 if inconclusive or unmeasured."""
    from kernelhone.agent import runs
    from kernelhone.agent.proposers.edits_to_proposal import read_record

    if not words:
        raise InputError(
            "no patch and no workload command were given", "An example: kernelhone verify mine.patch -- python train.py"
        )
    if against and apply:
        raise InputError("--against judges a change that your files already have, so there is nothing to --apply")
    patch, command = (None, words) if against else (Path(words[0]), words[1:])
    flags, claims = options.settings_flags(context), read_record(record) if record else None
    with progress() as log:
        ledger = runs.start(runs.Request("verify", repo, command, flags, patch, claims, against=against), log)
    show(ledger, json, apply)
    raise typer.Exit(EXIT_CODES[str(ledger.run().verdict)])
