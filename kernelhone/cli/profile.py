from pathlib import Path

import typer

from kernelhone.cli import options
from kernelhone.cli.output import progress, show


def profile(
    context: typer.Context,
    command: options.Workload = None,
    repo: options.Repo = Path(),
    budget: options.Budget = None,
    step: options.Step = None,
    ready: options.Ready = None,
    client: options.Client = None,
    package: options.Package = None,
    site: options.Site = None,
    writable: options.Writable = None,
    backend: options.Backend = None,
    host: options.Host = None,
    remote_python: options.RemotePython = None,
    ray_address: options.RayAddress = None,
    json: options.Json = False,
) -> None:
    """Find a workload's Triton kernels, or else its costliest PyTorch functions, and what limits each."""
    from kernelhone.agent import runs

    with progress() as log:
        ledger = runs.start(runs.Request("profile", repo, command or [], options.settings_flags(context)), log)
    show(ledger, json)
