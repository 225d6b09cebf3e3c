"""Gate 2. The record's own cheapest refutation: a compilation, and a look at the result."""

from kernelhone.evals.judge.case import Case
from kernelhone.evals.judge.conditions import Contrast
from kernelhone.records import Ruling


def rule(case: Case) -> Ruling | None:
    if (record := case.candidate.record) is None:
        return None
    refuted, figures = Contrast.of(case).holds(record.falsifier)
    if refuted:
        return Ruling(
            verdict="rejected", gate="falsifier", reason=f"its falsifier holds: {record.falsifier} ({figures})"
        )
    if refuted is None:
        case.candidate.warnings.append(f"its falsifier `{record.falsifier}` could not be run here")
    return None
