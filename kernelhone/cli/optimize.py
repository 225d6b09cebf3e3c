from pathlib import Path

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show


def optimize(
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
    shapes: options.Shapes = None,
    reference: options.Reference = None,
    skills: options.Skills = None,
    site: options.Site = None,
    model: options.Model = None,
    reasoning_effort: options.ReasoningEffort = None,
    rules: options.Rules = None,
    context_tokens: options.ContextTokens = None,
    token_limit: options.TokenLimit = None,
    cost_limit: options.CostLimit = None,
    input_price: options.Price = None,
    output_price: options.Price = None,
    replay: options.Replay = None,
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
    """Look for a patch that is correct and makes the workload faster."""
    from kernelhone.agent import runs

    with progress() as log:
        ledger = runs.start(runs.Request("optimize", repo, command or [], options.settings_flags(context)), log)
    show(ledger, json, apply)
