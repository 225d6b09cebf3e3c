"""Gate 2. The record's own cheapest refutation: a compilation, and a look at the result."""

from kernelhone.evals.judge.case import Case
from kernelhone.evals.judge.conditions import Contrast
from kernelhone.records import Ruling


def rule(case: Case) -> Ruling | None:
    if (record := case.candidate.record) is None:
        return None
    refuted, figures = Contrast(case, sass=record.falsifier.metric.startswith("sass_")).holds(record.falsifier)
    if refuted:
        return Ruling(
            verdict="rejected", gate="falsifier", reason=f"its falsifier holds: {record.falsifier} ({figures})"
        )
    if refuted is None:
        case.candidate.unchecked.append(f"its falsifier `{record.falsifier}`: it cannot be measured here")
    return None
