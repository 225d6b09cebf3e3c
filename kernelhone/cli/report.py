from pathlib import Path

from kernelhone.cli import options
from kernelhone.cli.output import plain, show


def report(run: options.RunId = None, repo: options.Repo = Path(), json: options.Json = False) -> None:
    """Print a run as Markdown: every candidate with its record, its diff and its evidence."""
    from kernelhone.agent import single
    from kernelhone.publish.summary import render_report

    ledger = single.find(repo, run)
    if json:
        show(ledger, as_json=True)
    else:
        print(plain(render_report(ledger)))
