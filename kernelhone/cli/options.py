"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Workload = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- COMMAND", help="The command that runs your workload, or one Python file."),
]
RunId = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="A run's or a batch's id. The default is the newest.")
]
Repo = Annotated[Path, typer.Option(help="The folder to run in, anywhere in a git repository.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document. Progress goes to standard error.")]
Apply = Annotated[bool, typer.Option("--apply", help="Write an accepted change into the checkout.")]
Budget = Annotated[
    str | None, typer.Option(help="Time to spend, such as 90s or 5m. The default is 8m, or 1h with a model.")
]
Policy = Annotated[
    str | None, typer.Option(help="exact: the same bits. safe (default): rounding may differ. fast: see --max-error.")
]
MaxError = Annotated[float | None, typer.Option(help="The relative error that policy `fast` allows.")]
Metric = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Judge by a figure that the workload prints: the regex's one group.")
]
MetricGoal = Annotated[
    str | None, typer.Option(metavar="lower|higher", help="Which way the metric is better, if its words do not say.")
]
Step = Annotated[str | None, typer.Option(metavar="[FILE:]FUNC", help="The function that is called once a step.")]
Ready = Annotated[
    str | None,
    typer.Option(
        metavar="URL|PORT|REGEX", help="The command is a server, which is ready once it answers or prints this."
    ),
]
Client = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="What makes the load on that server, and then ends.")
]
Package = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Also work on this installed package, in a private copy. May be repeated."),
]
ReasoningEffort = Annotated[str | None, typer.Option(help="How hard the model thinks. The default is high.")]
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
    list[str] | None,
    typer.Option(metavar="PATH", help="Let isolated code read this part of your home folder, or this key file."),
]
Writable = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Let the workload really write here. Its other writes are thrown away."),
]
Reference = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE:FUNC", help="A PyTorch function with a site's arguments, to be its oracle."),
]
Probe = Annotated[str | None, typer.Option(metavar="JSON", help="Check only this input, as a failure names it.")]
Site = Annotated[
    list[str] | None,
    typer.Option(metavar="[FILE:]FUNC", help="Work on this function alone, with all that it calls. May be repeated."),
]
Model = Annotated[
    str | None, typer.Option(help="A model to write rewrites. It needs OPENAI_API_KEY or OPENAI_BASE_URL.")
]
Rules = Annotated[bool | None, typer.Option("--rules/--no-rules", help="Try the built-in rewrites. On by default.")]
ContextTokens = Annotated[int | None, typer.Option(help="The model's context size. The default is 128000.")]
TokenLimit = Annotated[int | None, typer.Option(help="The most tokens that a run may spend. The default is 10000000.")]
CostLimit = Annotated[float | None, typer.Option(help="The most money that a run may spend, at the prices given.")]
Price = Annotated[float | None, typer.Option(help="The price of a million tokens.")]
Replay = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Take the model's replies from an earlier run's folder.")
]
Backend = Annotated[
    str | None, typer.Option(metavar="local|ssh|ray", help="Where the work runs. The default is local.")
]
Host = Annotated[
    list[str] | None, typer.Option(metavar="[USER@]HOST", help="Work on this machine, over ssh. May be repeated.")
]
RemotePython = Annotated[
    str | None, typer.Option(metavar="PATH", help="The host's Python that has kernelhone. The default is python3.")
]
RayAddress = Annotated[str | None, typer.Option(help="The Ray cluster, as HOST:PORT. The default is auto.")]


def settings_flags(context: typer.Context) -> dict[str, Any]:
    """The command's flags that are settings."""
    from kernelhone.settings import Settings

    return {name: value for name, value in context.params.items() if name in Settings.model_fields}
