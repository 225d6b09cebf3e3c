"""Replays, with their own values, the workload's calls that were kept beside the timed captures."""

import time

from kernelhone.errors import SandboxError, UncheckableError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import shrink
from kernelhone.evals.judge.checks.checker import Checker, ProbeFailure, Runner
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.kernels.profiling.capturing import MAX_CAPTURES, as_other_call
from kernelhone.kernels.profiling.instrumentation import with_sites_recorded
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.sandbox.protocol import Outcome

_MAX_SITE_S = 30
_BATCH = 16


def first_failure(checker: Checker, site: Site, run: Runner) -> ProbeFailure | None:
    """The first of the site's other calls on which the candidate is wrong. Those left out are noted as unchecked."""
    case, deadline = checker.case, time.monotonic() + _MAX_SITE_S
    # The order spreads the calls over the whole run, in case time runs out.
    batches = -(-len(site.other_calls) // _BATCH)
    left, reasons = len(site.other_calls), []
    for calls in (site.other_calls[start::batches] for start in range(batches)):
        probes = [Probe(capture=call.id) for call in calls]
        if time.monotonic() < deadline:
            case.workers.precompile(site, (case.workers.baseline, probes), (case.candidate_version, probes))
        for call in calls:
            if time.monotonic() >= deadline:
                reasons.append(f"their replays would take over {_MAX_SITE_S} s")
                break
            try:
                if failure := replay(checker, site, call, run):
                    return failure
                left -= 1
            except UncheckableError as error:
                reasons.append(str(error))
    if left:
        kept = len(site.captures) + len(site.other_calls)
        case.candidate.unchecked.append(
            f"replays of {left} of the {kept} kept calls of `{site.root.name}`: {reasons[0]}"
        )
    return None


def replay(checker: Checker, site: Site, call: Capture, run: Runner) -> ProbeFailure | None:
    """Checks one call. It raises `UncheckableError` if the baseline cannot replay it."""
    probe, baseline = Probe(capture=call.id), checker.case.workers.baseline.runner
    try:
        return checker.check(site, probe, run)
    except UncheckableError as error:
        try:
            # An output buffer that already held its results makes the call seem to do nothing.
            call.stale_outputs = baseline.stale_outputs(call_of(site, probe))
            done = baseline.sketches(call_of(site, probe))
        except SandboxError:
            raise error from None
    if done.results or done.changes:
        return checker.check(site, probe, run)
    # The baseline rightly does nothing here, as on a batch that is all padding.
    try:
        changed = checker.case.candidate_version.runner.sketches(call_of(site, probe)).changes
    except SandboxError as error:
        return ProbeFailure(site, probe, f"it fails: {error}", cost_a_worker=True)
    if changed:
        return ProbeFailure(site, probe, f"it changes {min(changed)}, which the baseline leaves alone", False)
    return None


def capture_more(case: GateInput, wanted: dict[str, list[int]]) -> Outcome:
    """Runs the baseline again, and adds the calls with those numbers to their sites' other calls."""
    marked = with_sites_recorded(Codebase(case.base), case.profile.clock.marks_to_stop_at, case.sites, {})
    outcome = case.workers.executor.summarize(marked, wanted)
    for site in case.sites:
        processes = [report.sites[site.id] for report in outcome.captures if site.id in report.sites]
        site.other_calls += [as_other_call(group, site) for calls in processes for group in calls.others]
    return outcome


def capture_probed(case: GateInput, text: str) -> None:
    """Captures the call that `--probe` names, if this run did not keep it."""
    site_id, rank, _ = shrink.read_probe(text)
    kept = [call.number for site in case.sites if site.id == site_id for call in site.other_calls]
    if (number := rank - MAX_CAPTURES) >= 0 and number not in kept:
        capture_more(case, {site_id: [number]})
