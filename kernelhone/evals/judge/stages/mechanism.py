"""Gate 5: compares what changed in the generated code, the launches and the counters with the record's predictions."""

from typing import get_args

from kernelhone import cancel
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import memory, torch_compile, vendor_calls
from kernelhone.evals.judge.checks.ncu import COUNTERS
from kernelhone.evals.judge.checks.predictions import Contrast, change, differ, measure
from kernelhone.evidence import Launch
from kernelhone.ledger import CUT_SHORT
from kernelhone.records import Condition, GateResult, Metric

_DISASSEMBLY_S = 10


def _launch_changes(contrast: Contrast, before: list[Launch], after: list[Launch]) -> list[str]:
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
        if not changes and differ(old, new):
            changes = ["other instructions or arguments"]
        if changes:
            found.append(f"{name}: {', '.join(changes)}")
    return found


def _operation_changes(case: GateInput, with_shapes: bool = False) -> list[str]:
    found, versions = [], (case.current_best, case.candidate_version)
    for site in case.sites:
        for capture in site.captures:
            old, new = (version.operations(site, capture, with_shapes) for version in versions)
            found += [
                f"{name}: {old.get(name, 0)} → {new.get(name, 0)}"
                for name in sorted(old | new)
                if old.get(name) != new.get(name)
            ]
    # The same operations in another order may do far less work, which only their shapes show.
    return found if found or with_shapes else _operation_changes(case, with_shapes=True)


def _counter_changes(contrast: Contrast) -> list[str]:
    figures = {metric: contrast.figures(metric) for metric in COUNTERS}
    changes = [f"{metric} {change(a, b)}" for metric, (a, b) in figures.items() if a is not None and b is not None]
    return [f"counters: {', '.join(changes)}"] if changes else []


def _contrast(case: GateInput, predicted: list[Condition]) -> Contrast:
    if any(prediction.metric.startswith("sass_") for prediction in predicted):
        return Contrast(case, sass=True)
    # Disassembling is slow, and without a GPU there is no gain for it to explain.
    if case.profile.device.can_time:
        with cancel.optional(_DISASSEMBLY_S):
            return Contrast(case, sass=True)
        case.candidate.unchecked.append(f"its SASS: {CUT_SHORT}")
    return Contrast(case, sass=False)


def rule(case: GateInput) -> GateResult | None:
    candidate, can_time = case.candidate, case.profile.device.can_time
    predicted = candidate.record.predicted_evidence if candidate.record else []
    case.left_to_check[:] = ["what explains its gain", "its calls of libraries", torch_compile.SUBJECT]
    contrast = _contrast(case, predicted)
    observed = [line for _, before, after in contrast.changed for line in _launch_changes(contrast, before, after)]
    candidate.observed = list(dict.fromkeys(observed or (_operation_changes(case) if can_time else [])))
    if candidate.removes_recompiles:
        candidate.observed.append("a kernel is no longer compiled or tuned for each value of a size")
    if can_time and not candidate.observed:
        candidate.reopen_when = "something in its code or launches explains the gain"
        reason = "it times faster, but its launches, generated code and tensor operations are the same"
        return GateResult(verdict="inconclusive", gate="mechanism", reason=reason)
    if too_much := memory.rule(case):
        return too_much
    # ncu takes some ten seconds for each side, so a record must ask for it.
    if any(prediction.metric in COUNTERS for prediction in predicted):
        candidate.observed += _counter_changes(contrast)
        if isinstance(contrast.counts, str):
            candidate.unchecked.append(f"hardware counters: {contrast.counts}")
    outcomes = [(prediction, *contrast.holds(prediction)) for prediction in predicted]
    candidate.refuted_predictions = [
        f"{prediction} ({figures})" for prediction, holds, figures in outcomes if holds is False
    ]
    candidate.unchecked += [
        f"its prediction `{prediction}`: it cannot be measured here"
        for prediction, holds, _ in outcomes
        if holds is None
    ]
    candidate.has_unmeasured_prediction = any(holds is None for _, holds, _ in outcomes)
    del case.left_to_check[0]
    return vendor_calls.rule(case)
