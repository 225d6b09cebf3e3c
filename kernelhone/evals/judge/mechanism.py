"""Gate 5. What changed in the generated code and the launches, against what the record predicted."""

from typing import get_args

from kernelhone.evals.judge.case import Case
from kernelhone.evals.judge.conditions import Contrast, measure
from kernelhone.evidence import Launch, Probe
from kernelhone.kernels.lab import call_of
from kernelhone.records import Metric, Ruling


def _differences(contrast: Contrast, before: list[Launch], after: list[Launch]) -> list[str]:
    found = []
    for name in dict.fromkeys(launch.kernel.name for launch in before + after):
        old, new = ([launch for launch in side if launch.kernel.name == name] for side in (before, after))
        if not (old and new):
            found.append(f"{name}: {'now launched' if new else 'no longer launched'}")
            continue
        values = {
            metric: [measure(metric, side, contrast.device) for side in (old, new)] for metric in get_args(Metric)
        }
        changes = [f"{metric} {a:.0f} → {b:.0f}" for metric, (a, b) in values.items() if a != b and None not in (a, b)]
        if not changes and Contrast([(old, new)], contrast.device).changed:
            changes = ["other instructions or arguments"]
        found += [f"{name}: {', '.join(changes)}"] * bool(changes)
    return found


def _operations(case: Case) -> list[str]:
    found = []
    for site in case.sites:
        for capture in site.captures:
            call = call_of(site, Probe(capture=capture.id))
            old, new = (version.runner.operations(call) for version in (case.incumbent, case.challenger))
            found += [
                f"{name}: {old.get(name, 0)} → {new.get(name, 0)}"
                for name in sorted(old | new)
                if old.get(name) != new.get(name)
            ]
    return found


def rule(case: Case) -> Ruling | None:
    candidate, contrast, can_time = case.candidate, Contrast.of(case), case.profile.device.can_time
    observed = [line for before, after in contrast.changed for line in _differences(contrast, before, after)]
    candidate.observed = list(dict.fromkeys(observed or (_operations(case) if can_time else [])))
    outcomes = (
        [(each, *contrast.holds(each)) for each in candidate.record.predicted_evidence] if candidate.record else []
    )
    candidate.refuted_predictions = [f"{each} ({figures})" for each, holds, figures in outcomes if not holds]
    if can_time and not candidate.observed:
        candidate.reopen_when = "something in its code or launches explains the gain"
        reason = "it times faster, but its launches, generated code and tensor operations are the same"
        return Ruling(verdict="inconclusive", gate="mechanism", reason=reason)
    return None
