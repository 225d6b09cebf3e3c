import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.folding import fold, unfold
from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.parsing import read_reply
from kernelhone.agent.llm.token_budget import SpentError, allow
from kernelhone.agent.proposers.tools.calls import SubmitCall, read_call
from kernelhone.conversations import Message, Usage
from kernelhone.errors import DraftError
from kernelhone.kernels.source.apply_edit import Edit
from kernelhone.settings import Settings
from tests.models import candidate

GOOD = candidate("x + y", "y + x")
PROSE = st.text(st.characters(codec="utf-8", exclude_characters="`~<"), max_size=60)


def read(text):
    (call,) = read_reply(Message(role="assistant", text=text))
    return read_call(call)


@given(PROSE, PROSE, st.booleans(), st.booleans())
def test_prose_reasoning_and_line_ends_change_nothing(before, after, thinks, crlf):
    reasoning = f"<think>{candidate('no', 'never')}</think>" if thinks else ""
    text = f"{reasoning}{before}\n{GOOD}{after}"
    proposal = read(text.replace("\n", "\r\n") if crlf else text)
    assert proposal.edits == [Edit(file="ops.py", old="x + y\n", new="y + x\n")]


@given(st.integers(0, len(GOOD)), st.integers(0, 40), st.text(max_size=8))
def test_damaged_reply_is_read_or_refused(start, length, noise):
    try:
        reply = read(GOOD[:start] + noise + GOOD[start + length :])
    except DraftError as error:
        assert error.cause
    else:
        assert isinstance(reply, SubmitCall) and reply.edits


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3000)), min_size=1, max_size=8), st.integers(100, 5000))
def test_prompt_fits_and_keeps_what_is_needed(parts, room):
    messages = [
        Message(role="user", text=f"<{index}>" + "x" * size, rank=rank) for index, (rank, size) in enumerate(parts)
    ]
    needed = [message for message in messages if not message.rank or message is messages[-1]]
    try:
        sent = tokens.fit(messages, room)
    except tokens.TooLongError:
        assert tokens.size(needed) > room
    else:
        assert tokens.size(sent) <= room and all(message.text in sent[0].text for message in needed)


def test_reply_is_no_longer_than_the_money_allows():
    settings = Settings(cost_limit=1, input_price=0, output_price=1000)
    prompt = [Message(role="user", text="hi")]
    assert allow(prompt, settings, Usage(reply_tokens=500)).reply_tokens == 500
    with pytest.raises(SpentError, match="cost limit of 1"):
        allow(prompt, settings, Usage(reply_tokens=900))


def test_cached_tokens_cost_their_own_price():
    usage = Usage(prompt_tokens=3_000_000, cached_tokens=1_000_000, reply_tokens=1_000_000)
    assert usage.cost(Settings(input_price=2, cached_price=0.5, output_price=10)) == 14.5


@given(
    st.lists(st.sampled_from(["a", "b", "c", "", "d e"]), max_size=30),
    st.lists(st.sampled_from(["a", "b", "c", ""]), min_size=1, max_size=30),
)
def test_stored_reply_unfolds_to_what_was_written(reply, source):
    quoted, source = "\n".join([*reply, "x", "y", "z"]), "\n".join([*source, "x", "y", "z"])
    assert "y" not in fold(quoted, source) and unfold(fold(quoted, source), source) == quoted
