import importlib.util
from pathlib import Path

import typer

from kernelhone.cli import options
from kernelhone.errors import InputError


def mcp(
    context: typer.Context,
    command: options.Workload = None,
    repo: options.Repo = Path(),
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
    skills: options.Skills = None,
    isolation: options.Isolation = None,
    network: options.Network = None,
    readable: options.Readable = None,
    writable: options.Writable = None,
) -> None:
    """Serve the profiler and the judge to your own coding agent, over standard input and output."""
    if not importlib.util.find_spec("mcp"):
        raise InputError("the MCP SDK is not installed", "Install it with: pip install 'mcp>=2,<3'")
    from kernelhone.agent.mcp.server import serve

    serve(repo, command or [], options.settings_flags(context))
