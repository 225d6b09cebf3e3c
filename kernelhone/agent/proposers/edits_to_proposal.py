"""Makes a proposal of the edits that a model or an outside agent wrote."""

import ast
import contextlib
import json
import posixpath
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from kernelhone import limits
from kernelhone.agent.proposers.base import Proposal, ProposalContext
from kernelhone.agent.proposers.site_access import SourceReader
from kernelhone.errors import DraftError, InputError
from kernelhone.kernels.source import apply_edit
from kernelhone.kernels.source.apply_edit import Edit
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import parse
from kernelhone.kernels.tuning import markers
from kernelhone.ledger import FOLDER, Sources
from kernelhone.records import Candidate, Origin, Record
from kernelhone.sandbox.repo import patches

_MAX_TITLE = 70


@dataclass
class View:
    """The changed files as the author of some edits knows them. `after` is the last candidate that it knows of."""

    sources: Sources
    after: int

    @classmethod
    def latest(cls, reader: SourceReader) -> Self:
        return cls(reader.accumulated(), reader.candidate_count())


def path_in_repo(base: Codebase, name: str) -> str:
    """Returns the path in its normal form, from the repository's root. Raises if it leads anywhere else."""
    file = posixpath.normpath(name)
    is_ordinary = file.isprintable() and len(file.encode()) < 250 and not {".git", FOLDER} & set(file.split("/"))
    if not (is_ordinary and base.holds(file)):
        raise DraftError(f"{name!r} is outside the site: it is not a file's path from the repository's root")
    if (path := base.base / file).is_file():
        with within_limits(file):
            limits.check_size(path.stat().st_size, limits.MAX_SOURCE_BYTES)
    return file


@contextlib.contextmanager
def within_limits(what: str) -> Iterator[None]:
    try:
        yield
    except limits.LimitError as error:
        raise DraftError(f"{what} cannot be read: {error}") from None


def validated(kind: Any, document: Any, what: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        faults = [
            f"`{'.'.join(map(str, fault['loc']))}`: {fault['msg']}".removeprefix("``: ") for fault in error.errors()
        ]
        raise DraftError(f"{what} is not valid: {textwrap.shorten('; '.join(faults), 1500)}") from None


def check_record(record: Record) -> None:
    # Pydantic does not check a field that was assigned after the record was made.
    validated(Record, record.model_dump(), "the record")
    with within_limits("the record"):
        limits.check_size(len(record.model_dump_json()), limits.MAX_DOCUMENT_BYTES)
    if record.falsifier in record.predicted_evidence:
        raise DraftError("its falsifier is also a prediction. A candidate is rejected if its falsifier HOLDS")


def read_record(file: Path) -> Record:
    try:
        with limits.parsing():
            document = json.loads(limits.read_bytes(file, limits.MAX_DOCUMENT_BYTES))
        limits.check_document(document)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the record {file} as JSON: {error}") from None
    record: Record = validated(Record, document, f"the record {file}")
    check_record(record)
    return record


def check_edit_count(count: int) -> None:
    if count > limits.MAX_EDITS:
        raise DraftError(f"there are more than {limits.MAX_EDITS} edits")


def with_edits(context: ProposalContext, view: View, edits: list[Edit]) -> View:
    """The view after those edits, and with the wins that came since."""
    check_edit_count(len(edits))
    with within_limits("the edits' text"):
        limits.check_size(sum(len(edit.old) + len(edit.new) for edit in edits), limits.MAX_DOCUMENT_BYTES)
    code, draft = context.site_view.code, dict(view.sources)
    for edit in edits:
        file = path_in_repo(code, edit.file)
        draft[file] = apply_edit.apply(edit, Codebase(code.base, draft).content(file))
        with within_limits(f"the edited {file}"):
            limits.check_source(file, draft[file])
    return View(_with_later_wins(context, draft, view.after), context.reader.candidate_count())


def changed_files(context: ProposalContext, draft: Sources) -> Sources:
    """The draft's files that differ from the current best's, with each `tune` marker at its first number."""
    code = context.site_view.code
    return {file: content for file, content in markers.settled(draft).items() if content != code.content(file)}


def proposal_from(
    context: ProposalContext, view: View, edits: list[Edit], title: str, record: Record, origin: Origin
) -> Proposal:
    check_record(record)
    code, draft = context.site_view.code, with_edits(context, view, edits).sources
    sources = changed_files(context, draft)
    if _meaning(code, sources) == _meaning(code, {file: code.content(file) for file in sources}):
        raise DraftError("it changes no code")
    if duplicate := _find_duplicate(context, draft, record):
        ending = f"was {duplicate.ruling.verdict}: {duplicate.ruling.reason}" if duplicate.ruling else "won"
        raise DraftError(f"it is the same code as candidate {duplicate.number}, which {ending}")
    words = "".join(character if character.isprintable() else " " for character in title).split()
    return Proposal(" ".join(words)[:_MAX_TITLE], origin, record, sources, draft)


def _with_later_wins(context: ProposalContext, draft: Sources, after: int) -> Sources:
    """Merges in the later wins at other sites. A later win at this site is an alternative, which the draft replaces."""
    reader, base, draft = context.reader, context.site_view.code.base, dict(draft)
    for win in reader.wins_after(after):
        before = Codebase(base, reader.accumulated(before=win.number))
        for file, theirs in reader.edited_by(win).items():
            ours: bytes | None = Codebase(base, draft).content(file)
            if ours and win.site != context.site_view.site.id:
                ours = patches.merge(before.content(file), ours, theirs)
            if ours is None:
                raise DraftError(f"candidate {win.number}, at another site, has since changed the same lines of {file}")
            draft[file] = ours or theirs
    return draft


def _meaning(code: Codebase, sources: Sources) -> dict[str, object]:
    """The files that differ from the base, without their comments and formatting."""

    def meaning(content: bytes) -> object:
        try:
            return ast.dump(parse(content).tree)
        except (SyntaxError, ValueError):
            return content

    found = {file: meaning(content) for file, content in sources.items()}
    return {file: tree for file, tree in found.items() if tree != meaning(Codebase(code.base).content(file))}


def _find_duplicate(context: ProposalContext, draft: Sources, record: Record) -> Candidate | None:
    """Finds an earlier candidate with the same code, unless it never ran and this one would."""
    reader, code = context.reader, context.site_view.code
    meaning = _meaning(code, draft)
    for earlier in context.candidates:
        was_refuted = earlier.ruling and earlier.ruling.gate == "falsifier" and earlier.correct is None
        had_other_falsifier = earlier.record and earlier.record.falsifier != record.falsifier
        if earlier.was_cancelled or earlier.left_for_later or (was_refuted and had_other_falsifier):
            continue
        if meaning in (_meaning(code, reader.as_judged(earlier)), _meaning(code, reader.draft_of(earlier))):
            return earlier
    return None
