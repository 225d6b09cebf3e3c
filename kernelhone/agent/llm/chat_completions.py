"""The Chat Completions API, which nearly every server has."""

import json
import secrets

from kernelhone.agent.llm.api import FILTERED, TOO_LONG, Api, Document, Reply, counted, text_of, valid_arguments
from kernelhone.agent.llm.errors import RequestFailure
from kernelhone.conversations import Message, ToolCall

_ENDINGS = {"length": TOO_LONG, "content_filter": FILTERED}
# The kinds of `reasoning_details` that are streamed in pieces, and the field of each that grows.
_STREAMED_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatCompletions(Api):
    name = "chat"
    limit_names = ("max_tokens", "max_completion_tokens")

    def messages(self, messages: list[Message], echo_key: str) -> Document:
        return {"messages": [_sent(message, message.echo.get(echo_key, {})) for message in messages]}

    def options(self, tools: list[Document], effort: str | None, streams: bool) -> Document:
        return {
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "reasoning_effort": effort,
            "stream_options": {"include_usage": True} if streams else None,
        }

    def read(self, chunk: Document, reply: Reply) -> None:
        choice = (chunk.get("choices") or [{}])[0]
        part = dict(choice.get("delta") or choice.get("message") or {})
        if choice.get("error") or choice.get("finish_reason") == "error":
            raise RequestFailure(None, choice)
        text, reasoning = text_of(part.get("content")), text_of(part.get("reasoning_content"))
        reply.text += text
        reply.length += len(text) + len(reasoning or text_of(part.get("reasoning")))
        reply.echo = reply.echo or {}
        if reasoning:
            reply.echo["reasoning_content"] = reply.echo.get("reasoning_content", "") + reasoning
        for piece in part.get("reasoning_details") or []:
            _add_to_details(piece, reply.echo.setdefault("reasoning_details", []))
        for piece in part.get("tool_calls") or []:
            _add_to_calls(piece, reply)
        if ending := choice.get("finish_reason") or ("message" in choice and "stop"):
            reply.is_complete, reply.cut = True, _ENDINGS.get(ending, "")
        if chunk.get("usage"):
            reply.usage = counted(chunk["usage"], "prompt_tokens", "completion_tokens")


def _add_to_details(piece: Document, details: list[Document]) -> None:
    """Joins the pieces of a block of reasoning, since its signature comes last and holds only for the whole."""
    last, field = details[-1] if details else {}, _STREAMED_FIELDS.get(piece.get("type", ""), "")
    is_alike = all(last.get(name) == piece.get(name) for name in ("type", "index"))
    if not (field and is_alike) or (last.get("signature") and piece.get(field)):
        details.append(dict(piece))
        return
    joined = text_of(last.get(field)) + text_of(piece.get(field))
    last |= {name: value for name, value in piece.items() if value} | {field: joined}


def _add_to_calls(piece: Document, reply: Reply) -> None:
    """A call may come in pieces that share an index. Some servers give no index, or the same one to every call."""
    function, positions, index = piece.get("function") or {}, reply.positions, str(piece.get("index"))
    known = reply.calls[positions[index]] if index in positions else None
    if not known or (function.get("name") and piece.get("id") != known.id):
        positions[index] = len(reply.calls)
        reply.calls.append(ToolCall(id=piece.get("id") or secrets.token_hex(5)[:9], name="", arguments=""))
    call, arguments = reply.calls[positions[index]], function.get("arguments") or ""
    call.name = call.name or str(function.get("name") or "")
    call.arguments += (arguments := arguments if isinstance(arguments, str) else json.dumps(arguments))
    reply.length += len(arguments)
    # Gemini refuses a call that comes back without its signature.
    if piece.get("extra_content"):
        reply.echo.setdefault("extra_content", {})[call.id] = piece["extra_content"]


def _sent(message: Message, echo: Document) -> Document:
    sent: Document = {"role": message.role, "content": message.text}
    if message.role == "tool":
        sent["tool_call_id"] = message.answers
    for call in message.calls:
        function = {"name": call.name, "arguments": valid_arguments(call.arguments)}
        whole: Document = {"id": call.id, "type": "function", "function": function}
        if signature := echo.get("extra_content", {}).get(call.id):
            whole["extra_content"] = signature
        sent.setdefault("tool_calls", []).append(whole)
    # DeepSeek, and Gemini through OpenRouter, refuse a turn of tool calls that comes back without its reasoning.
    if message.calls:
        sent |= {name: echo[name] for name in ("reasoning_content", "reasoning_details") if echo.get(name)}
    return sent
