"""Gate 3. Wherever the baseline is well defined, the candidate agrees with it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone.errors import SandboxError, UncheckableError
from kernelhone.evals.judge import scope
from kernelhone.evals.judge.case import Case
from kernelhone.evidence import Capture, Probe, Site, Symbol
from kernelhone.kernels.lab import call_of
from kernelhone.kernels.probes import derived, distinct_captures, shrunk
from kernelhone.records import Correctness, Ruling
from kernelhone.sandbox.messages import Call, Comparison, Replayed

# Larger calls are checked whole on captured and fresh values, and with fewer rows on the rest.
_PROBE_BYTES = {True: 256 << 20, False: 32 << 10}
_MAX_AUTOTUNE_CONFIGS = 16


@dataclass
class Checker:
    case: Case
    counted: int = 0
    undefined: int = 0
    worst_error: float = 0
    oracles: set[str] = field(default_factory=set)
    launched: set[Symbol] = field(default_factory=set)

    def check(self, site: Site, probe: Probe, run: Callable[[Call], Replayed]) -> str:
        """What is wrong on this probe, if anything. Raises if the workload's own call cannot be checked."""
        call, is_real = call_of(site, probe), probe == Probe(capture=probe.capture)
        try:
            why_not = self.case.lab.baseline.runner.expect(call).undefined
        except SandboxError as error:
            why_not = f"the baseline fails: {error}"
        comparison = Comparison(undefined=why_not) if why_not else self._compare(call, run)
        if (
            comparison.fault
            and not (is_real and comparison.fault.startswith("it fails"))
            and not self._twin_passes(call)
        ):
            comparison = Comparison(undefined="the baseline disagrees with itself in another process")
        if comparison.undefined and is_real:
            raise UncheckableError(f"on the workload's own call of `{site.root.name}`, {comparison.undefined}")
        self.undefined += bool(comparison.undefined)
        self.counted += not comparison.undefined
        self.oracles.update(comparison.oracles)
        self.worst_error = max(self.worst_error, comparison.worst_error)
        capture = next(each for each in site.captures if each.id == probe.capture)
        return comparison.fault and f"{comparison.fault} [`{site.root.name}` on {capture}: {probe}]"

    def _compare(self, call: Call, run: Callable[[Call], Replayed]) -> Comparison:
        try:
            replayed = run(call)
        except UncheckableError:
            raise
        except SandboxError as error:
            # An autotuner skips a configuration that does not fit the device.
            skipped = call.probe.autotune_config is not None and "OutOfResources" in str(error)
            return Comparison(undefined=str(error)) if skipped else Comparison(fault=f"it fails: {error}")
        self.launched.update(replayed.kernels)
        try:
            return self.case.lab.baseline.runner.compare(
                replayed.results, self.case.policy, self.case.settings.max_error or 0
            )
        except SandboxError as error:
            raise UncheckableError(f"the comparison itself failed: {error}") from None

    def _twin_passes(self, call: Call) -> bool:
        """A second process of the baseline passes the check that the candidate failed, so the blame is just."""
        twin = self.case.lab.fresh({})
        try:
            comparison = self._compare(call, twin.runner.run)
        finally:
            twin.close()
        return not (comparison.fault or comparison.undefined)

    def _small(self, site: Site, capture: Capture) -> Probe | None:
        small = shrunk(capture, _PROBE_BYTES[self.case.profile.device.can_time])
        return small if small and self.case.lab.well_defined(site, [small]) else None

    def check_repeats(self, site: Site) -> str:
        """Whatever a second call does to the baseline's results, it may do to the candidate's, and no more."""
        for capture in distinct_captures(site):
            probe = self._small(site, capture) or Probe(capture=capture.id, values="fresh")
            if not self.case.lab.well_defined(site, [probe]):
                continue
            theirs = self.case.challenger.runner.repeat(call_of(site, probe))
            if not (theirs.overwritten or theirs.unsteady):
                continue
            ours = self.case.lab.baseline.runner.repeat(call_of(site, probe))
            if names := theirs.overwritten - ours.overwritten:
                return f"its next call overwrites {min(names)} [`{site.root.name}` on {capture}]"
            if theirs.unsteady and not ours.unsteady:
                return (
                    f"{min(theirs.unsteady)} differs from run to run, and the baseline's does not [`{site.root.name}`]"
                )
        return ""

    def plan(self, site: Site) -> list[Probe]:
        case = self.case
        probes = [Probe(capture=each.id, values=values) for values in ("captured", "fresh") for each in site.captures]
        for capture in distinct_captures(site):
            small = self._small(site, capture)
            probes += derived(capture, small)
            plain = small or Probe(capture=capture.id, values="fresh")
            configs = case.challenger.compiler.compile([(call_of(site, plain), None)])[0].autotune_configs
            # The newest configuration is usually the last.
            numbers = range(configs)[-_MAX_AUTOTUNE_CONFIGS:] if configs > 1 else range(0)
            probes += [plain.model_copy(update={"autotune_config": number}) for number in numbers]
        return probes


def rule(case: Case) -> Ruling | None:
    candidate, checker, fault = case.candidate, Checker(case), ""
    for site in case.sites:
        # The interpreter takes kernels that no GPU would, so they are compiled first.
        case.challenger.launches(site, case.profile.device)
        probes = checker.plan(site)
        for version in (case.lab.baseline, case.challenger):
            case.lab.precompile(version, site, probes)
        faults = (checker.check(site, probe, case.challenger.runner.run) for probe in probes)
        if fault := next(filter(None, faults), "") or checker.check_repeats(site):
            break
    candidate.correctness = Correctness(
        probes=checker.counted,
        undefined_probes=checker.undefined,
        oracles=sorted(checker.oracles),
        worst_error=checker.worst_error,
    )
    if fault:
        return Ruling(verdict="rejected", gate="correctness", reason=fault)
    loaded = case.challenger.runner.sources()
    candidate.source_sha256 = {file: loaded[file] for file in candidate.files if file in loaded}
    stale = [file for file, digest in candidate.source_sha256.items() if digest != candidate.files[file]]
    gap = f"the {stale[0]} that ran is not the candidate's" if stale else scope.unchecked(case, checker.launched)
    if gap:
        return Ruling(verdict="inconclusive", gate="correctness", reason=f"no fault was found, but {gap}")
    candidate.correct = True
    return None
