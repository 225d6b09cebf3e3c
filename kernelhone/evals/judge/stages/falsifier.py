"""Gate 2: tests the record's falsifier and the user's required conditions, which usually takes one compilation."""

from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.predictions import Contrast
from kernelhone.records import GateResult


def rule(case: GateInput) -> GateResult | None:
    candidate, record = case.candidate, case.candidate.record
    conditions = [*candidate.required, record.falsifier] if record else candidate.required
    if not conditions:
        return None
    case.left_to_check[:] = [f"the condition `{condition}`" for condition in conditions]
    contrast = Contrast(case, sass=any(condition.metric.startswith("sass_") for condition in conditions))
    for required in candidate.required:
        holds, figures = contrast.holds(required)
        if not holds:
            reason = f"the user requires {required} ({figures})"
            return GateResult(verdict="inconclusive" if holds is None else "rejected", gate="falsifier", reason=reason)
    if not record:
        return None
    refuted, figures = contrast.holds(record.falsifier)
    if refuted:
        return GateResult(
            verdict="rejected", gate="falsifier", reason=f"its falsifier holds: {record.falsifier} ({figures})"
        )
    if refuted is None:
        candidate.unchecked.append(f"its falsifier `{record.falsifier}`: it cannot be measured here")
    return None
