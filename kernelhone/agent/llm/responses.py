"""The Responses API, without which some models cannot both reason and call tools. The server stores nothing."""

from kernelhone.agent.llm.api import FILTERED, TOO_LONG, Api, Document, Reply, counted, text_of, valid_arguments
from kernelhone.agent.llm.errors import RequestFailure
from kernelhone.conversations import Message, ToolCall


class Responses(Api):
    name = "responses"
    limit_names = ("max_output_tokens",)

    def messages(self, messages: list[Message], echo_key: str) -> Document:
        items = [_valid(item) for message in messages for item in _items(message, echo_key)]
        return {"input": items, "store": False}

    def options(self, tools: list[Document], effort: str | None, streams: bool) -> Document:
        return {
            # A strict schema would have to make every argument required.
            "tools": [{"type": "function", **tool, "strict": False} for tool in tools],
            "reasoning": {"effort": effort} if effort else None,
            "include": ["reasoning.encrypted_content"] if tools else None,
        }

    def read(self, chunk: Document, reply: Reply) -> None:
        kind = str(chunk.get("type", ""))
        if kind == "error":
            raise RequestFailure(None, chunk)
        if kind.endswith(".delta"):
            reply.length += len(delta := text_of(chunk.get("delta")))
            reply.text += delta if kind == "response.output_text.delta" else ""
        elif kind in ("response.completed", "response.incomplete", "response.failed") or "output" in chunk:
            _read_whole(chunk.get("response") or chunk, reply)


def _read_whole(response: Document, reply: Reply) -> None:
    if response.get("usage"):
        reply.usage = counted(response["usage"], "input_tokens", "output_tokens")
    if response.get("status") == "failed":
        raise RequestFailure(None, response.get("error"))
    items = response.get("output") or []
    reply.text = "".join(text_of(item.get("content")) for item in items if item["type"] == "message")
    reply.calls = [
        ToolCall(id=item["call_id"], name=item["name"], arguments=item["arguments"])
        for item in items
        if item["type"] == "function_call"
    ]
    # The server has kept no reasoning, so it can take an item back only with its encrypted content.
    if all(item.get("encrypted_content") for item in items if item["type"] == "reasoning"):
        reply.echo = items
    reply.is_complete = True
    if response.get("status") == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        reply.cut = FILTERED if reason == "content_filter" else TOO_LONG


def _valid(item: Document) -> Document:
    return item | {"arguments": valid_arguments(item["arguments"])} if item.get("type") == "function_call" else item


def _items(message: Message, echo_key: str) -> list[Document]:
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.answers, "output": message.text}]
    if message.calls and echo_key in message.echo:
        return list(message.echo[echo_key])
    said = [{"role": message.role, "content": message.text}] if message.text else []
    calls = [{"type": "function_call", "call_id": call.id, **call.model_dump(exclude={"id"})} for call in message.calls]
    return said + calls
