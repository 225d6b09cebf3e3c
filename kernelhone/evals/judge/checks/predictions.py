"""Tests the conditions of a record against what the compiler and the hardware made of both versions."""

import functools
import operator
from collections.abc import Sequence

from kernelhone import cancel
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import ncu, recompiles
from kernelhone.evidence import Device, Launch, Probe
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.ledger import CUT_SHORT
from kernelhone.records import Condition, Metric
from kernelhone.sandbox.protocol import Call

_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_SUMMED = ("launches", "programs", "requested_bytes")
# What ncu gets for each side.
_NCU_S = 60


def measure(metric: Metric, launches: list[Launch], device: Device) -> float | None:
    """One metric over a call's launches. Amounts of work are summed, and any other metric takes its maximum."""
    values = [_value(metric, launch, device) for launch in launches]
    known = [value for value in values if value is not None]
    if len(known) < len(values) or not (known or metric in _SUMMED):
        return None
    return sum(known) if metric in _SUMMED else max(known)


def _value(metric: Metric, launch: Launch, device: Device) -> float | None:
    if metric in ("launches", "programs"):
        return 1 if metric == "launches" else launch.programs
    if not (compiled := launch.compiled):
        return None
    if metric == "warps_in_flight":
        return min(launch.programs, compiled.resident_programs * device.sm_count) * compiled.num_warps
    value: float | None = compiled.sass.get(metric, getattr(compiled, metric, None))
    return value


def _own_launches(before: list[Launch], after: list[Launch]) -> list[list[Launch]]:
    """The launches of each side that the other side does not make.

    Without this, the figure of an unchanged kernel could hide that of a changed one.
    """
    return [
        [launch for launch in own if all(differ([launch], [one]) for one in other)]
        for own, other in ((before, after), (after, before))
    ]


class Contrast:
    """The launches of each captured call, before and after the candidate."""

    def __init__(self, case: GateInput, sass: bool) -> None:
        self._case, self.device = case, case.profile.device
        self.calls: list[tuple[Call, list[Launch], list[Launch]]] = []
        for site in case.sites:
            before, after = (
                version.launches(site, self.device, sass) for version in (case.current_best, case.candidate_version)
            )
            self.calls += [
                (call_of(site, Probe(capture=capture.id)), before[capture.id], after[capture.id])
                for capture in site.captures
            ]
        # A guard leaves some calls as they were, and a record says nothing of those.
        self.changed = [call for call in self.calls if differ(*call[1:])]
        self._heaviest = (self.changed or self.calls)[0][0]

    @functools.cached_property
    def counts(self) -> list[ncu.Counts] | str:
        """The hardware counters of the heaviest changed call, before and after, or why they cannot be read."""
        if not self.device.can_time:
            return "there is no GPU"
        self._case.log("  reading hardware counters")
        self._case.workers.release()
        sides = []
        # The counters are those of the whole GPU, so the two sides cannot run at once.
        for version in (self._case.current_best, self._case.candidate_version):
            found: ncu.Counts | str = CUT_SHORT
            with cancel.optional(_NCU_S):
                found = ncu.read(self._case.workers, version.sources, self._heaviest)
            if isinstance(found, str):
                return found
            sides.append(found)
        return sides

    @functools.cached_property
    def peak_bytes(self) -> list[int]:
        return [
            version.runner.peak_bytes(self._heaviest)
            for version in (self._case.current_best, self._case.candidate_version)
        ]

    def figures(self, metric: Metric, kernel: str | None = None) -> Sequence[float | None]:
        """The metric before and after the candidate, on the heaviest call that changed."""
        if metric == "peak_bytes":
            return self.peak_bytes
        if metric == "recompiles":
            return recompiles.before_and_after(self._case)
        if metric == "tensor_operations":
            versions = self._case.current_best, self._case.candidate_version
            uses = [version.compiler.library_use(self._heaviest) for version in versions]
            return [len(use.calls) + use.conversions + use.others for use in uses]
        if metric in ncu.COUNTERS:
            if isinstance(self.counts, str):
                return None, None
            return [ncu.total(metric, counts, kernel) for counts in self.counts]
        for _, *call in self.changed or self.calls:
            sides = [[launch for launch in side if kernel in (None, launch.kernel.name)] for side in call]
            if metric not in _SUMMED and all(own := _own_launches(*sides)):
                sides = own
            if any(sides):
                return [measure(metric, side, self.device) for side in sides]
        return None, None

    def holds(self, condition: Condition) -> tuple[bool | None, str]:
        """Whether the condition holds, and the figures that show it. The answer is None if it cannot be measured."""
        before, after = self.figures(condition.metric, condition.kernel)
        if after is None or (before is None and condition.of_baseline):
            return None, "not measurable"
        limit = condition.value * (before or 0) if condition.of_baseline else condition.value
        return _RELATIONS[condition.relation](after, limit), change(before or 0, after)


def change(before: float, after: float) -> str:
    return " → ".join(f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}" for figure in (before, after))


def _same_launch(one: Launch, other: Launch) -> bool:
    codes = [launch.compiled and launch.compiled.code_sha256 for launch in (one, other)]
    fewer, more = sorted((one.scalars.items(), other.scalars.items()), key=len)
    # The same code takes the same number of arguments, so a further one is a `constexpr` that changed nothing.
    same_arguments = fewer <= more if codes[0] else fewer == more
    return one.grid == other.grid and codes[0] == codes[1] and same_arguments


def differ(before: list[Launch], after: list[Launch]) -> bool:
    """Whether two lists of launches differ in their grids, compiled code or arguments."""
    return len(before) != len(after) or not all(map(_same_launch, before, after))
