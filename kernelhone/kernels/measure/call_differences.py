"""Compares the summaries of a site's calls in two runs of the workload."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from kernelhone.sandbox.protocol import CallSummary, Captures, Sketch, Sketches

# The relative distances beyond which two results are worth a look, and beyond which rounding cannot explain them. Each
# is a multiple of the dtype's epsilon, with a floor for sums that a wide dtype accumulates in another order.
_NOTABLE_EPSILONS, _NOTABLE_FLOOR = 2, 1e-5
_FAR_EPSILONS, _FAR_FLOOR = 8, 5e-3
# The place of a summary: the process, the number of the call, and whether it is of the backward pass.
Place = tuple[int, int, bool]


@dataclass(frozen=True)
class Difference:
    """The result of one call that differs most. `distance` is relative, and infinite for a difference in kind."""

    place: Place
    has_same_inputs: bool
    inputs_are_whole: bool
    what: str = ""
    distance: float = 0
    epsilon: float = 0

    @property
    def number(self) -> int:
        return self.place[1]

    @property
    def is_far(self) -> bool:
        return self.distance > max(_FAR_EPSILONS * self.epsilon, _FAR_FLOOR)

    @property
    def is_notable(self) -> bool:
        """Whether it is more than other rounding usually gives. Integers have no rounding."""
        return self.distance > (max(_NOTABLE_EPSILONS * self.epsilon, _NOTABLE_FLOOR) if self.epsilon else 0)

    def is_suspect(self, exact: bool) -> bool:
        """Whether the call needs a replay. Inputs that have drifted apart excuse more."""
        if not self.has_same_inputs:
            return self.is_far
        return self.distance > 0 if exact else self.is_notable


def _summaries(reports: list[Captures], site_id: str) -> dict[Place, CallSummary]:
    processes = [report.sites[site_id] for report in reports if site_id in report.sites]
    return {
        (process, summary.number, summary.backward): summary
        for process, calls in enumerate(processes)
        for summary in calls.summaries
    }


def count_calls(reports: list[Captures], site_id: str) -> int:
    return sum(report.sites[site_id].count for report in reports if site_id in report.sites)


def compare(baseline: list[Captures], other: list[Captures], site_id: str) -> list[Difference]:
    """One difference for each call that both runs summarized, in the order of the baseline's run."""
    theirs = _summaries(other, site_id)
    ours = _summaries(baseline, site_id)
    return [_difference(place, summary, theirs[place]) for place, summary in ours.items() if place in theirs]


def _difference(place: Place, ours: CallSummary, theirs: CallSummary) -> Difference:
    # A patch may add data of its own to an object or a module, and stop reading some.
    shared = ours.inputs.keys() & theirs.inputs.keys()
    same = all(ours.inputs[name] == theirs.inputs[name] for name in shared)
    inputs = (place, same, ours.inputs_are_whole and theirs.inputs_are_whole)
    if ours.raised or theirs.raised:
        is_new = theirs.raised and not ours.raised
        return Difference(*inputs, f"raises {theirs.raised}", math.inf) if is_new else Difference(*inputs)
    if ours.layout != theirs.layout or ours.results.keys() != theirs.results.keys():
        return Difference(*inputs, "returns other shapes, dtypes or scalars", math.inf)
    if theirs.overwrites and not ours.overwrites:
        return Difference(*inputs, "overwrites the result of an earlier call", math.inf)
    pairs = _pairs(ours, theirs, shared)
    found = [Difference(*inputs, what, _distance(*pair), pair[0].epsilon) for what, pair in pairs.items()]
    return max(
        found,
        key=lambda difference: (difference.is_far, difference.is_notable, difference.distance),
        default=Difference(*inputs),
    )


def largest_distance(ours: Sketches, theirs: Sketches) -> float:
    """How far apart two replays of a call are."""
    pairs = _pairs(ours, theirs, ours.changes.keys() | theirs.changes.keys())
    return max((_distance(*pair) for pair in pairs.values()), default=0)


def _pairs(ours: Sketches, theirs: Sketches, inputs: Collection[str]) -> dict[str, tuple[Sketch, Sketch]]:
    """The sketches to compare, by what it would mean if they differed. Only changes to `inputs` count."""
    names = [name for name in ours.results if name in theirs.results]
    pairs = {f"gives other values in {name}": (ours.results[name], theirs.results[name]) for name in names}
    for name, sketch in (ours.changes | theirs.changes).items():
        if name in inputs:
            unchanged = sketch.model_copy(update={"projections": (0, 0, 0, 0)})
            pair = ours.changes.get(name, unchanged), theirs.changes.get(name, unchanged)
            pairs[f"leaves other values in {name}"] = pair
    return pairs


def _distance(ours: Sketch, theirs: Sketch) -> float:
    if ours.non_finite != theirs.non_finite:
        return math.inf
    apart = math.dist(ours.projections, theirs.projections)
    if ours.afterwards and theirs.afterwards:
        # A buffer for results may have held anything before. State that has drifted differs less in its change.
        apart = min(apart, math.dist(ours.afterwards, theirs.afterwards))
    apart /= math.sqrt(len(ours.projections))
    return apart / (max(ours.norm, theirs.norm) or apart) if apart else 0
