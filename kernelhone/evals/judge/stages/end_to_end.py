"""Gate 6: times the user's own command with and without the accumulated patch, in pairs of fresh processes.

It runs once in a run, on all the wins together.
"""

import itertools
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kernelhone import cancel
from kernelhone.evals.judge.statistics import LOOKS, is_settled, pairs_to_settle, sequential_interval
from kernelhone.evidence import Profile
from kernelhone.kernels.profiling.instrumentation import instrumented_sources
from kernelhone.kernels.profiling.timing_mode import COMMAND, read_metric
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Run, Sources
from kernelhone.records import Candidate, EndToEnd, GateResult, Verdict
from kernelhone.sandbox.protocol import TimedRun, Turn
from kernelhone.sandbox.requests import Executor, Pairing

_TURN_S = 0.15
_MAX_TURNS = 12
_CONTEXT_BYTES = 1 << 30
# The estimate rests on the run that captured the calls, and a plain run may take only this share of it.
_BEST_CASE = 0.25


class NoSampleError(Exception):
    """A pair of runs gave no times to compare, which ends the gate with `result`."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.result = GateResult(verdict=verdict, gate="end_to_end", reason=reason)


def host_is_slower(profile: Profile, wins: list[Candidate]) -> bool:
    """Whether, with the wins, the host needs longer to queue each of their calls than the GPU needs to run it."""
    timings = [timing for win in wins for timing in win.timings if timing.probe.is_captured_shape]
    compiled = profile.uses_graphs or profile.uses_torch_compile
    return not compiled and all(timing.candidate_host_us > timing.candidate_us for timing in timings)


def pairs_together(profile: Profile) -> int:
    """How many pairs to start at once, given the spare cores and memory. Starting takes most of a short run."""
    room = [
        len(os.sched_getaffinity(0)) / 2,
        0.85 * profile.device.memory_bytes / (profile.peak_device_bytes + _CONTEXT_BYTES),
        0.5 * psutil.virtual_memory().available / (profile.peak_host_bytes + _CONTEXT_BYTES),
    ]
    return max(1, min(min(LOOKS), int(min(room) / 2)))


def _can_take_turns(profile: Profile) -> bool:
    both_fit = 2 * (profile.peak_device_bytes + _CONTEXT_BYTES) < 0.95 * profile.device.memory_bytes
    # A script that prints its own timings would count the time that it spent waiting for its turn.
    return both_fit and profile.clock.mode != "metric" and profile.ranks == 1


def expected_s(profile: Profile, pairs: int) -> float:
    """About how long it takes to time that many pairs."""
    if not _can_take_turns(profile):
        return 2 * pairs * profile.wall_s
    # Processes that start together slow each other a little, and then each takes its turns.
    starts = math.ceil(pairs / pairs_together(profile))
    return (starts + pairs / 4) * profile.wall_s + 2 * pairs * profile.device_s


def stops(profile: Profile) -> list[int]:
    """The steps at which a run lets the other side have its turn. The steps before the first stop are warm-up."""
    steps = profile.clock.steps
    warm_up = max(2, steps // 10)
    turns = max(1, min(_MAX_TURNS, steps - warm_up, int(profile.device_s / _TURN_S)))
    return [warm_up + (steps - warm_up) * turn // turns for turn in range(turns + 1)] if steps else []


def _step_turns(run: TimedRun) -> list[tuple[int, Turn]]:
    return [
        (turn.steps - last.steps, turn)
        for last, turn in itertools.pairwise(run.turns)
        if last.kind == turn.kind == "step"
    ]


def _less_compilation(old_turns: list[Turn], new_turns: list[Turn]) -> tuple[float, float]:
    """Each side's seconds without compilation.

    The candidate is excused no more compilation than the baseline needed, so that recompiling counts against it.
    """
    compile_s = sum(turn.compile_s for turn in old_turns)
    excused_s = min(compile_s, sum(turn.compile_s for turn in new_turns))
    old_s, new_s = _elapsed(old_turns, new_turns)
    return old_s - compile_s, new_s - excused_s


def _elapsed(old_turns: list[Turn], new_turns: list[Turn]) -> tuple[float, float]:
    return sum(turn.elapsed_s for turn in old_turns), sum(turn.elapsed_s for turn in new_turns)


def read_pair(
    mode: str, baseline: TimedRun, candidate: TimedRun, counts_compilation: bool = False
) -> tuple[float, float] | None:
    """The seconds that each side took, or None if the baseline never reached what the mode times."""
    seconds = _elapsed if counts_compilation else _less_compilation
    if mode == "calls":
        old_calls, new_calls = (
            [turn.call_s for turn in run.turns if turn.kind == "calls"] for run in (baseline, candidate)
        )
        if len(old_calls) != len(new_calls):
            raise NoSampleError(
                "inconclusive", f"it benchmarks {len(new_calls)} Triton calls, and the baseline {len(old_calls)}"
            )
        return (sum(old_calls), sum(new_calls)) if old_calls else None
    if mode == "command":
        turns = [[turn for turn in run.turns if turn.kind != "arrived"] for run in (baseline, candidate)]
        return seconds(*turns) if all(turns) else None
    old, new = _step_turns(baseline), _step_turns(candidate)
    if not old:
        return None
    if not new:
        raise NoSampleError("inconclusive", "with it, the workload no longer runs the steps that are timed")
    # A loop that runs for a fixed time takes more steps on the faster side; only those that both took count.
    shared = min(len(old), len(new))
    steps = sum(count for count, _ in old[:shared])
    old_s, new_s = seconds([turn for _, turn in old[:shared]], [turn for _, turn in new[:shared]])
    return old_s / steps, new_s / steps


@dataclass
class Confirmation:
    """Times pairs of runs until the speed-up is settled. The pairs are kept in `run`, so it can be resumed."""

    executor: Executor
    base: Path
    run: Run
    profile: Profile
    accumulated: Sources
    waits_for_host: bool = False
    # The files that the baseline's side has in place of the base's own.
    baseline_sources: Sources = field(default_factory=dict)
    # Whether time spent on compiling and autotuning counts, as it must for a change that is meant to save it.
    counts_compilation: bool = False

    def __post_init__(self) -> None:
        profile = self.profile
        self._clock = profile.clock
        self._sides = [
            sources | instrumented_sources(Codebase(self.base, sources), self._clock.marks)
            for sources in (self.baseline_sources, self.accumulated)
        ]
        self._take_turns = _can_take_turns(profile)
        # Whether more time might have settled what the result leaves open.
        self.ran_out_of_time = False
        self.candidate_first: list[bool] = []
        self._together = pairs_together(profile) if self._take_turns else 1

    def rule(self, left_s: Callable[[], float], save: Callable[[], None], log: Callable[[str], None]) -> GateResult:
        """Decides the gate. A look after the first is taken only if `left_s` holds all its pairs.

        It raises `OutOfTime` if the deadline allows no first look, and starts none that clearly cannot end in time.
        """
        pairs = self.run.pairs
        pair_s = least_s = _BEST_CASE * expected_s(self.profile, min(LOOKS)) / min(LOOKS)
        try:
            for look in LOOKS:
                while missing := max(0, look - len(pairs)):
                    # The first pairs also compile, so the time that they took says little of the first look's others.
                    fits = missing * least_s < cancel.left_s() if look == min(LOOKS) else missing * pair_s <= left_s()
                    if not fits:
                        raise cancel.OutOfTime
                    start = time.monotonic()
                    pairs += (samples := self._sample(min(self._together, missing)))
                    pair_s = (time.monotonic() - start) / len(samples)
                    save()
                    log(f"end to end: {len(pairs)} of {look} pairs timed")
                if is_settled(pairs[:look]):
                    break
        except NoSampleError as error:
            return error.result
        except cancel.OutOfTime:
            if len(pairs) < min(LOOKS):
                raise
            self.ran_out_of_time = pairs_to_settle(pairs) is not None
        return self._conclude(pair_s)

    def _conclude(self, pair_s: float) -> GateResult:
        speedup, clock = sequential_interval(self.run.pairs), self._clock
        assert speedup
        description = clock.description
        if self.counts_compilation and clock.mode in ("steps", "command"):
            description += ", with compilation and autotuning"
        self.run.end_to_end = EndToEnd(mode=clock.mode, description=description, pairs=self.run.pairs, speedup=speedup)
        if speedup.low > 1:
            return GateResult(
                verdict="accepted", gate="end_to_end", reason=f"correct, and faster end to end: {speedup}"
            )
        gain = "it compiles less" if self.counts_compilation else "faster in the microbenchmark"
        if speedup.high < 1:
            return GateResult(
                verdict="rejected",
                gate="end_to_end",
                reason=f"{gain}, but slower end to end: {speedup}",
            )
        why = "; the host is the limit" if self.profile.host_bound or self.waits_for_host else ""
        needed = pairs_to_settle(self.run.pairs)
        outlook = f"even {max(LOOKS)} pairs are unlikely to settle it"
        if needed:
            outlook = f"{needed} pairs, about {(needed - speedup.samples) * pair_s:.0f} s more of budget, may settle it"
        reason = f"{gain}, but within the noise end to end: {speedup}{why}; {outlook}"
        return GateResult(verdict="inconclusive", gate="end_to_end", reason=reason)

    def _sample(self, count: int) -> list[tuple[float, float]]:
        orders = [random.random() < 0.5 for _ in range(count)]
        pairing = Pairing(
            self._clock.mode,
            stops(self.profile),
            self._take_turns,
            orders,
            self.accumulated,
            self.profile.ranks,
            self.counts_compilation,
        )
        timed = self.executor.time_pairs(self._sides[0], self._sides[1], pairing)
        if any(run.failure for pair in timed for run in pair) and self._take_turns:
            # Copies may not be able to share a port, a file or the device's memory.
            self._take_turns, self._together = count > 1, 1
            return self._sample(1)
        self.candidate_first += orders
        return [self._read(*pair) for pair in timed]

    def _read(self, baseline: TimedRun, candidate: TimedRun) -> tuple[float, float]:
        if baseline.failure:
            raise NoSampleError("inconclusive", f"the unchanged workload failed while being timed: {baseline.failure}")
        if candidate.failure:
            raise NoSampleError("rejected", f"with it, the workload fails: {candidate.failure}")
        if escaped := [file for turn in candidate.turns for file in turn.escaped]:
            raise NoSampleError(
                "inconclusive", f"the workload ran the checkout's own {escaped[0]}, not the candidate's"
            )
        if self._clock.mode == "metric":
            return self._read_metric(baseline, candidate)
        if (
            not (sample := read_pair(self._clock.mode, baseline, candidate, self.counts_compilation))
            and not self.run.pairs
        ):
            # The loop was counted with torch.compile off, and may lie inside what it compiles.
            self._clock = self.profile.clock = COMMAND
            sample = read_pair("command", baseline, candidate, self.counts_compilation)
        if not sample or min(sample) <= 0:
            raise NoSampleError(
                "inconclusive", "the workload reached nothing that can be timed; name it with --step or --metric"
            )
        return sample

    def _read_metric(self, baseline: TimedRun, candidate: TimedRun) -> tuple[float, float]:
        settings = self.run.settings
        old, new = (read_metric(settings.metric or "", run.output) for run in (baseline, candidate))
        if not (old and new):
            raise NoSampleError("inconclusive", f"a timed run printed no figure for `{settings.metric}`")
        return (old, new) if settings.goal == "lower" else (1 / old, 1 / new)
