"""What the two APIs of a model's server have in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from kernelhone.conversations import Message, ToolCall, Usage

Document = dict[str, Any]
TOO_LONG = "it was cut at the length limit"
FILTERED = "the server's filter stopped it"


@dataclass
class Prompt:
    """What to ask. Each of `tools` has a `name`, a `description` and the JSON schema of its `parameters`."""

    messages: list[Message]
    reply_tokens: int
    tools: list[Document] = field(default_factory=list)


@dataclass
class Reply:
    """A reply as far as it has arrived. `cut` says why it ended early, if it did."""

    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    echo: Any = None
    is_complete: bool = False
    cut: str = ""
    usage: Usage | None = None
    # The characters that have arrived, reasoning and arguments included.
    length: int = 0
    # For each index that a stream has given to the pieces of a call, that call's position in `calls`.
    positions: dict[str, int] = field(default_factory=dict)


class Api(ABC):
    """One API's format. `limit_names` are its names for the limit on a reply's length."""

    name: str
    limit_names: tuple[str, ...]

    @abstractmethod
    def messages(self, messages: list[Message], echo_key: str) -> Document:
        """The part of a request that holds the messages."""

    @abstractmethod
    def options(self, tools: list[Document], effort: str | None, streams: bool) -> Document:
        """The other parts of a request. A server may refuse any of them."""

    @abstractmethod
    def read(self, chunk: Document, reply: Reply) -> None:
        """Adds one event of a stream, or a whole answer, to the reply."""


def counted(usage: Document, prompt_name: str, reply_name: str) -> Usage:
    """A server's token counts. Some leave reasoning out of the reply's count, and show it only in the total."""
    prompt_tokens, details = usage.get(prompt_name) or 0, usage.get(f"{prompt_name}_details") or {}
    return Usage(
        requests=1,
        prompt_tokens=prompt_tokens,
        cached_tokens=details.get("cached_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0,
        reply_tokens=max(usage.get(reply_name) or 0, (usage.get("total_tokens") or 0) - prompt_tokens),
    )


def valid_arguments(arguments: str) -> str:
    """A call's arguments as a strict JSON object. llama.cpp and vLLM refuse a prompt that holds any other."""
    try:
        document = json.loads(arguments, strict=False)
        strict = json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return "{}"
    if not isinstance(document, dict):
        return "{}"
    return arguments if arguments.isprintable() else strict.decode()


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(text_of(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
