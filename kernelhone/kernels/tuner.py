"""Chooses a move's numbers by timing them, and its guard by timing other shapes. Its results are only proposals."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone.errors import SandboxError
from kernelhone.evidence import Probe
from kernelhone.kernels.guards import Guard, Point, narrow
from kernelhone.kernels.lab import Lab, Version, call_of
from kernelhone.kernels.moves import Choice, Tunable
from kernelhone.kernels.probes import spread
from kernelhone.kernels.stopwatch import Contender, race

MIN_GAIN = 1.03
MAX_LOSS = 1.02
# Differences below this are within the resolution of device events.
RESOLUTION_US = 0.5
_MAX_PRODUCT = 42
_SAME_SPEED = 1.01
_GUARD_ATTEMPTS = 3


@dataclass
class Tuned:
    choice: Choice
    guard: Guard
    speedup: float | None
    screened: int


@dataclass
class _Trial:
    choice: Choice
    variant: str
    # By capture: the variant's time over the incumbent's.
    ratios: dict[str, float] = field(default_factory=dict)


@dataclass
class Tuner:
    """`avoid` says which choices earlier failures rule out, and `lost_on` where the judge saw this move lose."""

    lab: Lab
    incumbent: Version
    move: Tunable
    named_shapes: list[dict[int, int]]
    avoid: Callable[[Choice], bool]
    lost_on: list[Probe]
    out_of_time: Callable[[], bool]

    def __post_init__(self) -> None:
        subject = self.move.subject
        self._site, self._worker = subject.site, self.incumbent.runner
        reached = {name for name, launches in subject.launches.items() if self.move.guard_terms(launches) is not None}
        self._captures = [capture for capture in self._site.captures if capture.id in reached]
        self._trials: list[_Trial] = []
        self._seen: list[Choice] = []
        self._weights: dict[str, float] = {}

    def tune(self) -> Tuned | str:
        """The best choice, or why there is none."""
        self._search()
        if not self._trials and self.out_of_time():
            return "the budget ran out"
        if not self._trials:
            return f"none of {len(self._seen)} variants compiled and ran without new spills"
        best = self._speedup(max(self._trials, key=self._speedup))
        if best < MIN_GAIN:
            return f"the best of {len(self._trials)} variants is no more than {MIN_GAIN - 1:.0%} faster"

        def merit(trial: _Trial) -> tuple[bool, int, float]:
            changes = sum(value != self.move.current.get(name) for name, value in trial.choice.items())
            near = self._speedup(trial) * _SAME_SPEED >= best
            return near, -changes if near else 0, self._speedup(trial)

        for trial in sorted(self._trials, key=merit, reverse=True)[:_GUARD_ATTEMPTS]:
            if self._speedup(trial) >= MIN_GAIN and (guard := self._guard(trial)) is not None:
                return Tuned(trial.choice, guard, self._speedup(trial), len(self._trials))
        return "it loses on nearby shapes that no guard can tell from the workload's"

    def ranking(self) -> list[Tuned]:
        """The choices that gain with no guard, the best first."""
        self._search()
        total, weights = sum(self._weights.values()), self._weights.items()
        gains = [(total / sum(weight * each.ratios[name] for name, weight in weights), each) for each in self._trials]
        return [
            Tuned(trial.choice, Guard(), gain, len(gains))
            for gain, trial in sorted(gains, key=lambda entry: -entry[0])
            if gain > _SAME_SPEED
        ]

    def _speedup(self, trial: _Trial) -> float:
        """Over the captures that the move reaches. A guard will keep the old code where the variant loses."""
        weights = self._weights
        return sum(weights.values()) / sum(weight * min(1, trial.ratios[name]) for name, weight in weights.items())

    def _search(self) -> None:
        axes = self.move.axes
        if math.prod(map(len, axes.values())) <= _MAX_PRODUCT:
            self._screen([dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())])
            return
        best = self.move.current or self.move.guesses[0]
        for name in [*axes, *axes]:
            self._screen([best | {name: value} for value in axes[name]])
            leader = max(self._trials, key=self._speedup, default=None)
            best = leader.choice if leader and self._speedup(leader) > _SAME_SPEED else best

    def _screen(self, choices: list[Choice]) -> None:
        choices = [each for each in choices if each not in self._seen and each != self.move.current]
        choices = (
            []
            if self.out_of_time()
            else [each for each in choices if self.move.fits_registers(each) and not self.avoid(each)]
        )
        self._seen += choices
        trials = [_Trial(each, self.lab.backend.variant(self.move.edit(each, Guard()))) for each in choices]
        for capture in self._captures:
            call = call_of(self._site, Probe(capture=capture.id))
            results = self._worker.compile([(call, trial.variant) for trial in trials], describe=True)
            spilled = sum(
                each.compiled.spill_bytes or 0 for each in self.move.subject.launches[capture.id] if each.compiled
            )
            trials = [
                trial
                for trial, result in zip(trials, results, strict=True)
                if not (result.fault and result.fault.kind == "compile")
                and sum(each.artifact.spill_bytes or 0 for each in result.launches if each.artifact) <= spilled
            ]
            for trial in trials:
                if not self.out_of_time() and (pair := self._race(call.probe, trial, turns=2)):
                    old_us, new_us = (each.median_us for each in pair)
                    trial.ratios[capture.id] = new_us / old_us
                    self._weights.setdefault(capture.id, old_us * capture.calls)
            trials = [trial for trial in trials if capture.id in trial.ratios]
        self._trials += trials

    def _race(self, probe: Probe, trial: _Trial, turns: int) -> list[Contender] | None:
        """A variant that crashes or hangs its worker costs only itself."""
        pair = [Contender(self._worker), Contender(self._worker, trial.variant)]
        try:
            race(call_of(self._site, probe), pair, turns)
        except SandboxError:
            return None
        return pair

    def _guard(self, trial: _Trial) -> Guard | None:
        reached = self._site.model_copy(update={"captures": self._captures})
        captured = [Probe(capture=capture.id) for capture in self._captures]
        others = self.lab.well_defined(self._site, spread(reached, self.named_shapes))
        others += [probe for probe in self.lost_on if probe not in captured + others]
        self._worker.compile(
            [(call_of(self._site, each), variant) for each in others for variant in (None, trial.variant)]
        )
        points = []
        for probe in captured + others:
            if not (pair := self._race(probe, trial, turns=4)):
                return None
            old_us, new_us = (each.median_us for each in pair)
            # Stricter than the judge, so that noise does not send the candidate back.
            loses = new_us > old_us * (1 + MAX_LOSS) / 2 + RESOLUTION_US / 2 or probe in self.lost_on
            if (terms := self.move.guard_terms(pair[0].launches)) is not None:
                points.append(Point(terms, loses, needed=probe in captured and old_us > new_us * MAX_LOSS))
        return narrow(points)
