"""How long a prompt and its reply may be: by the context, and by what is left of the caps on tokens and money."""

import json

from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.api import Document, Prompt
from kernelhone.conversations import Message, Usage
from kernelhone.settings import Settings

_LEAST_REPLY_TOKENS = 256


class SpentError(Exception):
    """A cap leaves no room for another request."""


def _size_of(tools: list[Document]) -> int:
    return tokens.most(json.dumps(tools)) if tools else 0


def most_usage(prompt: Prompt) -> Usage:
    """What a request counts as until the server says what it cost."""
    prompt_tokens = tokens.size(prompt.messages) + _size_of(prompt.tools)
    return Usage(requests=1, prompt_tokens=prompt_tokens, reply_tokens=prompt.reply_tokens, estimates=1)


def _longest_reply(settings: Settings) -> int:
    return min(settings.reply_tokens, settings.context_tokens // 4)


def room(settings: Settings, tools: list[Document]) -> int:
    """The tokens that the context leaves for messages."""
    return settings.context_tokens - _longest_reply(settings) - _size_of(tools)


def allow(messages: list[Message], settings: Settings, spent: Usage, tools: list[Document] | None = None) -> Prompt:
    """Fits a request to the limits. `spent` includes the most that requests under way could cost."""
    prompt, longest = (
        Prompt(tokens.fit(messages, room(settings, tools or [])), 0, tools or []),
        _longest_reply(settings),
    )
    # The whole prompt may be written to the server's cache, which can cost more.
    sending = most_usage(prompt)
    after = spent + sending + Usage(cache_write_tokens=sending.prompt_tokens)
    left = {f"its limit of {settings.token_limit:,} tokens (`token_limit`)": settings.token_limit - after.tokens}
    if settings.cost_limit is not None:
        money = settings.cost_limit - max(after.cost(settings) or 0, (spent + sending).cost(settings) or 0)
        affordable = int(money * 1e6 / max(settings.output_price or 0, 1e-9))
        left[f"its cost limit of {settings.cost_limit:g} (`cost_limit`)"] = affordable
    for cap, left_tokens in left.items():
        if left_tokens < min(longest, _LEAST_REPLY_TOKENS):
            raise SpentError(f"the model reached {cap}")
    prompt.reply_tokens = min(longest, *left.values())
    return prompt
