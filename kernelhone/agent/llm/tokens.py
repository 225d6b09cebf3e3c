"""Counts tokens with no tokenizer, since any server's may differ, and fits a prompt to a context."""

import re

from kernelhone.conversations import Message
from kernelhone.errors import ModelError

# A chat template wraps each message, and may add a system message of its own.
_MESSAGE_TOKENS = 32
_PIECE = re.compile(rb"[a-z]{1,6}|[A-Z]{1,2}|\n|  +|[^ ]")


def most(text: str) -> int:
    """An upper bound on the text's tokens. Some tokenizers spend a token on each digit and each sign."""
    return len(_PIECE.findall(text.encode())) + _MESSAGE_TOKENS


def least(text: str) -> int:
    """A lower bound on the text's tokens, since few tokens span two words."""
    return len(re.findall(r"[A-Za-z]+|\d+", text)) * 9 // 10


def size(messages: list[Message]) -> int:
    return sum(map(_size_of, messages))


def _size_of(message: Message) -> int:
    written = most(message.text + "".join(call.arguments for call in message.calls))
    return max(written, message.echo_tokens + _MESSAGE_TOKENS) if message.calls else written


def _stub(message: Message) -> Message:
    """A server wants every call to keep its answer, so those lose only their contents."""
    calls = [call.model_copy(update={"arguments": "{}"}) for call in message.calls]
    return Message(role=message.role, text=message.stub, calls=calls, answers=message.answers)


def fit(messages: list[Message], room: int) -> list[Message]:
    """Replaces optional messages with their stubs, the highest `rank` first, until the prompt fits in `room` tokens.

    Neighbouring messages of one role are joined, since some chat templates insist that the roles take turns.
    """
    kept = list(messages)
    excess = size(kept) - room
    for index in sorted(range(len(kept) - 1), key=lambda index: -kept[index].rank):
        if kept[index].rank and excess > 0:
            kept[index] = _stub(kept[index])
            excess -= size([messages[index]]) - size([kept[index]])
    joined: list[Message] = []
    for message in kept:
        if not message.text and message.role != "assistant":
            continue
        if message.calls or message.role == "tool":
            joined.append(message)
        elif joined and joined[-1].role == message.role and not joined[-1].calls:
            joined[-1].text += "\n\n" + message.text
        else:
            joined.append(Message(role=message.role, text=message.text or "(no reply)"))
    if size(joined) > room:
        raise TooLongError(f"its shortest prompt has about {size(joined)} tokens, and the context leaves {room}")
    return joined


class TooLongError(ModelError):
    """The prompt does not fit, even with all that is optional left out."""
