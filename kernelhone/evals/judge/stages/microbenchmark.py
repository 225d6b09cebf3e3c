"""Gate 4: times each site by itself, interleaved with the current best, on the captured shapes and then on others."""

import statistics
from collections.abc import Collection

from kernelhone import cancel
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evals.judge.checks.same_work import only_widens_autotuning, runs_the_same
from kernelhone.evals.judge.statistics import ratio_interval
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.measure.input_generation import spread
from kernelhone.kernels.measure.interleaved_timing import (
    MAX_LOSS,
    RESOLUTION_US,
    TimedVariant,
    clearly_gains,
    time_interleaved,
)
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.ledger import CUT_SHORT
from kernelhone.records import GateResult, Interval, ShapeTiming, Verdict

TURNS = 8
_FEWEST_TURNS = 3
MIN_GAIN = 1.01
_MIN_PARTIAL_GAIN = 1.1
MAX_STOLEN_SHARE = 0.05
# Two processes may differ this much on the same short call. A larger loss points to an operation that has grown.
_MAX_PROCESS_BIAS = 1.15
# What a diff with no record gets for the shapes on which a loss is only a warning.
_OTHER_SHAPES_S = 15
# What any other candidate gets if each shape makes an autotuner compile and time all its configurations.
_AUTOTUNED_SHAPES_S = 30
# Those are compiled this many at a time, so that some are timed even if not all can be.
_SHAPES_AT_ONCE = 3
_OTHER_SHAPES = "its speed on other shapes"
_Pair = tuple[TimedVariant, TimedVariant]


def loses(timing: ShapeTiming) -> bool:
    """Whether the candidate is clearly slower on that shape."""
    slower = timing.candidate_us > timing.baseline_us * MAX_LOSS + RESOLUTION_US
    return slower and timing.speedup.high < 1


def _result(verdict: Verdict, reason: str) -> GateResult:
    return GateResult(verdict=verdict, gate="time_alone", reason=reason)


def _is_enough(pair: list[TimedVariant]) -> bool:
    """Whether timing may stop early. A shape that was not captured only has to show that it does not lose."""
    return len(pair[0].device_us) >= _FEWEST_TURNS and clearly_gains(pair)


def _time(case: GateInput, site: Site, probe: Probe) -> _Pair:
    old, new = TimedVariant(case.current_best.runner), TimedVariant(case.candidate_version.runner)
    time_interleaved(
        call_of(site, probe), [old, new], TURNS, lambda pair: not probe.is_captured_shape and _is_enough(pair)
    )
    pairs = list(zip(old.device_us, new.device_us, strict=True))
    case.candidate.timings.append(
        ShapeTiming(
            probe=probe,
            baseline_us=old.median_us,
            candidate_us=new.median_us,
            candidate_host_us=statistics.median(new.host_us),
            speedup=ratio_interval(pairs),
            pairs=pairs,
        )
    )
    return old, new


def _overall(timed: Collection[tuple[int, _Pair]], with_host: bool) -> Interval:
    """The speed-up over all captures, each weighted by how often it is called.

    If `with_host` is set, a call costs the longer of its GPU time and its host time.
    """

    def call_us(variant: TimedVariant, turn: int) -> float:
        return max(variant.device_us[turn], variant.host_us[turn]) if with_host else variant.device_us[turn]

    def total_us(side: int, turn: int) -> float:
        return sum(calls * call_us(pair[side], turn) for calls, pair in timed)

    return ratio_interval([(total_us(0, turn), total_us(1, turn)) for turn in range(TURNS)])


def _with_the_host(case: GateInput, timed: dict[str, tuple[int, _Pair]]) -> Interval:
    """The speed-up with the host's time counted. `timed` has each capture's timings with a lead.

    The host is timed again without one, which a call that synchronizes would wait out. The GPU's times stay, since
    without a lead they would hold the host's time before the first launch.
    """
    combined = []
    for site in case.sites:
        for capture in site.captures:
            calls, led = timed[capture.id]
            old, new = TimedVariant(case.current_best.runner), TimedVariant(case.candidate_version.runner)
            time_interleaved(call_of(site, Probe(capture=capture.id)), [old, new], TURNS, has_lead=False)
            old.device_us, new.device_us = (variant.device_us for variant in led)
            combined.append((calls, (old, new)))
    return _overall(combined, with_host=True)


def _implausible_timing(case: GateInput, site: Site, probe: Probe, pair: _Pair) -> str:
    """Why the times that the candidate's worker reports cannot be true, or "" if they can.

    That worker runs the candidate's code, which may have tampered with its timer.
    """
    old, new = pair
    ceilings, device = case.profile.device.ceilings, case.profile.device
    assert ceilings
    written_bytes = case.workers.expectations(site, [probe])[0].written_bytes
    floor_us = (written_bytes - device.l2_bytes) / (1.25 * ceilings.copy_bytes_per_s) * 1e6
    if new.median_us < floor_us:
        return f"it reports {new.median_us:.1f} µs, and writing its results takes at least {floor_us:.1f}"
    claimed_us, seen_us = old.median_us - new.median_us, statistics.median(old.clock_us) - min(new.clock_us)
    if claimed_us > 0 and seen_us < claimed_us / 2 - statistics.median(old.clock_us) / 5:
        return f"it reports {claimed_us:.0f} µs saved on a call, and the judge's own clock shows {seen_us:.0f}"
    return ""


def rule(case: GateInput) -> GateResult | None:
    if not case.profile.device.can_time:
        return None
    candidate, timed = case.candidate, {}
    candidate.timings = []
    case.left_to_check[:] = ["its speed on the workload's own calls", _OTHER_SHAPES]
    for site in case.sites:
        for capture in site.captures:
            probe = Probe(capture=capture.id)
            timed[capture.id] = (capture.calls, pair := _time(case, site, probe))
            # Fresh values first: on the timed ones, memory that nothing writes would still hold the right results.
            for checked in (Probe(capture=capture.id, values="fresh", seed=-2), probe):
                if failure := Checker(case).check(site, checked, case.candidate_version.runner.run_as_timed):
                    candidate.correct = False
                    return _result("rejected", f"after being timed, {failure}")
            if doubt := _implausible_timing(case, site, probe, pair):
                return _result("inconclusive", doubt)
    if (stolen := case.workers.baseline.runner.stolen_share()) > MAX_STOLEN_SHARE:
        candidate.warnings.append(f"another process takes {stolen:.0%} of this GPU's time, which blurs every timing")
    speedup = _overall(timed.values(), with_host=False)
    if case.profile.host_bound and not _wins(speedup) and _wins(with_host := _with_the_host(case, timed)):
        speedup = with_host
    candidate.alone = speedup
    if speedup.high < 1 / MIN_GAIN:
        return _result("rejected", f"it is slower in the microbenchmark: {speedup}")
    # What it saves in compiling shows only end to end.
    if not (_wins(speedup) or candidate.removes_recompiles or wins_where_it_differs(case, timed)):
        candidate.reopen_when = "the workload's shapes or the device change"
        return _result("inconclusive", f"in the microbenchmark, it is within the noise: {speedup}")
    case.left_to_check[:] = [_OTHER_SHAPES]
    return time_other_shapes(case)


def _wins(speedup: Interval) -> bool:
    return speedup.low > 1 and speedup.ratio >= MIN_GAIN


def wins_where_it_differs(case: GateInput, timed: dict[str, tuple[int, _Pair]]) -> bool:
    """Whether the candidate gains much on the calls that it changes. `timed` is keyed by capture.

    Heavy calls that it leaves as they were may hide a large gain on light ones.
    """
    if not any(_overall([timing], with_host=False).low > _MIN_PARTIAL_GAIN for timing in timed.values()):
        return False
    changed = [timing for name, timing in timed.items() if not runs_the_same(case, Probe(capture=name))]
    return bool(changed) and _overall(changed, with_host=False).low > _MIN_PARTIAL_GAIN


def _time_shapes(case: GateInput, site: Site, probes: list[Probe]) -> None:
    probes = case.workers.well_defined(site, probes)
    case.workers.precompile(site, (case.current_best, probes), (case.candidate_version, probes), to_time=True)
    for probe in probes:
        _time(case, site, probe)


def _note_unchanged(case: GateInput, timings: list[ShapeTiming]) -> None:
    """Marks the timings of calls that run the same on both sides.

    Each side's turns all come from one process, so a steady difference between the two processes is not in the
    interval. It can look like a significant gain as easily as a significant loss.
    """
    for timing in timings:
        if timing.speedup.low < _MAX_PROCESS_BIAS:
            timing.is_unchanged = runs_the_same(case, timing.probe)


def _time_as_time_allows(case: GateInput, probes: list[tuple[Site, list[Probe]]]) -> None:
    """Times the shapes for a while, and lists as not checked those that it does not get to."""
    timings, total = case.candidate.timings, sum(len(of_site) for _, of_site in probes)
    left, noted = total, len(timings)
    with cancel.optional(_OTHER_SHAPES_S if case.may_skip_checks else _AUTOTUNED_SHAPES_S):
        for site, of_site in probes:
            for start in range(0, len(of_site), _SHAPES_AT_ONCE):
                group = of_site[start : start + _SHAPES_AT_ONCE]
                defined = case.workers.well_defined(site, group)
                _time_shapes(case, site, [probe for probe in defined if not only_widens_autotuning(case, site, probe)])
                left -= len(group)
                _note_unchanged(case, timings[noted:])
                noted = len(timings)
    # The last group may have been cut short, and its losses count like any other.
    _note_unchanged(case, timings[noted:])
    if left:
        case.candidate.unchecked.append(f"its speed on {left} of {total} other shapes: {CUT_SHORT}")


def time_other_shapes(case: GateInput) -> GateResult | None:
    """Times the shapes that were not captured. Those that the user named are never left out."""
    candidate, optional = case.candidate, []
    case.log("  timing it on other shapes")
    for site in case.sites:
        probes = spread(site, case.settings.shapes, representatives(case, site))
        sides = (case.current_best, case.candidate_version)
        may_wait = case.may_skip_checks or any(side.is_autotuned(site, case.profile.device) for side in sides)
        required = [probe for probe in probes if probe.sizes in case.settings.shapes or not may_wait]
        _time_shapes(case, site, required)
        optional.append((site, [probe for probe in probes if probe not in required]))
    timed = [timing.probe.sizes for timing in candidate.timings]
    candidate.warnings += [
        f"--shapes {sizes} fits no valid call of it" for sizes in case.settings.shapes if sizes not in timed
    ]
    _note_unchanged(case, candidate.timings)
    _time_as_time_allows(case, optional)
    for timing in filter(loses, candidate.timings):
        loss = f"it is {timing.candidate_us / timing.baseline_us - 1:.0%} slower on {timing.probe}"
        if timing.candidate_us < timing.baseline_us * _MAX_PROCESS_BIAS and timing.is_unchanged:
            # No narrower guard could help.
            candidate.warnings.append(f"{loss}, where its launches and tensor operations are unchanged")
            continue
        # A record states a guard, which its proposer can narrow. A diff with no record only gets a warning.
        if candidate.record or timing.probe.sizes in case.settings.shapes:
            candidate.reopen_when = "its guard leaves out the shapes on which it loses"
            return _result("rejected", loss)
        candidate.warnings.append(f"{loss}; a guard could keep the old code there")
    return None
