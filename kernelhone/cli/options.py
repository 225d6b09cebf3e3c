"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Workload = Annotated[
    list[str] | None, typer.Argument(metavar="-- COMMAND", help="The command that runs your workload.")
]
RunId = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id. The default is the newest.")]
Repo = Annotated[Path, typer.Option(help="The folder to run in, anywhere in a git repository.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document. Progress goes to standard error.")]
Apply = Annotated[bool, typer.Option("--apply", help="Write an accepted change into the checkout.")]
Budget = Annotated[str | None, typer.Option(help="Time to spend, such as 90s or 5m. The default is 8m.")]
Policy = Annotated[
    str | None, typer.Option(help="exact: the same bits. safe (default): rounding may move. fast: see --max-error.")
]
MaxError = Annotated[float | None, typer.Option(help="The relative error that policy `fast` allows.")]
Metric = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Judge by a figure that the workload prints: the regex's one group.")
]
MetricGoal = Annotated[
    str | None, typer.Option(metavar="lower|higher", help="Which way the metric is better, if its words do not say.")
]
Step = Annotated[str | None, typer.Option(metavar="[FILE:]FUNC", help="The function that is called once a step.")]
Test = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="The repository's own tests, which a change must pass.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW[,…]", help="Also time the captured calls with these sizes changed. May be repeated."),
]
Skills = Annotated[Path | None, typer.Option(metavar="FOLDER", help="A folder of your own skills, each NAME/SKILL.md.")]
Isolation = Annotated[
    bool | None, typer.Option("--isolation/--no-isolation", help="Confine the code under test. On by default.")
]
Network = Annotated[bool | None, typer.Option("--network", help="Let isolated code use the network.")]
Readable = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Let isolated code read this part of your home folder.")
]
Writable = Annotated[list[str] | None, typer.Option(metavar="PATH", help="Let isolated code write to this folder.")]
Reference = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE:FUNC", help="A PyTorch function with a site's arguments, to be its oracle."),
]
Probe = Annotated[str | None, typer.Option(metavar="JSON", help="Check only this input, as a failure names it.")]


def settings_flags(context: typer.Context) -> dict[str, Any]:
    """The command's flags that are settings."""
    from kernelhone.settings import Settings

    return {name: value for name, value in context.params.items() if name in Settings.model_fields}
