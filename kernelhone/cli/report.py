from pathlib import Path

from kernelhone.cli import options
from kernelhone.cli.output import plain, show, show_batch


def report(run: options.RunId = None, repo: options.Repo = Path(), json: options.Json = False) -> None:
    """Print a run as Markdown: every candidate with its record, its diff and its evidence."""
    from kernelhone.agent import single
    from kernelhone.publish.overview import render_batch_report
    from kernelhone.publish.summary import render_report

    if store := single.find_batch(repo, run):
        return show_batch(store, as_json=True) if json else print(plain(render_batch_report(store)))
    ledger = single.find(repo, run)
    return show(ledger, as_json=True) if json else print(plain(render_report(ledger)))
