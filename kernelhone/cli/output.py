"""Progress on standard error, and the result on standard output."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from kernelhone.redaction import redact, redact_document

if TYPE_CHECKING:
    from kernelhone.batches import BatchStore
    from kernelhone.ledger import Ledger


def plain(text: str) -> str:
    """Removes keys and escape codes, so that neither a model nor a file can send them to the terminal."""
    return redact(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text))


def json_text(document: object) -> str:
    return json.dumps(redact_document(document), indent=1)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that logs a line with its time. In a terminal, a spinner shows that work is going on."""
    console, start = Console(stderr=True, highlight=False, soft_wrap=True), time.monotonic()

    def log(message: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        console.print(Text.assemble((f"{minutes:2}:{seconds:02} ", "dim"), plain(message)))

    # Standard output is for the result alone, and Ray reports a lost node there.
    spinner = console.status("") if console.is_terminal else contextlib.nullcontext()
    with spinner, contextlib.redirect_stdout(sys.stderr):
        yield log


def show_batch(store: "BatchStore", as_json: bool) -> None:
    from kernelhone.publish.overview import batch_document, render_batch

    print(json_text(batch_document(store)) if as_json else plain(render_batch(store)))


def show(ledger: "Ledger", as_json: bool, apply: bool = False) -> None:
    from kernelhone.agent import runs
    from kernelhone.publish.documents import document
    from kernelhone.publish.package_steps import remaining_part
    from kernelhone.publish.summary import render_summary

    applied = False
    try:
        applied = apply and runs.apply(ledger)
    finally:
        # Applying fails if the checkout has changed since the run, but the result still stands.
        print(json_text(document(ledger) | {"applied": applied}) if as_json else plain(render_summary(ledger, applied)))
    if applied and as_json and (remaining := remaining_part(ledger, ledger.run())):
        print(plain(remaining), file=sys.stderr)
    if apply and not applied:
        Console(stderr=True).print("Nothing was applied: only an accepted change is.")
