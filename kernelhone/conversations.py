"""The stored messages to and from a model, and what they cost."""

import itertools
import math
from typing import Any, Literal

from pydantic import model_validator

from kernelhone.evidence import Model
from kernelhone.records import Record
from kernelhone.settings import Settings

# What the providers that bill a write to their prompt cache charge for it, over the plain price.
_CACHE_WRITE_FACTOR = 1.25


class Usage(Model, frozen=True):
    """The requests and tokens that were used.

    `cached_tokens` and `cache_write_tokens` are part of `prompt_tokens`, and reasoning is part of `reply_tokens`.
    `estimates` counts the requests for which the server gave no figures.
    """

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reply_tokens: int = 0
    estimates: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value + getattr(other, name) for name, value in self})

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value - getattr(other, name) for name, value in self})

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    def cost(self, settings: Settings) -> float | None:
        if settings.input_price is None or settings.output_price is None:
            return None
        cached_price = settings.input_price if settings.cached_price is None else settings.cached_price
        write_price = settings.cache_write_price
        if write_price is None:
            write_price = settings.input_price * _CACHE_WRITE_FACTOR
        plain_tokens = self.prompt_tokens - self.cached_tokens - self.cache_write_tokens
        prompt = plain_tokens * settings.input_price + self.cached_tokens * cached_price
        prompt += self.cache_write_tokens * write_price
        return (prompt + self.reply_tokens * settings.output_price) / 1e6


class ToolCall(Model):
    """A model's call of a tool. `arguments` is the JSON as the model wrote it, which may not parse."""

    id: str
    name: str
    arguments: str


class Message(Model):
    """One message of a conversation.

    When the context is too short, messages are replaced by their `stub`, those of the highest `rank` first. A message
    of rank 0 is never replaced.
    """

    role: Literal["system", "user", "assistant", "tool"]
    text: str
    rank: int = 0
    stub: str = ""
    # Why a reply did not reach its end.
    cut: str = ""
    calls: list[ToolCall] = []
    # The id of the call that a tool's message answers.
    answers: str = ""
    # What a server wants back with its reply, such as encrypted reasoning, by the model and API that it is for.
    echo: dict[str, Any] = {}
    # What a reply with an echo was billed, reasoning included. It takes as much of each later prompt.
    echo_tokens: int = 0
    # How many candidates the ledger held when the reply was acted on. A replay keeps to that order.
    after: int = 0


class Draft(Model):
    """Work in progress on a site. `files` has the digests of all changed files, with the first `after` candidates."""

    files: dict[str, str] = {}
    after: int = 0
    title: str = ""
    record: Record | None = None
    # The time of the site's calls in its try and its speed-up there, if it was correct and could be timed.
    time_us: float | None = None
    speedup: float = 1
    # Whether its error in that try was within the policy.
    is_precise: bool = True

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the better of two drafts first. An imprecise one can at best be offered, however fast it is."""
        return not self.is_precise, self.time_us or math.inf


class Work(Model):
    """What the tools remember of one author's work on one site."""

    draft: Draft = Draft()
    # The best draft that has not been submitted.
    best: Draft | None = None
    # The tries of the present hypothesis since the last one that was faster than all before it.
    stalled_tries: int = 0
    least_us: float | None = None
    notes: str = ""
    # The best source that the author has been shown, as digests, and the number of candidates at that time.
    seen: dict[str, str] = {}
    after: int = 0


class Conversation(Work):
    """One conversation with the model about a site. `line` numbers it among that site's conversations."""

    site: str
    line: int
    messages: list[Message]
    # Whether the model calls tools through its API, and not in the text of its replies.
    uses_tools: bool = False
    # Once the context has filled, the messages in this range are no longer sent.
    dropped: tuple[int, int] = (0, 0)
    # The number of candidates in the ledger when it began.
    began_after: int = 0
    # The number of its calls of tools, apart from `submit` and `stop`.
    asks: int = 0
    refusals: list[str] = []
    closed: str = ""
    usage: Usage = Usage()

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """A conversation that was stored before drafts existed begins from the source that it was shown."""
        if not isinstance(stored, dict):
            return stored
        after = stored.get("after", 0)
        return {"draft": {"files": stored.get("seen", {}), "after": after}, "began_after": after} | stored

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message.role == "assistant"]

    @property
    def pending_calls(self) -> list[ToolCall]:
        """The calls of the latest reply that have no answer yet."""
        answers = len(list(itertools.takewhile(lambda message: message.role == "tool", reversed(self.messages))))
        return self.messages[-answers - 1].calls[answers:]

    @property
    def has_unread_reply(self) -> bool:
        return self.messages[-1].role == "assistant" or bool(self.pending_calls)

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: self.dropped[0]] + self.messages[self.dropped[1] :]
