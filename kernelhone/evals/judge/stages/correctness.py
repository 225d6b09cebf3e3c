"""Gate 3: wherever the baseline is well defined, the candidate must agree with it."""

import decimal
import functools
from collections.abc import Callable

from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import (
    branch_coverage,
    cpu_callers,
    idle_arguments,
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
from kernelhone.evals.judge.probing.base_probe import BaseProbes
from kernelhone.evals.judge.probing.search import FaultSearch, Stage
from kernelhone.evals.judge.probing.site_domain import prepare_tensors
from kernelhone.evals.judge.stages import scope
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.records import Correctness, GateResult

_OTHER_CHECKS = "recompiles, other GPUs and the patched command"
# Atomics and autotuners make an error differ a little from one run to the next.
_ERROR_MARGIN = 1.1
# These run in order, once every probe has passed. Each returns why the candidate is rejected, or "".
CHECKS: list[Callable[[GateInput], str]] = [
    recompiles.fault,
    other_gpus.fault,
]


def _check_repeats(case: GateInput, site: Site) -> ProbeFailure | None:
    """Calls the candidate repeatedly. Its results may vary or be overwritten only if the baseline's are too."""
    for capture in representatives(case, site):
        probe = BaseProbes(case, site, capture).on_the_workloads_path().changed(values="fresh")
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


def _leave_out_changed_interfaces(case: GateInput) -> None:
    """Leaves an autograd function to the check of its callers, if the patch changes what they pass each other."""
    for site in (site for site in case.sites if site.kind == "autograd"):
        users = case.before.users(site.root) | case.after.users(site.root)
        callers = {user for user in users if user.name.partition(".")[0] != site.root.name}
        edited_roots = {other.root for other in case.sites} & {*case.candidate.symbols}
        if not callers or not callers <= edited_roots:
            continue
        if Checker(case).check(site, Probe(capture=site.captures[0].id), case.candidate_version.runner.run):
            case.candidate.checked_sites.remove(site.id)
            case.candidate.unchecked.append(f"`{site.root.name}` by itself, since the patch changes how it is called")


def _first_failure(checker: Checker, additions: Additions) -> tuple[ProbeFailure, ProbeFailure] | None:
    """The first probe on which the candidate is wrong, both as it was found and after shrinking."""
    case = checker.case
    _leave_out_changed_interfaces(case)
    # Each stage has the words for what it checks, and says whether its failure can be shrunk.
    stages: list[tuple[str, Stage, bool]] = []
    for site in case.sites:
        name, probing = f"`{site.root.name}`", FaultSearch(checker, additions, site).stages()
        stages += [(f"{what} of {name}", stage, case.shrinks) for what, stage in probing.items()]
        stages.append((f"repeated calls of {name}", functools.partial(_check_repeats, case, site), False))
        stages.append((f"oversized calls of {name}", functools.partial(large_inputs.check, case, site), False))
    for number, (_, stage, shrinks) in enumerate(stages):
        case.left_to_check[:] = [*(what for what, _, _ in stages[number:]), _OTHER_CHECKS]
        if failure := stage():
            return failure, shrink.shrink(Checker(case), failure) if shrinks else failure
    case.left_to_check[:] = [_OTHER_CHECKS]
    return None


def _repeat_probe(case: GateInput, text: str) -> GateResult:
    """Checks only the probe that `--probe` names."""
    other_calls.capture_probed(case, text)
    site, probe = shrink.find_probe(text, case.sites)
    capture, run = site.capture(probe.capture), case.candidate_version.runner.run
    if large_inputs.is_oversized(capture, probe):
        failure = large_inputs.check(case, site, probe)
    elif probe == Probe(capture=capture.id) and capture in site.other_calls:
        failure = other_calls.replay(Checker(case), site, capture, run)
    else:
        prepare_tensors(case, site)
        failure = Checker(case).check(site, probe, run) or _check_repeats(case, site)
    if failure:
        return GateResult(verdict="rejected", gate="correctness", reason=str(failure))
    return GateResult(verdict="inconclusive", gate="correctness", reason="it passes that probe, and no other was run")


def _uncompiled(checker: Checker) -> list[str]:
    """Notes the new kernels that only the interpreter ran, as when a guard tests for it."""
    case = checker.case
    if case.profile.device.can_time or any(site.kernels for site in case.sites):
        return []
    calls = (case.candidate_version.launches(site, case.profile.device).values() for site in case.sites)
    compiled = {launch.kernel for of_site in calls for launches in of_site for launch in launches}
    return [
        f"whether `{kernel.name}` compiles for a GPU: on CPU tensors, only the interpreter gets to its launch"
        for kernel in sorted(checker.launched - compiled, key=str)
    ]


def _coverage_gap(checker: Checker, additions: Additions) -> str:
    """Names a part of the candidate that the probes did not run, if there is one. It also records what they ran."""
    case, candidate = checker.case, checker.case.candidate
    loaded = case.candidate_version.runner.sources()
    candidate.source_sha256 = {file: loaded[file] for file in candidate.files if file in loaded}
    unreached, notes = branch_coverage.unreached(checker, additions)
    candidate.unchecked += [f"{additions.branches[number]}: no probe reached it" for number in notes]
    candidate.unchecked += _uncompiled(checker)
    for file, digest in candidate.source_sha256.items():
        if digest != candidate.files[file]:
            return f"the {file} that ran is not the candidate's"
    if gap := scope.unchecked(case, checker.launched):
        return gap
    if unreached and not case.covered_elsewhere:
        candidate.has_unreached_branch = True
        advice = "; add a call that does to the workload" if patched_command.is_users_diff(candidate) else ""
        return f"no probe reached {additions.branches[unreached[0]]}{advice}"
    return "" if case.covered_elsewhere else idle_arguments.gap(checker)


def _rounded_up(error: float) -> float:
    """The error to one significant digit. The setting `max_error` must be below one."""
    return min(0.99, float(decimal.Context(prec=1, rounding=decimal.ROUND_UP).create_decimal_from_float(error)))


def rule(case: GateInput) -> GateResult | None:
    if case.settings.probe:
        return _repeat_probe(case, case.settings.probe)
    if not patched_command.is_users_diff(case.candidate):
        return _rule(case, lambda: None)
    with patched_command.started(case) as check_command:
        return _rule(case, check_command)


def _rule(case: GateInput, check_command: Callable[[], GateResult | None]) -> GateResult | None:
    candidate, checker, additions = case.candidate, Checker(case), Additions(case)
    failures = _first_failure(checker, additions)
    candidate.correctness = Correctness(
        probes=len(checker.counted),
        undefined_probes=len(checker.undefined),
        oracles=sorted(checker.oracles),
        worst_error=checker.worst_error,
        has_same_bits=checker.has_same_bits,
    )
    if failures:
        candidate.counterexample = shrink.describe(failures[1])
        return GateResult(verdict="rejected", gate="correctness", reason=str(failures[0]))
    for check in CHECKS:
        if fault := check(case):
            return GateResult(verdict="rejected", gate="correctness", reason=fault)
    cpu_callers.warn(case)
    if result := check_command():
        return result
    if gap := _coverage_gap(checker, additions):
        return GateResult(verdict="inconclusive", gate="correctness", reason=f"no fault was found, but {gap}")
    if checker.doubts:
        return GateResult(verdict="inconclusive", gate="correctness", reason=checker.doubts[0])
    if checker.rounding_error:
        candidate.needed_max_error = _rounded_up(checker.rounding_error * _ERROR_MARGIN)
    else:
        candidate.correct = True
    return None
