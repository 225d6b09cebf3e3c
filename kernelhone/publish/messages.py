"""The title and the commit message of a change."""

import re
import textwrap
from collections import defaultdict

from kernelhone.batches import BatchStore, Change, Trial
from kernelhone.publish.markdown import one_line
from kernelhone.records import Candidate

# A pull request whose title starts otherwise was renamed by a person.
OWN_TITLE = "Speed up"
_TITLE_WIDTH = 72


def _inert(words: str) -> str:
    """Defuses `fixes #1`, `@name` and `[skip ci]`, on which a forge would act."""
    spaced = re.sub(r"([@#]|\bGH-)(?=\w)", r"\1 ", one_line(words))
    return re.sub(r"\[([\w ]*\b(?:skip|no)\b[\w ]*)\]", r"(\1)", spaced, flags=re.IGNORECASE)


def title(store: BatchStore, change: Change) -> str:
    opening = OWN_TITLE if change.verdict == "accepted" else "Unmeasured change to"
    if len(change.parts) > 1:
        words = f"{opening} {len(change.parts)} Triton operations: {change.name}"
    else:
        words = f"{opening} {change.name}: {', '.join(dict.fromkeys(win.title for win in store.wins(change)))}"
    words = _inert(words)
    return words if len(words) <= _TITLE_WIDTH else _shortened(words)


def _shortened(words: str) -> str:
    """Cuts a title after a whole clause, where one fits."""
    ends = [found.start() for found in re.finditer(r", | in |: ", words) if found.start() <= _TITLE_WIDTH]
    return words[: ends[-1]] if ends else words[: _TITLE_WIDTH - 1].rstrip() + "…"


def _sentences(text: str) -> list[str]:
    return [f"{sentence.rstrip('.')}." for sentence in re.split(r"(?<=\.) (?=[A-Z])", one_line(text)) if sentence]


def _explanations(wins: list[Candidate], subject: str) -> list[str]:
    """A paragraph for each win's record, less the sentences that the subject or an earlier paragraph has said."""
    said: set[str] = set()
    paragraphs = []
    for name, record in ((win.title, win.record) for win in wins if win.record):
        sentences = dict.fromkeys([*_sentences(record.bad_relation), *_sentences(record.changed_relation)])
        if name in subject:
            said.update(sentence for sentence in sentences if sentence.rpartition(": ")[2] == f"{name}.")
        paragraphs.append(" ".join(sentence for sentence in sentences if sentence not in said)[:1000])
        said.update(sentences)
    return paragraphs


def _results(trials: list[Trial]) -> list[str]:
    """One sentence for each distinct result, with all the workloads that had it."""
    workloads = defaultdict(list)
    for trial in trials:
        workloads[trial.reason].append(trial.workload)
    return [f"On {', '.join(names)}: {reason}." for reason, names in workloads.items()]


def message(store: BatchStore, change: Change) -> str:
    subject = title(store, change)
    paragraphs = [*_explanations(store.wins(change), subject), *_results(change.trials)]
    wrapped = [textwrap.fill(_inert(paragraph), _TITLE_WIDTH) for paragraph in paragraphs if paragraph]
    return "\n\n".join([subject, *wrapped])
