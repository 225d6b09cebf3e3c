"""Runs the user's command with the patch, and compares what each call computes with the baseline's run.

Summaries only point at calls. A call that differs is captured from a second run of the baseline and replayed. If the
replay agrees, then the difference comes from what the patch carries over from earlier calls.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kernelhone import cancel
from kernelhone.errors import SandboxError, UncheckableError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import other_calls, shrink
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.measure.call_differences import Difference, compare, count_calls, largest_distance
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.kernels.profiling.instrumentation import instrumented_sources, with_sites_recorded
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Sources
from kernelhone.records import Candidate, GateResult
from kernelhone.sandbox.protocol import Captures, Outcome

# So many of each kind of suspect are replayed: the first, the first on the same inputs, the worst, and the outliers.
_SUSPECTS = 4
# A difference is blamed on the patch only if it is this many times larger than any that has an innocent cause.
_MARGIN = 8
# The command runs beside the probes only if this many copies of it would fit on the device.
_ROOM_FOR_WORKERS = 4


def is_users_diff(candidate: Candidate) -> bool:
    """Whether the candidate is a user's own diff. It gets this check at once, and a search's wins get it together."""
    return candidate.origin.proposer == "patch"


@dataclass
class _Comparison:
    """One site's calls in the baseline's run and in the patched one."""

    site: Site
    differences: list[Difference]
    suspects: list[Difference]

    @property
    def to_replay(self) -> list[Difference]:
        worst = sorted(self.suspects, key=lambda suspect: -suspect.distance)
        alike = [suspect for suspect in self.suspects if suspect.has_same_inputs]
        groups = (alike, self.suspects, worst, self._outliers)
        return list(dict.fromkeys(suspect for group in groups for suspect in group[:_SUSPECTS]))

    @property
    def _outliers(self) -> list[Difference]:
        """The calls that differ far more than most, as a fault in a few elements of a large result makes them."""
        usual = statistics.median([difference.distance for difference in self.differences] or [0])
        found = [
            difference
            for difference in self.differences
            if difference.distance > _MARGIN * usual and (difference.has_same_inputs or difference.is_notable)
        ]
        return sorted(found, key=lambda difference: -difference.distance)


@dataclass
class _Runs:
    """What the runs of the command showed."""

    recorded: Outcome
    # The patched command with nothing inserted in its source, where that was needed.
    plain: Outcome | None
    comparisons: list[_Comparison] = field(default_factory=list)
    # The baseline's second run, and the ids of the calls that had been kept before it captured the suspects.
    again: list[Captures] = field(default_factory=list)
    known: set[str] = field(default_factory=set)


def _run_plainly(case: GateInput, patch: Sources) -> Outcome:
    """Runs the command with nothing recorded. One that would not end has its steps counted, to be stopped."""
    counted = instrumented_sources(Codebase(case.base, patch), case.profile.clock.marks_to_stop_at)
    return case.workers.executor.run_workload(patch | counted)


def _run(case: GateInput) -> _Runs:
    """Makes every run that this check needs. It asks nothing of the workers, which may be busy meanwhile."""
    executor, patch = case.workers.executor, case.accumulated | case.edited
    recorded = executor.summarize(
        with_sites_recorded(case.after, case.profile.clock.marks_to_stop_at, case.sites, patch)
    )
    # The recording may be what fails, and it turns torch.compile off.
    runs = _Runs(recorded, _run_plainly(case, patch) if recorded.failure or case.profile.uses_torch_compile else None)
    for site in case.sites:
        differences = compare(executor.captured(), recorded.captures, site.id)
        suspects = [difference for difference in differences if difference.is_suspect(case.policy == "exact")]
        runs.comparisons.append(_Comparison(site, differences, suspects))
    wanted = {found.site.id: [suspect.number for suspect in found.to_replay] for found in runs.comparisons}
    if any(wanted.values()) and not (runs.plain and runs.plain.failure):
        runs.known = {call.id for site in case.sites for call in site.other_calls}
        runs.again = other_calls.capture_more(case, wanted).captures
    return runs


@contextlib.contextmanager
def started(case: GateInput) -> Iterator[Callable[[], GateResult | None]]:
    """Yields this check. If the device has room, the command runs beside the body of the `with`."""
    device = case.profile.device
    if not device.can_time or _ROOM_FOR_WORKERS * case.profile.peak_device_bytes > device.memory_bytes:
        yield functools.partial(rule, case)
        return
    with cancel.in_background(functools.partial(_run, case)) as runs:
        # A failure may come from sharing the GPU, so it is repeated alone.
        yield lambda: rule(case) if runs().recorded.failure else _judge(case, runs())


def rule(case: GateInput) -> GateResult | None:
    case.log("  running the command with it")
    _free_device(case)
    return _judge(case, _run(case))


def _judge(case: GateInput, runs: _Runs) -> GateResult | None:
    if runs.plain and runs.plain.failure and (result := _crash(case, runs.plain)):
        return result
    baseline = case.workers.executor.captured()
    if result := _examine(case, baseline, runs):
        return result
    if failure := runs.recorded.failure:
        reason = f"with it, the command fails while its calls are recorded, and not otherwise: {failure}"
        return GateResult(verdict="inconclusive", gate="correctness", reason=reason)
    for comparison in runs.comparisons:
        _note_unchecked(case, baseline, runs.recorded.captures, comparison)
    return None


def _free_device(case: GateInput) -> None:
    """The workload needs the device memory that the workers have cached, and a large one needs all that they hold."""
    profile = case.profile
    if profile.device.can_time and 2 * profile.peak_device_bytes > profile.device.memory_bytes:
        case.workers.close()
    elif profile.device.can_time:
        case.workers.release()


def _rejected(reason: str) -> GateResult:
    return GateResult(verdict="rejected", gate="correctness", reason=reason)


def _crash(case: GateInput, outcome: Outcome) -> GateResult | None:
    """Blames the patch for the failure of a plain run, unless the command fails without the patch too."""
    if case.profile.device.can_time:
        # The workers may have held memory that it needs.
        case.workers.close()
        if not (outcome := _run_plainly(case, case.accumulated | case.edited)).failure:
            return None
    if (unpatched := _run_plainly(case, {})).failure:
        hint = "; it ran isolated, and may need --network, --readable or --writable" if unpatched.isolated else ""
        reason = f"the command now fails without the change too: {unpatched.failure}{hint}"
        return GateResult(verdict="inconclusive", gate="correctness", reason=reason)
    last_line = outcome.output_tail.rpartition("\n")[2]
    return _rejected(f"with it, the command fails: {outcome.failure}" + (f": {last_line}" if last_line else ""))


def _examine(case: GateInput, baseline: list[Captures], runs: _Runs) -> GateResult | None:
    """Replays suspects, and takes those that are cleared off the list."""
    for comparison in runs.comparisons if runs.again else ():
        noise = compare(baseline, runs.again, comparison.site.id)
        fresh = [call for call in comparison.site.other_calls if call.id not in runs.known]
        for suspect in comparison.to_replay:
            calls = [call for call in fresh if call.number == suspect.number]
            with contextlib.suppress(UncheckableError):
                if calls and (reason := _fault(case, comparison, suspect, calls, noise)):
                    return _rejected(reason)
    return None


def _fault(
    case: GateInput, comparison: _Comparison, suspect: Difference, calls: list[Capture], noise: list[Difference]
) -> str:
    """Why the patch is wrong on a suspect, or "". `calls` are its captures, one from each process."""
    site, checker = comparison.site, Checker(case)
    for call in calls:
        if failure := other_calls.replay(checker, site, call, case.candidate_version.runner.run):
            case.candidate.counterexample = shrink.describe(failure)
            return f"on the workload's call {suspect.number + 1}, {failure}"
    if _is_unexplained(suspect, comparison.differences, noise):
        apart_alone = max(_distance_alone(case, site, call) for call in calls)
        if suspect.distance > _MARGIN * apart_alone:
            return (
                f"in the command, call {suspect.number + 1} of `{site.root.name}` {suspect.what}, unlike the baseline "
                "on the same inputs. Alone that call is right, so the patch carries state between calls, "
                "or depends on some that a replay lacks"
            )
    if suspect in comparison.suspects and suspect.has_same_inputs and not suspect.is_far:
        comparison.suspects.remove(suspect)
    return ""


def _is_unexplained(suspect: Difference, differences: list[Difference], noise: list[Difference]) -> bool:
    """Whether a call differs on the same inputs, by far more than the baseline's own two runs do.

    It must also differ far more than the earlier calls, since data that no summary sees may have drifted by rounding.
    """
    is_reproduced = any(other.place == suspect.place and other.has_same_inputs for other in noise)
    if not (suspect.has_same_inputs and suspect.inputs_are_whole and suspect.is_far and is_reproduced):
        return False
    earlier = differences[: differences.index(suspect)]
    return suspect.distance > _MARGIN * max(other.distance for other in earlier + noise if other.has_same_inputs)


def _distance_alone(case: GateInput, site: Site, capture: Capture) -> float:
    """How far apart the versions are on a replay that passed, as ties, cancellation or unwritten memory make them."""
    call = call_of(site, Probe(capture=capture.id))
    try:
        ours = case.workers.baseline.runner.sketches(call)
        return largest_distance(ours, case.candidate_version.runner.sketches(call, poison=1))
    except SandboxError as error:
        raise UncheckableError(str(error)) from None


def _note_unchecked(
    case: GateInput, baseline: list[Captures], patched: list[Captures], comparison: _Comparison
) -> None:
    site, total = comparison.site, count_calls(baseline, comparison.site.id)
    compared = {difference.place[:2] for difference in comparison.differences}
    differing = {suspect.place[:2] for suspect in comparison.suspects}
    kept = len(site.captures) + len(site.other_calls)
    calls = f"of the {total:,} calls of `{site.root.name}` in the patched command"
    if case.profile.clock.is_stopped:
        case.candidate.unchecked.append(
            f"any call of `{site.root.name}` after its first {total:,}, where the command was stopped"
        )
    if not total:
        case.candidate.unchecked.append(f"the calls of `{site.root.name}` in the patched command, which have no record")
    if missing := total - len(compared):
        made = count_calls(patched, site.id)
        why = f"it made {made:,}" if made != total else "very many calls are sampled, and a CUDA graph hides its own"
        case.candidate.unchecked.append(f"{missing:,} {calls} ({why}); {kept} calls were kept to be replayed")
    if differing:
        case.candidate.unchecked.append(
            f"{len(differing):,} {calls}, whose results differ between the runs though no replay shows a fault"
        )
