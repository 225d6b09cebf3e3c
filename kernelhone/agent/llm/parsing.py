"""Reads the calls in the text of a model's reply, for servers that have no tool calls."""

import json
import re
from typing import Any

from kernelhone import limits
from kernelhone.agent.proposers.edits_to_proposal import check_edit_count, validated, within_limits
from kernelhone.agent.proposers.tools.calls import MAX_CALLS_IN_A_REPLY, SubmitCall, read_call
from kernelhone.conversations import Message, ToolCall
from kernelhone.errors import DraftError
from kernelhone.kernels.source.apply_edit import Edit

_ASKED = ("skill", "file", "search", "code", "probe", "counters", "note")
_MAX_LABEL = 300
_OPENING = re.compile(r"( {0,3})(`{3,}|~{3,})\s*([^`]*)")
_PASSAGE = re.compile(r"^<{5,}[^\n]*\n(?>(.*?)^={5,}[ \t]*\n)(.*?)^>{5,}[^\n]*$", re.DOTALL | re.MULTILINE)
_THOUGHT = re.compile(r"\A.*</(?:think|thinking|reasoning)>", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"\s*<(?:think|thinking|reasoning)>")


def without_reasoning(text: str) -> str:
    """Removes the reasoning that some servers leave in a reply."""
    text = _THOUGHT.sub("", text.replace("\r\n", "\n"))
    return "" if _OPEN_THOUGHT.match(text) else text


def blocks(text: str) -> list[tuple[str, str]]:
    """Returns each fenced block's label and body."""
    found, lines = [], iter(text.split("\n"))
    for line in lines:
        if opening := _OPENING.fullmatch(line):
            indent, body = opening[1], []
            for inner in lines:
                if inner.rstrip() in (indent + opening[2], opening[2]):
                    break
                body.append(inner.removeprefix(indent) + "\n")
            else:
                raise DraftError("a fenced block is never closed, so the reply may have been cut short")
            found.append((opening[3].strip(), "".join(body)))
    return found


def last_object(text: str, keys: set[str]) -> dict[str, Any] | None:
    """Returns the last JSON object, fenced or bare, that has one of the keys."""
    fenced = [body for label, body in blocks(text) if label.lower() in ("json", "")]
    for body in reversed(fenced or [text]):
        start = re.search(r'\{\s*"', body)
        if start and any(f'"{key}"' in body for key in keys):
            try:
                with limits.parsing():
                    document = json.JSONDecoder(strict=False).raw_decode(body, start.start())[0]
                limits.check_document(document)
            except ValueError as error:
                raise DraftError(f"its JSON does not parse: {error}") from None
            if keys & document.keys():
                return dict(document)
    return None


def whole_text(reply: Message) -> str:
    """Returns the reply without its reasoning. Raises if it was cut short, is blank or is too long."""
    if reply.cut:
        raise DraftError(f"the reply is not whole: {reply.cut}")
    if not (text := without_reasoning(reply.text)).strip():
        raise DraftError("the reply is blank, or holds only unfinished reasoning")
    with within_limits("the reply"):
        limits.check_size(len(text), limits.MAX_DOCUMENT_BYTES)
    return text


def read_reply(reply: Message) -> list[ToolCall]:
    """The calls that the reply makes. It raises `DraftError` unless all of them are valid."""
    text = whole_text(reply)
    if (document := last_object(text, {"record", "try", "tune", "submit", "ask", "stop"})) is None:
        raise DraftError('the reply has no JSON block with "record", "try", "tune", "submit", "ask" or "stop"')
    calls = [
        ToolCall(id=f"call{number:05}", name=name, arguments=json.dumps(arguments))
        for number, (name, arguments) in enumerate(_named_calls(document, text)[:MAX_CALLS_IN_A_REPLY])
    ]
    if not [read_call(call) for call in calls]:
        raise DraftError("it asks for nothing")
    return calls


def _named_calls(document: dict[str, Any], text: str) -> list[tuple[str, Any]]:
    def given(*keys: str) -> dict[str, Any]:
        return {key: document[key] for key in keys if key in document}

    if document.keys() & {"record", "try", "submit"}:
        edits = given("restart") | {"edits": [edit.model_dump() for edit in _edits(text)]}
        if document.get("try"):
            hypothesis = [("hypothesis", given("title", "record"))] if "record" in document else []
            return [*hypothesis, ("edit", edits)]
        if not (edits["edits"] or document.get("submit")):
            validated(SubmitCall, given("title", "record"), "its JSON")
            raise DraftError("there is no edit: each needs a fenced block whose first line ends in file=PATH")
        return [("submit", given("title", "record") | edits)]
    if "tune" in document:
        return [("tune", {})]
    if "ask" not in document:
        return [("stop", {"stop": str(document["stop"])})]
    questions = document["ask"] if isinstance(document["ask"], list) else [document["ask"]]
    return [(_asked_for(question), question) for question in questions]


def _asked_for(question: Any) -> str:
    if not (names := [name for name in _ASKED if isinstance(question, dict) and name in question]):
        raise DraftError(f'each entry of "ask" needs one of the keys {", ".join(_ASKED)}')
    return names[0]


def _edits(text: str) -> list[Edit]:
    edits: list[Edit] = []
    for label, body in blocks(text):
        if not (named := re.search(r"""file=["']?([^"']+?)["']?$|([^\s:=]+\.\w+)$""", label[-_MAX_LABEL:])):
            continue
        begun = len(re.findall(r"^<{5,}", body, re.MULTILINE))
        check_edit_count(len(edits) + begun)
        file, passages = named[1] or named[2], _PASSAGE.findall(body)
        if len(passages) != begun:
            raise DraftError(f"a passage for {file} lacks its ======= or its >>>>>>> NEW line")
        edits += [Edit(file=file, old=old, new=new) for old, new in passages] or [Edit(file=file, new=body)]
    return edits
