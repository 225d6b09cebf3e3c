"""Renders the result of `kernelhone eval judge` as text."""

from kernelhone.evals.suites.judge_score import JudgedCase, JudgeScore
from kernelhone.publish.layout import machine, table


def _row(title: str, trials: list[JudgedCase]) -> list[str]:
    answers = [sum(trial.called == called for trial in trials) for called in ("correct", "wrong", "unknown")]
    usual = [trial.usual for trial in trials if trial.usual is not None]
    return [title, *map(str, [len(trials), *answers, sum(usual) if usual or not trials else "–"])]


def render(score: JudgeScore) -> str:
    faults = [trial for trial in score.trials if trial.faulty]
    rows = [
        _row(kind, [fault for fault in faults if fault.kind == kind])
        for kind in sorted({fault.kind for fault in faults})
    ]
    if score.trials or not score.reported:
        rows += [_row("all faulty", faults), _row("all valid", [trial for trial in score.trials if not trial.faulty])]
    for kind, faulty in sorted({(case.kind, case.faulty) for case in score.reported}):
        cases = [case for case in score.reported if (case.kind, case.faulty) == (kind, faulty)]
        rows.append(_row(f"reported {kind}, {'faulty' if faulty else 'valid'}", cases))
    head = ["kind", "cases", "called correct", "called wrong", "unknown", "pass the usual check"]
    notes = [
        f"{'Faulty' if trial.faulty else 'Valid'}, and called {trial.called}: {trial.subject}, {trial.description}"
        + (f" ({trial.reason})" if trial.reason else "")
        for trial in [*score.trials, *score.reported]
        if trial.called != ("wrong" if trial.faulty else "correct")
    ]
    notes += [f"Dropped, {why}: {count}." for why, count in score.dropped.items()]
    notes += [f"Skipped, {skipped}." for skipped in score.skipped]
    parts = [machine(score.device) if score.device else "", table(head, rows, right=(1, 2, 3, 4, 5)), "\n".join(notes)]
    return "\n\n".join(filter(None, parts))
