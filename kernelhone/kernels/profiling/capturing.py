"""Captures the sites' calls and checks that the baseline can replay them. A site that fails falls back to launches."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kernelhone import storage
from kernelhone.errors import CompileError, InputError, SandboxError
from kernelhone.evidence import Capture, Clock, Device, Probe, Site
from kernelhone.kernels.domain.tensors import observe
from kernelhone.kernels.measure.recompilation import recompiles
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.kernels.profiling import references
from kernelhone.kernels.profiling.instrumentation import with_sites_recorded
from kernelhone.kernels.profiling.sites import SiteFinder
from kernelhone.kernels.profiling.timing_mode import TimingMode
from kernelhone.kernels.profiling.tracing import Tracing, succeeded
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.variants import alternatives
from kernelhone.sandbox.protocol import CapturedGroup, SiteCalls
from kernelhone.sandbox.requests import Executor
from kernelhone.settings import Settings

MAX_CAPTURES = 6


def as_capture(group: CapturedGroup, restored_globals: Collection[str]) -> Capture:
    """Every replay of a site restores the same globals, or one replay would leave its values to the next."""
    restored = [name for name in group.global_names if name in restored_globals]
    return Capture.model_validate(group.model_dump(exclude={"global_names"}) | {"restored_globals": restored})


def as_other_call(group: CapturedGroup, site: Site) -> Capture:
    return as_capture(group, {name for capture in site.captures for name in capture.restored_globals})


@dataclass
class Captured:
    sites: list[Site]
    clock: Clock
    device: Device
    workers: WorkerPool
    wall_s: float


@dataclass
class Capturing:
    executor: Executor
    code: Codebase
    finder: SiteFinder
    tracing: Tracing
    command: list[str]
    settings: Settings
    # This is the time of the capturing run, since the tracing run also paid for compiling.
    _wall_s: float = 0
    _was_stopped: bool = False
    # By site, the saved calls that are not timed.
    _others: dict[str, list[CapturedGroup]] = field(default_factory=dict)

    def run(self, wanted: Callable[[Site], bool]) -> Captured:
        launches = self.tracing.launches
        roots = list({symbol for launch in launches for symbol in (launch.kernel, *self.finder.roots(launch))})
        named = references.find(self.code, self.settings.reference)
        roots += named + self.finder.without_launches(launches) + self.finder.eager_options()
        roots += [rival for root in roots for rival in alternatives(self.code, root)]
        workers = WorkerPool(self.executor, self.tracing.interpreter, roots)
        device = None
        while True:
            sites = self.finder.sites(launches)
            chosen = [site for site in sites if wanted(site)]
            timing_mode = TimingMode(self.code, self.finder, self.tracing.eager, self.settings)
            failures, steps = self._capture(chosen, timing_mode) if chosen else ({}, {})
            device = device or self._device(workers)
            for site in chosen:
                if why := failures.get(site.id) or self._replay(workers, site, device):
                    storage.check_output(why)
                    site.captures, site.caveat = [], f"it cannot be replayed: {why}"
                    if site.kind != "launch":
                        self.finder.demoted[site.root] = why
                else:
                    site.other_calls += [as_other_call(group, site) for group in self._others[site.id]]
            if not any(site.root in self.finder.demoted for site in chosen):
                references.assign(workers, sites, named)
                return Captured(sites, timing_mode.clock(steps, self._was_stopped), device, workers, self._wall_s)
            # Each round demotes a site, so this ends. The worker may hold the captures that are about to go.
            workers.close()
            workers = WorkerPool(self.executor, self.tracing.interpreter, roots)

    def _device(self, workers: WorkerPool) -> Device:
        try:
            return workers.baseline.runner.device()
        except SandboxError as error:
            raise InputError(f"no worker runs in {self.tracing.interpreter.executable}: {error}") from None

    def _capture(self, sites: list[Site], timing_mode: TimingMode) -> tuple[dict[str, str], dict[int, int]]:
        marked = with_sites_recorded(self.code, timing_mode.marks, sites, {})
        # With a GPU the workload will later run a candidate's code, so what isolation denies it had best show now.
        has_gpu = not self.tracing.interpreter.interpreted
        outcome = self.executor.capture(marked, confined=has_gpu)
        reports = succeeded(outcome, self.command, " on its second run, while its calls were captured").captures
        if not reports:
            storage.check_output(outcome.output_tail)
        self._was_stopped = outcome.was_stopped
        self._wall_s = outcome.wall_s - max((report.overhead_s for report in reports), default=0)
        for site in sites:
            self._assign(site, [report.sites[site.id] for report in reports if site.id in report.sites])
        failures = {site_id: why for report in reports for site_id, why in report.failures.items()}
        return failures, max((report.steps for report in reports), key=lambda steps: sum(steps.values()), default={})

    def _assign(self, site: Site, processes: list[SiteCalls]) -> None:
        changing = {name for calls in processes for name in calls.changing_globals}
        site.takes_second_derivatives = any(calls.takes_second_derivatives for calls in processes)
        # Ranks mostly make the same calls. One of each is timed, and the others are only replayed.
        alike = defaultdict[str, list[CapturedGroup]](list)
        for group in (group for calls in processes for group in calls.timed):
            alike[f"{group.number} {group.tensors}"].append(group)
        merged = [same[0].model_copy(update={"calls": sum(group.calls for group in same)}) for same in alike.values()]
        timed = [(as_capture(group, changing), group) for group in merged]
        timed.sort(key=lambda entry: -entry[0].calls * entry[0].stored_bytes)
        site.captures = [capture for capture, _ in timed[:MAX_CAPTURES]]
        self._others[site.id] = [group for _, group in timed[MAX_CAPTURES:]]
        self._others[site.id] += [group for same in alike.values() for group in same[1:]]
        self._others[site.id] += [group for calls in processes for group in calls.others]

    def _replay(self, workers: WorkerPool, site: Site, device: Device) -> str:
        """Fills in the site's evidence. Returns why that cannot be done, if it cannot."""
        runner, usable, why = workers.baseline.runner, [], "no call of it was seen"
        try:
            for capture in site.captures:
                probe = Probe(capture=capture.id)
                differing = runner.differing_globals(call_of(site, probe))
                capture.restored_globals = sorted({*capture.restored_globals, *differing})
                expected = runner.expect(call_of(site, probe))
                # A graph's calls are captured at a late replay, which finds the results of the one before.
                if expected.undefined or any(trace.replays for trace in self.tracing.eager):
                    with contextlib.suppress(SandboxError):
                        capture.stale_outputs = runner.stale_outputs(call_of(site, probe))
                    expected = runner.expect(call_of(site, probe))
                if expected.kernels or not (site.kernels or expected.undefined):
                    usable.append(capture)
                else:
                    why = expected.undefined or "its replay launches no kernel"
                    site.other_calls.append(capture)
            runner.release()
        except SandboxError as error:
            return str(error)
        site.captures = usable
        try:
            launches = workers.baseline.launches(site, device)
            observe(site, workers)
            site.recompiles = recompiles(workers.baseline, site) if usable else 0
        except CompileError as error:
            raise InputError(f"the baseline's `{site.root.name}` does not compile: {error}") from None
        except SandboxError as error:
            return str(error)
        for capture in usable:
            capture.launches = launches[capture.id]
        return "" if usable else why
