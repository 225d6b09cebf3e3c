"""A batch's result, as tables that a terminal, Markdown and HTML each lay out in their own way."""

import os
import shlex
from collections import Counter
from typing import Any

from kernelhone.batches import Batch, BatchStore, Change, ListedKernel, LostItem, SiteOutcome
from kernelhone.conversations import Usage
from kernelhone.ledger import Ledger
from kernelhone.publish.layout import Table, percent, table
from kernelhone.publish.markdown import one_line
from kernelhone.publish.page import render_page
from kernelhone.publish.summary import spending
from kernelhone.publish.templates import render

_SHOWN_ROWS = 40


def _delivered(batch: Batch, outcome: SiteOutcome) -> Change | None:
    return next((change for change in batch.changes if outcome.site in change.sites), None)


def state(batch: Batch, outcome: SiteOutcome) -> tuple[str, str]:
    """The site's result in a word or two, and the reason for it."""
    if why := batch.left_out.get(str(outcome.site)):
        return "left out", why
    if change := _delivered(batch, outcome) or outcome.change:
        is_pooled = len(change.parts) > 1
        return change.verdict, f"with other small gains, {change.reason}" if is_pooled else change.reason
    if not outcome.home:
        return "passed over", outcome.why
    return "no change" if outcome.search else "not searched", outcome.why or "it is still to come"


def _history(batch: Batch, outcome: SiteOutcome) -> str:
    if outcome.settled_in not in ("", batch.id):
        return f"skipped: unchanged since batch {outcome.settled_in}"
    return f"reopened: {outcome.reopened}" if outcome.reopened else ""


def _site_row(store: BatchStore, batch: Batch, outcome: SiteOutcome) -> list[str]:
    titles = ", ".join(win.title for win in store.wins(outcome.change)) if outcome.change else ""
    word, why = state(batch, outcome)
    notes = "; ".join(filter(None, [why, _history(batch, outcome)]))
    return [str(outcome.site), percent(outcome.promise or None), titles, word, notes]


def kernel_table(kernels: list[ListedKernel], is_profiled: bool) -> Table:
    if not is_profiled:
        rows = [[kernel.name, f"{kernel.file}:{kernel.line}"] for kernel in kernels]
        return Table("Kernels", ["kernel", "file"], rows, f"{len(kernels)} in all.")
    unreached = [kernel for kernel in kernels if not kernel.workloads]
    rows = [
        [kernel.name, f"{kernel.file}:{kernel.line}", ", ".join(kernel.workloads) or "unreached"]
        for kernel in unreached + [kernel for kernel in kernels if kernel.workloads]
    ]
    note = f"{len(kernels)} in all, of which no workload reaches {len(unreached)}."
    return Table("Kernels", ["kernel", "file", "workloads"], rows, note)


def fault_table(faults: list[LostItem]) -> Table:
    return Table("Left out", ["item", "why"], [[fault.item, fault.why] for fault in faults])


def tables(store: BatchStore, batch: Batch) -> list[Table]:
    counts = Counter(state(batch, outcome)[0] for outcome in batch.outcomes)
    sites = [_site_row(store, batch, outcome) for outcome in batch.outcomes]
    trials = batch.together.trials if batch.together else []
    found = [
        Table(
            "All the changes together",
            ["workload", "verdict", "why"],
            [[trial.workload, trial.verdict, trial.reason] for trial in trials],
        ),
        Table(
            "Offers",
            ["site", "change", "offer", "to accept it"],
            [
                [str(outcome.site), offer.title, str(offer), offer.command]
                for outcome in batch.outcomes
                for offer in outcome.offers
            ],
            "These are less precise than the policy allows, so none is committed.",
        ),
        Table(
            "Sites",
            ["site", "expected gain", "change", "result", "why"],
            sites,
            ", ".join(f"{count} {word}" for word, count in counts.most_common()) + ".",
        ),
        fault_table(batch.faults),
        kernel_table(batch.kernels, bool(batch.surveys)),
    ]
    return [section for section in found if section.rows]


def _usage(store: BatchStore, batch: Batch) -> Usage:
    return sum((store.ledger(job.run).usage() for job in batch.jobs.values() if job.run), Usage())


def _result(store: BatchStore, batch: Batch) -> list[str]:
    if not batch.finished:
        return [f"Batch {batch.id} is not finished. Go on with: kernelhone resume {batch.id}"]
    if not batch.together:
        return [f"Batch {batch.id} found no change that holds and is faster."]
    patch = shlex.quote(os.path.relpath(store.patch, store.repo))
    where = f"on the branch {batch.branch}" if batch.branch else f"in {patch}"
    count = f"Batch {batch.id}: {len(batch.changes)} {batch.together.verdict}, {where}."
    if batch.together.verdict != "accepted":
        return [
            count,
            "There is no GPU here, so nothing was timed, and `kernelhone pr` will not publish it.",
            f"Read the pull requests with: kernelhone pr {batch.id} --dry-run",
        ]
    best = batch.together.deciding
    gain = f"The largest gain end to end is {best.speedup}, on {one_line(best.workload)}."
    return [count, gain, f"Open pull requests with: kernelhone pr {batch.id}"]


def opening(store: BatchStore, batch: Batch) -> list[str]:
    """The batch's result, the next step, and what a model cost."""
    lines = _result(store, batch)
    if (usage := _usage(store, batch)).requests:
        lines.append(f"Model: {spending(usage, batch.settings)}.")
    return lines


def as_text(shown: list[Table], limit: int | None = None) -> str:
    blocks = []
    for section in shown:
        rows = [[one_line(cell) for cell in row] for row in section.rows[:limit]]
        hidden = len(section.rows) - len(rows)
        more = f"\n… and {hidden} more: see `kernelhone report`" if hidden else ""
        blocks.append(f"{section.heading}. {section.note}".strip() + f"\n{table(section.header, rows)}{more}")
    return "\n\n".join(blocks)


def render_batch(store: BatchStore) -> str:
    batch = store.batch()
    return "\n".join([*opening(store, batch), "", as_text(tables(store, batch), _SHOWN_ROWS)]).rstrip()


def render_batch_report(store: BatchStore) -> str:
    batch = store.batch()
    return render("batch.md.j2", batch=batch, tables=tables(store, batch), opening=opening(store, batch))


def _labelled_runs(store: BatchStore, batch: Batch) -> list[tuple[str, Ledger]]:
    runs = {run: f"Profile of {name}" for name, run in batch.surveys.items() if not batch.workload(name).tests}
    runs |= {outcome.search: f"Search of {outcome.site.name}" for outcome in batch.outcomes if outcome.search}
    for change in filter(None, [*(outcome.change for outcome in batch.outcomes), *batch.changes, batch.together]):
        for trial in change.trials:
            runs.setdefault(trial.run, f"{change.name} on {trial.workload}")
    return [
        (label, store.ledger(run)) for run, label in runs.items() if (store.ledger(run).folder / "run.json").exists()
    ]


def render_batch_page(store: BatchStore) -> str:
    batch = store.batch()
    return render_page(f"Batch {batch.id}", _labelled_runs(store, batch), tables(store, batch))


def batch_document(store: BatchStore) -> dict[str, Any]:
    batch = store.batch()

    def change(found: Change | None) -> dict[str, Any] | None:
        return found.model_dump(mode="json") | {"verdict": found.verdict, "reason": found.reason} if found else None

    def site(outcome: SiteOutcome) -> dict[str, Any]:
        word, why = state(batch, outcome)
        shown = outcome.model_dump(mode="json", include={"workloads", "promise", "search", "reopened", "settled_in"})
        shown["offers"] = [offer.model_dump(mode="json") for offer in outcome.offers]
        return {"site": str(outcome.site), "result": word, "why": why, **shown, "change": change(outcome.change)}

    return {
        "batch_id": batch.id,
        **batch.model_dump(mode="json", include={"finished", "workloads", "faults", "spent_s"}),
        "kernels": [kernel.model_dump() | {"reached": bool(kernel.workloads)} for kernel in batch.kernels],
        "sites": [site(outcome) for outcome in batch.outcomes],
        "changes": [change(delivered) for delivered in batch.changes],
        "together": change(batch.together),
        "branch": batch.branch or None,
        "patch": str(store.patch) if store.patch.exists() else None,
    }
