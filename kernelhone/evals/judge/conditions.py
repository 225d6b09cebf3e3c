"""Runs a record's typed claims against what the compiler made of both versions."""

import operator
from dataclasses import dataclass

from kernelhone.evals.judge.case import Case
from kernelhone.evidence import Device, Launch
from kernelhone.records import Condition, Metric

_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_SUMMED = ("launches", "programs", "requested_bytes")


def measure(metric: Metric, launches: list[Launch], device: Device) -> float | None:
    """Over a call's launches: the sum of counts of work, and the largest of anything else."""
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
    value: float | None = getattr(compiled, metric)
    return value


@dataclass
class Contrast:
    """The launches of each captured call, before and after the candidate."""

    calls: list[tuple[list[Launch], list[Launch]]]
    device: Device

    @classmethod
    def of(cls, case: Case) -> "Contrast":
        device, calls = case.profile.device, []
        for site in case.sites:
            before, after = (version.launches(site, device) for version in (case.incumbent, case.challenger))
            calls += [(before[capture.id], after[capture.id]) for capture in site.captures]
        return cls(calls, device)

    @property
    def changed(self) -> list[tuple[list[Launch], list[Launch]]]:
        """A guard leaves some calls as they were, and a record says nothing of those."""

        def essence(launches: list[Launch]) -> list[object]:
            return [(each.grid, each.scalars, each.compiled and each.compiled.code_sha256) for each in launches]

        return [(before, after) for before, after in self.calls if essence(before) != essence(after)]

    def holds(self, condition: Condition) -> tuple[bool | None, str]:
        """On the heaviest call that changed, with the figures. None where the metric cannot be read."""
        for call in self.changed or self.calls:
            sides = [[each for each in side if condition.kernel in (None, each.kernel.name)] for side in call]
            if not any(sides):
                continue
            before, after = (measure(condition.metric, side, self.device) for side in sides)
            if after is None or (before is None and condition.of_baseline):
                break
            limit = condition.value * (before or 0) if condition.of_baseline else condition.value
            return _RELATIONS[condition.relation](after, limit), f"{before or 0:.0f} → {after:.0f}"
        return None, "not measurable"
