"""Times torch.compile on a run's eager sites, and offers it where it beats what the run has."""

import contextlib
import math
import os

from kernelhone import atomic, cancel
from kernelhone.agent.context import Context
from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.stages.end_to_end import Confirmation
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.launch.gpu_test import import_torch
from kernelhone.kernels.measure.interleaved_timing import TimedVariant, time_interleaved
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import Function
from kernelhone.kernels.tuning.guard_selection import MIN_GAIN
from kernelhone.ledger import Sources
from kernelhone.records import Candidate, CompileOffer, Origin
from kernelhone.sandbox.repo import packages, patches

_TURNS = 4
DECORATOR = "@torch.compile"


def with_decorators(code: Codebase, sites: list[Site]) -> Sources:
    """The files with the decorator on each site's function, below any that it has."""
    files = {site.root.file: Edits(code[site.root.file]) for site in sites}
    for file, edits in files.items():
        import_torch(code[file], edits)
    sources = {file: edits.apply() for file, edits in files.items()}
    for site in sites:
        source = Codebase(code.base, sources)[site.root.file]
        function = source.definition(site.root.name)
        assert isinstance(function, Function)
        lines = source.content.splitlines(keepends=True)
        first = lines[function.lineno - 1]
        lines.insert(
            function.lineno - 1, first[: function.col_offset] + DECORATOR.encode() + first[len(first.rstrip(b"\r\n")) :]
        )
        sources[site.root.file] = b"".join(lines)
    return sources


def _speedup(context: Context, site: Site) -> float | str:
    """How much faster the compiled site is on the workload's own calls, or why it cannot be used."""
    workers, sources = context.workers, with_decorators(Codebase(context.workspaces.base), [site])
    draft = Candidate(
        number=0, site=site.id, title="", origin=Origin(proposer="", move=""), record=None, diff="", files={}
    )
    checker = Checker(
        GateInput(draft, sources, {}, context.workspaces.base, context.profile, context.run.settings, workers)
    )
    old_us = new_us = 0.0
    with contextlib.closing(workers.fresh(sources)) as compiled:
        compiled.runner.turn_on_torch_compile()
        for capture in site.captures:
            call = call_of(site, probe := Probe(capture=capture.id))
            # It compiles now, while other runs may still use the GPU.
            compiled.runner.warm_up(call)
            time_interleaved(
                call, pair := [TimedVariant(workers.baseline.runner), TimedVariant(compiled.runner)], _TURNS
            )
            if (failure := checker.check(site, probe, compiled.runner.run_as_timed)) or checker.rounding_error:
                return failure.fault if failure else "it is less precise than the policy allows"
            old_us, new_us = old_us + capture.calls * pair[0].median_us, new_us + capture.calls * pair[1].median_us
    return old_us / new_us


def time_sites(context: Context, sites: list[Site]) -> None:
    """Gives each eager function among the sites its `compiled_speedup`."""
    if not context.is_timed or context.profile.uses_torch_compile or context.run.is_problem:
        return
    for site in (site for site in sites if site.kind == "function" and not site.kernels):
        context.log(f"timing torch.compile on {site.root.name}")
        outcome: float | str = "it took too long"
        with cancel.optional():
            try:
                outcome = _speedup(context, site)
            except SandboxError as error:
                outcome = f"it fails: {error}"
        site.compiled_speedup = None if isinstance(outcome, str) else outcome
        context.save()
        context.log(f"  {outcome}" if isinstance(outcome, str) else f"  {outcome:.2f}× in its microbenchmark")


def offer(context: Context) -> None:
    """Times the command with torch.compile on the sites where that beat the wins, and keeps its patch if it gains."""
    run, ledger = context.run, context.ledger

    def beats_the_wins(site: Site) -> bool:
        wins = [win.alone.ratio for win in ledger.candidates() if win.is_win and win.site == site.id and win.alone]
        return (site.compiled_speedup or 0) >= MIN_GAIN * math.prod(wins)

    sites = list(filter(beats_the_wins, context.profile.sites))
    # A resumed search may have overtaken the offer.
    if run.compile_offer and run.compile_offer.sites != [site.id for site in sites]:
        run.compile_offer = None
        ledger.compile_patch.unlink(missing_ok=True)
    if run.compile_offer or not sites:
        return
    context.log("timing torch.compile end to end")
    context.close()
    base, apart = context.workspaces.base, run.model_copy(update={"pairs": [], "end_to_end": None})
    sources = with_decorators(Codebase(base), sites)
    with cancel.within(context.left_s()), contextlib.suppress(cancel.OutOfTime):
        result = Confirmation(context.executor, base, apart, context.profile, sources).rule(
            context.left_s, context.save, context.log
        )
        if result.verdict == "accepted" and apart.end_to_end:
            before = context.workspaces.read(list(sources))
            atomic.write(ledger.compile_patch, patches.diff(before, sources))
            packages.write_parts(ledger.compile_patch, run, before, sources)
            patch = os.path.relpath(ledger.compile_patch, ledger.repo)
            run.compile_offer = CompileOffer(
                sites=[site.id for site in sites], end_to_end=apart.end_to_end, patch=patch
            )
        else:
            context.log(f"  {result.reason}")
    context.save()
