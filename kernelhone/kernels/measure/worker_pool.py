"""The workers of a run, and the questions that the profiler, the tuner and the judge all put to them."""

import contextlib
import functools
from dataclasses import dataclass, field

from kernelhone import cancel
from kernelhone.errors import CompileError, SandboxError, WorkerLostError
from kernelhone.evidence import Capture, Device, Interpreter, Launch, Probe, Site, Symbol
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.measure.input_generation import probe_bytes
from kernelhone.ledger import Sources
from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.protocol import Call, DryRunResult, Expectation, Fault, Gpu, Outcome
from kernelhone.sandbox.requests import Executor, Inspection
from kernelhone.sandbox.worker_client import Worker, error_for

_MAX_BAND_BYTES = 64 << 20
_PAGE_BYTES = 4096
_FILLS_THE_CORES = 16
_MIN_COMPILE_S, _MAX_COMPILE_S, _COMPILE_SHARE = 6, 20, 1 / 60


def call_of(site: Site, probe: Probe) -> Call:
    capture = site.capture(probe.capture)
    return Call(
        root=site.root,
        kind=site.kind,
        parameters=site.parameters,
        restored_globals=capture.restored_globals,
        domains=capture.domains,
        probe=probe,
        reference=site.reference,
        stale_outputs=capture.stale_outputs,
        is_plain=not site.kernels,
    )


def compile_limit_s() -> float:
    """How long one probe's kernel may take to compile. A larger budget allows more."""
    return min(_MAX_COMPILE_S, max(_MIN_COMPILE_S, cancel.left_s() * _COMPILE_SHARE))


def _key(site: Site, probe: Probe) -> str:
    """What a probe's tensors are built from. A domain may be widened while it is inferred."""
    return probe.model_dump_json() + str(
        [(domain.kind, domain.special) for domain in site.capture(probe.capture).domains]
    )


@dataclass
class Version:
    """One version of the source. Without a GPU, an interpreter runs it and another worker compiles it."""

    sources: Sources
    runner: Worker
    compiler: Worker
    _launches: dict[tuple[str, bool], dict[str, list[Launch]]] = field(default_factory=dict)
    _operations: dict[tuple[str, bool], dict[str, int]] = field(default_factory=dict)

    def launches(self, site: Site, device: Device, sass: bool = False) -> dict[str, list[Launch]]:
        """The launches of each capture, compiled and not run. If `sass` is set, they are disassembled too."""
        if (site.id, sass) not in self._launches:
            self._launches[site.id, sass] = self._compile(site, device, sass)
        return self._launches[site.id, sass]

    def is_autotuned(self, site: Site, device: Device) -> bool:
        """Whether an autotuner with several configurations makes one of the site's launches."""
        calls = self.launches(site, device).values()
        return any(launch.is_autotuned and not launch.sole_config for call in calls for launch in call)

    def tuned_launches(self, site: Site, device: Device) -> dict[str, list[Launch]]:
        """The launches with the configurations that the autotuners choose, for the heaviest capture if they differ."""
        if not (self.is_autotuned(site, device) and device.can_time):
            return self.launches(site, device)
        with gpu_lock.held():
            for capture in reversed(site.captures):
                self.runner.warm_up(call_of(site, Probe(capture=capture.id)))
        del self._launches[site.id, False]
        return self.launches(site, device)

    def operations(self, site: Site, capture: Capture, with_shapes: bool = False) -> dict[str, int]:
        if (key := (capture.id, with_shapes)) not in self._operations:
            self._operations[key] = self.runner.operations(call_of(site, Probe(capture=capture.id)), with_shapes)
        return self._operations[key]

    def _compile(self, site: Site, device: Device, sass: bool) -> dict[str, list[Launch]]:
        jobs: list[tuple[Call, str | None]] = [
            (call_of(site, Probe(capture=capture.id)), None) for capture in site.captures
        ]
        found = {}
        for capture, result in zip(site.captures, self.compiler.compile(jobs, describe=True, sass=sass), strict=True):
            # Host code that reads a kernel's results may fail when the kernel has not run.
            if result.fault and (result.fault.kind == "compile" or not result.launches):
                raise error_for(result.fault)
            found[capture.id] = [describe(launch, device) for launch in result.launches]
        return found

    def close(self) -> None:
        self.runner.close()
        self.compiler.close()


class WorkerPool:
    """The workers of each version.

    The baseline never runs a candidate's code. The current best is the base with every win so far.
    """

    def __init__(self, executor: Executor, interpreter: Interpreter, roots: list[Symbol]) -> None:
        self.executor, self._interpreter, self._roots = executor, interpreter, roots
        self.baseline = self.fresh({})
        self._kept: dict[str, Version] = {}
        # Each expectation is kept with whether it was strict.
        self._expectations: dict[str, tuple[Expectation, bool]] = {}
        self._dry_runs: dict[str, DryRunResult] = {}
        self._faults_elsewhere: dict[tuple[object, ...], list[Fault | None]] = {}

    def is_known_undefined(self, site: Site, probe: Probe) -> bool:
        known = self._expectations.get(_key(site, probe))
        return bool(known and known[0].undefined)

    def expect(self, site: Site, probe: Probe, strictly: bool = False) -> Expectation:
        """Runs the baseline on the probe, and leaves its results in its worker."""
        # A tensor that is too small for a guess at the sizes is overrun by about as much as the others hold.
        capture = site.capture(probe.capture)
        band_bytes = min(_MAX_BAND_BYTES, _PAGE_BYTES * (4 + 4 * probe_bytes(capture, probe) // _PAGE_BYTES))
        try:
            expectation = self.baseline.runner.expect(call_of(site, probe), band_bytes if strictly else None)
        except SandboxError as error:
            # A kernel that runs far outside its tensors takes its process with it.
            strays, does_not_compile = isinstance(error, WorkerLostError), isinstance(error, CompileError)
            why = f"the baseline fails: {error}"
            expectation = Expectation(undefined=why, strays=strays, does_not_compile=does_not_compile)
        # The workload's own call is tried afresh each time, since much depends on it.
        if not (expectation.undefined and probe == Probe(capture=probe.capture)):
            self._expectations[_key(site, probe)] = expectation, strictly
        return expectation

    def expectations(self, site: Site, probes: list[Probe], strictly: bool = False) -> list[Expectation]:
        """How the baseline fares on each probe. Each is run once for the whole run."""

        def expectation(probe: Probe) -> Expectation:
            known, was_strict = self._expectations.get(_key(site, probe), (None, False))
            is_enough = known and (known.undefined or was_strict or not strictly)
            return known if known and is_enough else self.expect(site, probe, strictly)

        self.compile_for_baseline(site, [probe for probe in probes if probe.changes])
        return [expectation(probe) for probe in probes]

    def well_defined(self, site: Site, probes: list[Probe]) -> list[Probe]:
        """The probes that are valid inputs of the baseline."""
        results = self.expectations(site, probes)
        return [probe for probe, result in zip(probes, results, strict=True) if not result.undefined]

    def dry_runs(self, site: Site, probes: list[Probe]) -> list[DryRunResult]:
        """What the baseline's host code does on each probe."""
        if unknown := [probe for probe in probes if _key(site, probe) not in self._dry_runs]:
            try:
                found = self.baseline.compiler.sketch([call_of(site, probe) for probe in unknown])
            except SandboxError as error:
                fault = Fault(kind="lost", message=str(error))
                found = [DryRunResult(launches=[], variants=[], reached=set(), terms={}, fault=fault)] * len(unknown)
            self._dry_runs |= {_key(site, probe): sketch for probe, sketch in zip(unknown, found, strict=True)}
        return [self._dry_runs[_key(site, probe)] for probe in probes]

    def compile_for_baseline(self, site: Site, probes: list[Probe]) -> None:
        self.precompile(
            site, (self.baseline, [probe for probe in probes if _key(site, probe) not in self._expectations])
        )

    def precompile(self, site: Site, *requests: tuple[Version, list[Probe]], to_time: bool = False) -> list[Probe]:
        """Compiles on all cores now what would otherwise be compiled one launch at a time. Faults show only later.

        Autotuners choose anew for a timing, and so need all their configurations. Returns the probes that were given
        up because a kernel of theirs takes too long to compile. For the baseline, they then count as undefined.
        """
        too_slow: list[Probe] = []

        def compile_all(version: Version, probes: list[Probe]) -> None:
            with contextlib.suppress(SandboxError):
                jobs: list[tuple[Call, str | None]] = [(call_of(site, probe), None) for probe in probes]
                results = version.runner.compile(
                    jobs, settled=not to_time, within_s=None if to_time else compile_limit_s()
                )
                for probe, result in zip(probes, results, strict=True):
                    is_own_call = probe == Probe(capture=probe.capture, values=probe.values)
                    if result.fault and result.was_given_up and not is_own_call:
                        too_slow.append(probe)
                        if version is self.baseline:
                            self._expectations[_key(site, probe)] = Expectation(undefined=result.fault.message), True

        if self._interpreter.interpreted:
            return []
        steps = []
        for version, probes in requests:
            if len(probes) >= _FILLS_THE_CORES:
                # The next version then finds in the cache whatever it has in common with this one.
                compile_all(version, [probe for probe in probes if probe not in too_slow])
            elif probes:
                with contextlib.suppress(SandboxError):
                    # Processes are started one at a time.
                    version.runner.sources()
                    steps.append(functools.partial(compile_all, version, probes))
        cancel.together(steps)
        return too_slow

    def faults_on(self, gpu: Gpu, sources: Sources, calls: list[Call]) -> list[Fault | None]:
        """Compiles the calls for another GPU, and returns each one's fault.

        It uses a new process, since code may ask for its GPU as it is imported, or only once.
        """
        key = (gpu, *sources.items(), *(call.probe.capture for call in calls))
        if calls and key not in self._faults_elsewhere:
            with contextlib.closing(self.fresh(sources)) as version:
                self._faults_elsewhere[key] = version.compiler.faults_on(gpu, calls)
        return self._faults_elsewhere.get(key, [])

    def fresh(self, sources: Sources) -> Version:
        runner = compiler = self.executor.worker(self._interpreter, self._roots, sources)
        if self._interpreter.interpreted:
            compiler = self.executor.worker(self._interpreter, self._roots, sources, offline=True)
        return Version(sources, runner, compiler)

    def second_baseline(self) -> Version:
        """A second process of the baseline."""
        return self._keep("second baseline", {})

    def inspect(self, sources: Sources, how: Inspection) -> Outcome:
        return self.executor.inspect(self._interpreter, self._roots, sources, how)

    def current_best(self, accumulated: Sources) -> Version:
        if "candidate" in self._kept and self._kept["candidate"].sources == accumulated:
            self._drop("current best")
            self._kept["current best"] = self._kept.pop("candidate")
        # Without a GPU no variant is ever switched in, so the baseline can stand in.
        if self._interpreter.interpreted and not accumulated:
            return self.baseline
        return self._keep("current best", accumulated)

    def candidate(self, sources: Sources) -> Version:
        return self._keep("candidate", sources)

    def _keep(self, role: str, sources: Sources) -> Version:
        if role not in self._kept or self._kept[role].sources != sources:
            self._drop(role)
            self._kept[role] = self.fresh(sources)
        return self._kept[role]

    def _drop(self, role: str) -> None:
        if role in self._kept:
            self._kept.pop(role).close()

    def release(self) -> None:
        """Has every worker give back the device memory that it has cached."""
        for version in [self.baseline, *self._kept.values()]:
            with contextlib.suppress(SandboxError):
                version.runner.release()

    def close(self) -> None:
        """Ends the workers. They start again when they are next asked."""
        for version in [self.baseline, *self._kept.values()]:
            version.close()
