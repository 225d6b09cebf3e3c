"""Gate 3: wherever the baseline is well defined, the candidate must agree with it."""

import functools
from collections.abc import Callable

from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import (
    boundary_inputs,
    branch_coverage,
    large_inputs,
    other_calls,
    other_gpus,
    patched_command,
    recompiles,
    shrink,
)
from kernelhone.evals.judge.checks.branches import Additions
from kernelhone.evals.judge.checks.checker import Checker, ProbeFailure
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evals.judge.stages import scope
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.measure.input_generation import blocks, derived, extremes, ragged, shrunk, with_related_sizes
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.records import Correctness, GateResult

# A larger call is checked whole on captured and fresh values, and with fewer rows on the other probes. The limit is
# keyed by whether there is a GPU.
_PROBE_BYTES = {True: 64 << 20, False: 32 << 10}
_MAX_AUTOTUNE_CONFIGS = 64
# These run in order, once every probe has passed. Each returns why the candidate is rejected, or "".
CHECKS: list[Callable[[GateInput], str]] = [
    recompiles.fault,
    other_gpus.fault,
]


def _small_probe(case: GateInput, site: Site, capture: Capture) -> Probe | None:
    """A well-defined probe with fewer rows, if the capture is too large to repeat for every probe."""
    small = shrunk(capture, _PROBE_BYTES[case.profile.device.can_time])
    options = [small, with_related_sizes(capture, small)] if small else []
    return next((probe for probe in options if probe and case.workers.well_defined(site, [probe])), None)


def _autotune_probes(case: GateInput, site: Site, plain: Probe, configs: int) -> list[Probe]:
    """Probes that force each autotune configuration, since the others run only the one that is chosen."""
    # The newest configuration is usually the last.
    numbers = range(configs)[-_MAX_AUTOTUNE_CONFIGS:]
    if numbers[0]:
        case.candidate.unchecked.append(f"the first {numbers[0]} autotune configurations of `{site.root.name}`")
    shapes = [plain, *case.workers.well_defined(site, ragged(site.capture(plain.capture), plain))[:1]]
    return [probe.model_copy(update={"autotune_config": number}) for probe in shapes for number in numbers]


def _plan(case: GateInput, site: Site, additions: Additions) -> list[Probe]:
    """All the probes to check the site on. The first are each capture with its own values and with fresh ones."""
    device = case.profile.device
    # The interpreter takes kernels that no GPU would, so they are compiled first.
    launches = case.candidate_version.launches(site, device)
    probes = [Probe(capture=capture.id, values=values) for values in ("captured", "fresh") for capture in site.captures]
    for capture in representatives(case, site):
        small = _small_probe(case, site, capture)
        plain = small or Probe(capture=capture.id, values="fresh")
        block_sizes = blocks(launches[capture.id]) or blocks(capture.launches)
        probes += derived(capture, site.kind, small, block_sizes, 4 * _PROBE_BYTES[device.can_time])
        probes += boundary_inputs.probes(case, additions, site, plain)
        probes += [plain.model_copy(update={"generation": generation}) for generation in additions.other_generations]
        compiled = case.candidate_version.compiler.compile([(call_of(site, plain), None)])[0]
        missed = {launch.kernel for launch in launches[capture.id]} - {launch.kernel for launch in compiled.launches}
        if small and missed:
            # A guard keeps the smaller call from a kernel that the workload's own call runs.
            probes += extremes(capture)
        if compiled.autotune_configs > 1:
            probes += _autotune_probes(case, site, plain, compiled.autotune_configs)
    return probes


def _check_repeats(case: GateInput, site: Site) -> ProbeFailure | None:
    """Calls the candidate repeatedly. Its results may vary or be overwritten only if the baseline's are too."""
    for capture in representatives(case, site):
        probe = _small_probe(case, site, capture) or Probe(capture=capture.id, values="fresh")
        if not case.workers.well_defined(site, [probe]):
            continue
        candidate = case.candidate_version.runner.repeat(call_of(site, probe))
        if not (candidate.overwritten or candidate.unsteady or candidate.idle):
            continue
        baseline, fault = (
            case.workers.baseline.runner.repeat(call_of(site, probe), patient=bool(candidate.unsteady)),
            "",
        )
        if names := candidate.overwritten - baseline.overwritten:
            fault = f"its next call overwrites {min(names)}"
        elif candidate.unsteady and not baseline.unsteady:
            fault = f"{min(candidate.unsteady)} differs from run to run, and the baseline's does not"
        elif candidate.idle and not baseline.idle:
            fault = "it recalls the results for values that it has seen, which would win any timing"
        if fault:
            return ProbeFailure(site, probe, fault, cost_a_worker=False)
    return None


def _first_failure(checker: Checker, additions: Additions) -> tuple[ProbeFailure, ProbeFailure] | None:
    """The first probe on which the candidate is wrong, both as it was found and after shrinking."""
    case = checker.case
    run = functools.partial(case.candidate_version.runner.run, watched=additions.stretches)

    def check_all(site: Site, probes: list[Probe]) -> ProbeFailure | None:
        due = [probe for probe in probes if not case.workers.is_known_undefined(probe)]
        # The oracle is asked only about results that are not the baseline's own bits.
        oracles = [probe.model_copy(update={"widened": True}) for probe in due if checker.saw_other_bits]
        case.workers.precompile(site, (case.workers.baseline, due + oracles), (case.candidate_version, due))
        return next(filter(None, (checker.check(site, probe, run) for probe in probes)), None)

    for site in case.sites:
        probes = _plan(case, site, additions)
        # Most wrong candidates fail on the captured shapes, before anything else need be compiled.
        first = 2 * len(site.captures)
        if not (failure := check_all(site, probes[:first]) or other_calls.first_failure(checker, site, run)):
            with large_inputs.compiling_ahead(case, site):
                failure = check_all(site, probes[first:])
        if failure:
            return failure, shrink.shrink(Checker(case), failure) if case.shrinks else failure
        if failure := _check_repeats(case, site) or large_inputs.check(case, site):
            return failure, failure
    return None


def _repeat_probe(case: GateInput, text: str) -> GateResult:
    """Checks only the probe that `--probe` names."""
    other_calls.capture_probed(case, text)
    site, probe = shrink.find_probe(text, case.sites)
    if large_inputs.is_oversized(site.capture(probe.capture), probe):
        failure = large_inputs.check(case, site, probe)
    elif probe == Probe(capture=probe.capture) and site.capture(probe.capture) in site.other_calls:
        failure = other_calls.replay(
            Checker(case), site, site.capture(probe.capture), case.candidate_version.runner.run
        )
    else:
        # The workload's own call shows which of the baseline's results are left unwritten on purpose.
        case.workers.baseline.runner.expect(call_of(site, Probe(capture=probe.capture)))
        failure = Checker(case).check(site, probe, case.candidate_version.runner.run) or _check_repeats(case, site)
    if failure:
        return GateResult(verdict="rejected", gate="correctness", reason=str(failure))
    return GateResult(verdict="inconclusive", gate="correctness", reason="it passes that probe, and no other was run")


def _coverage_gap(checker: Checker, additions: Additions) -> str:
    """Names a part of the candidate that the probes did not run, if there is one. It also records what they ran."""
    case, candidate = checker.case, checker.case.candidate
    loaded = case.candidate_version.runner.sources()
    candidate.source_sha256 = {file: loaded[file] for file in candidate.files if file in loaded}
    unreached, notes = branch_coverage.unreached(checker, additions)
    candidate.unchecked += [f"{branch}: no probe reached it" for branch in notes]
    for file, digest in candidate.source_sha256.items():
        if digest != candidate.files[file]:
            return f"the {file} that ran is not the candidate's"
    if gap := scope.unchecked(case, checker.launched):
        return gap
    if unreached and not case.covered_elsewhere:
        candidate.has_unreached_branch = True
        return f"no probe reached {unreached[0]}"
    return ""


def rule(case: GateInput) -> GateResult | None:
    if case.settings.probe:
        return _repeat_probe(case, case.settings.probe)
    candidate, checker, additions = case.candidate, Checker(case), Additions(case)
    failures = _first_failure(checker, additions)
    candidate.correctness = Correctness(
        probes=checker.counted,
        undefined_probes=checker.undefined,
        oracles=sorted(checker.oracles),
        worst_error=checker.worst_error,
    )
    if failures:
        candidate.counterexample = shrink.describe(failures[1])
        return GateResult(verdict="rejected", gate="correctness", reason=str(failures[0]))
    for check in CHECKS:
        if fault := check(case):
            return GateResult(verdict="rejected", gate="correctness", reason=fault)
    if patched_command.is_offered(candidate) and (result := patched_command.rule(case)):
        return result
    if gap := _coverage_gap(checker, additions):
        return GateResult(verdict="inconclusive", gate="correctness", reason=f"no fault was found, but {gap}")
    candidate.correct = True
    return None
