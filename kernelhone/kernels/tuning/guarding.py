"""Times a move's best choices again, and on other shapes, to find one that gains under some guard."""

import dataclasses
from dataclasses import dataclass

from kernelhone.errors import SandboxError
from kernelhone.evidence import Probe
from kernelhone.kernels.generated import describe
from kernelhone.kernels.guards import Guard, Point, narrow
from kernelhone.kernels.lab import Lab, call_of
from kernelhone.kernels.moves import Choice
from kernelhone.kernels.probes import spread
from kernelhone.kernels.stopwatch import MAX_LOSS, RESOLUTION_US, Contender, race
from kernelhone.kernels.tuning.screen import SAME_SPEED, M, Trial, code_of, reached
from kernelhone.sandbox.workers import Worker

MIN_GAIN = 1.03
_ATTEMPTS = 3
_TURNS = 4


@dataclass
class Tuned:
    choice: Choice
    guard: Guard
    speedup: float | None
    screened: int


def finalists(trials: list[Trial[M]]) -> list[Trial[M]]:
    """Of one move. Among those that are as fast as the best, the one with the fewest changes comes first."""
    best = max((each.speedup for each in trials), default=0)

    def merit(trial: Trial[M]) -> tuple[bool, int, float]:
        changes = sum(value != trial.move.current.get(name) for name, value in trial.choice.items())
        near = trial.speedup * SAME_SPEED >= best
        return near, -changes if near else 0, trial.speedup

    return sorted((each for each in trials if each.speedup >= MIN_GAIN), key=merit, reverse=True)[:_ATTEMPTS]


@dataclass
class Guarding:
    """`lost_on` is where the judge saw the move lose."""

    lab: Lab
    worker: Worker
    named_shapes: list[dict[int, int]]
    lost_on: list[Probe]

    def settle(self, trials: list[Trial[M]]) -> Tuned | str:
        """The best choice of one move, or why there is none."""
        why = f"none of {len(trials)} variants is {MIN_GAIN - 1:.0%} faster"
        for trial in finalists(trials):
            try:
                found = self._guard(trial)
            except SandboxError as error:
                found = f"it fails on a nearby shape: {error}"
            if isinstance(found, Guard):
                return Tuned(trial.choice, found, trial.speedup, len(trials))
            why = found
        return why

    def _guard(self, trial: Trial[M]) -> Guard | str:
        site, device, captures = trial.move.subject.site, trial.move.subject.device, reached(trial.move)
        trial.variant = self.lab.backend.variant(trial.move.edit(trial.choice, Guard()))
        pairs = {}
        for capture in captures:
            old, new = pairs[capture.id] = self._race(trial, Probe(capture=capture.id))
            # The best of many was in part lucky.
            trial.times_us[capture.id] = (old.median_us * capture.calls, new.median_us * capture.calls)
        if trial.speedup < MIN_GAIN / SAME_SPEED:
            return "its gain did not show a second time"
        captured = [Probe(capture=name) for name in pairs]
        others = self.lab.well_defined(site, spread(site.model_copy(update={"captures": captures}), self.named_shapes))
        others += [probe for probe in self.lost_on if probe not in captured + others]
        jobs = [(call_of(site, each), variant) for each in captured + others for variant in (None, trial.variant)]
        compiled = self.worker.compile(jobs, describe=True)
        points = []
        for probe, before, after in zip(captured + others, compiled[::2], compiled[1::2], strict=True):
            if (terms := trial.move.terms_at(probe, [describe(each, device) for each in before.launches])) is None:
                continue
            # Where the move's own conditions fail, both sides run the same code.
            if code_of(before) == code_of(after) and not trial.move.edits_only_the_host:
                continue
            old, new = pairs[probe.capture] if probe in captured else self._race(trial, probe)
            # Stricter than the judge wherever a guard can act on it, so that noise does not send the candidate back.
            allowed = 0.5 if terms else 1
            loses = new.median_us - old.median_us > (old.median_us * (MAX_LOSS - 1) + RESOLUTION_US) * allowed
            is_needed = probe in captured and old.median_us > new.median_us * MAX_LOSS
            points.append(Point(terms, loses or probe in self.lost_on, is_needed))
        guard = narrow(points)
        if guard is None and (first := next((each for each in points if each.needed), None)):
            # No one range holds all the calls that gain. The heaviest gets its own, and the rest a later turn.
            guard = narrow([dataclasses.replace(each, needed=each is first) for each in points])
        return "it loses on nearby shapes that no guard can tell from the workload's" if guard is None else guard

    def _race(self, trial: Trial[M], probe: Probe) -> list[Contender]:
        pair = [Contender(self.worker), Contender(self.worker, trial.variant)]
        race(call_of(trial.move.subject.site, probe), pair, _TURNS)
        return pair
