"""Turns a command into a profile: traces it, captures its sites, and ranks them."""

import contextlib
from collections.abc import Callable

from kernelhone.errors import InputError, SandboxError
from kernelhone.evidence import Probe, Profile, Site, Symbol
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.kernels.profiling.attribution import Attribution
from kernelhone.kernels.profiling.capturing import Capturing
from kernelhone.kernels.profiling.sites import SiteFinder, find_named
from kernelhone.kernels.profiling.tables import shared_tables, tables_of
from kernelhone.kernels.profiling.tracing import trace_workload
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Run
from kernelhone.sandbox.requests import Executor


def profile_workload(
    executor: Executor,
    code: Codebase,
    run: Run,
    edited: set[Symbol],
    wanted: Callable[[Site], bool],
    log: Callable[[str], None],
) -> tuple[Profile, WorkerPool]:
    """Profiles the run's command.

    Only `wanted` sites are captured. `edited` holds the symbols that an offered patch changes.
    """
    log("running the workload")
    tracing = trace_workload(executor, run, log)
    executor.prepare(tracing.interpreter)
    # Tracing may have added packages to the base.
    code = Codebase(code.base) if run.packages else code
    drivers = [file for file, name in tracing.interpreter.modules.items() if name == "__main__"]
    log("running it again, to capture its calls")
    named = [find_named(code, tracing.eager, "--site", name) for name in run.settings.site]
    finder = SiteFinder(code, drivers, edited, named, tracing.fusions)
    for collective in (collective for trace in tracing.eager for collective in trace.collectives):
        finder.demote_around(collective.stack, f"it makes a collective ({collective.name}), which needs every rank")

    def tables(site: Site) -> dict[str, list[Symbol]]:
        return tables_of(site, code, tracing.eager, drivers)

    def chosen(site: Site) -> bool:
        is_wanted = wanted(site) or bool(run.offered and run.offered.keys() & tables(site).keys())
        return is_wanted and (not named or not code.reach(site.symbols).isdisjoint(named))

    captured = Capturing(executor, code, finder, tracing, run.command, run.settings).run(chosen)
    for symbol in named:
        if not any(symbol in code.reach(site.symbols) for site in captured.sites):
            captured.workers.close()
            why = finder.demoted.get(symbol, "the workload runs no site that is part of it, or it drives the workload")
            raise InputError(f"--site {symbol.name} cannot be a site: {why}")
    if not captured.sites:
        captured.workers.close()
        reasons = [f"`{symbol.name}`: {why}." for symbol, why in list(finder.demoted.items())[:3]]
        raise InputError(
            "the workload has no Triton kernel, and no function of plain PyTorch that can be replayed",
            "\n".join(reasons),
        )
    attribution, traces = Attribution(tracing, captured.sites, captured.device), tracing.real.traces
    busy_us, idle_us = sum(trace.busy_us for trace in traces), sum(trace.idle_us for trace in traces)
    for site in captured.sites:
        site.tables = tables(site)
        if captured.device.can_time:
            with contextlib.suppress(SandboxError):
                calls = [call_of(site, Probe(capture=capture.id)) for capture in site.captures]
                site.cost = attribution.site_cost(site, list(map(captured.workers.baseline.runner.cost, calls)))
    sites = attribution.ranked_sites()
    profile = Profile(
        device=captured.device,
        interpreter=tracing.interpreter,
        sites=sites,
        kernels=attribution.kernels(),
        others=attribution.others(),
        drivers=drivers,
        shared_tables=shared_tables(sites, code, tracing.eager, drivers),
        callers=finder.callers(tracing.launches),
        clock=captured.clock,
        busy_fraction=busy_us / (busy_us + idle_us) if busy_us and not any(trace.fusions for trace in traces) else None,
        uses_graphs=any(trace.replays for trace in tracing.eager),
        uses_torch_compile=any(trace.torch_compiled for trace in traces),
        peak_device_bytes=sum(trace.peak_device_bytes for trace in traces),
        peak_host_bytes=tracing.real.peak_host_bytes,
        wall_s=captured.wall_s,
        device_s=attribution.total_us / 1e6,
        ranks=max(trace.ranks for trace in traces),
        collectives=tracing.collectives,
    )
    return profile, captured.workers
