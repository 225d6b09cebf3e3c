import json
import socket
import time

import pytest

from kernelhone.agent.llm import client, tokens, transport
from kernelhone.agent.llm.api import Prompt
from kernelhone.agent.llm.errors import NoToolsError
from kernelhone.agent.llm.parsing import read_reply
from kernelhone.conversations import Message
from kernelhone.errors import DraftError, InputError, ModelError
from kernelhone.settings import Settings
from tests.models import KEY, STOP, Calls, Raw, candidate, completion, delta, error

PROMPT = [Message(role="system", text="Be brief."), Message(role="user", text="Say a word. " * 50)]
TOOLS = [{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]


@pytest.fixture
def logged():
    return []


@pytest.fixture
def costs():
    """What each try that gave no reply was charged, and last what the reply cost."""
    return []


@pytest.fixture
def ask(server, logged, costs, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_S", 0.001)

    def ask(*script, messages=PROMPT, tools=(), **settings):
        server.script += script
        prompt = Prompt(messages, 1000, list(tools))
        reply, usage = client.Client(Settings(model="m", **settings), logged.append).complete(prompt, costs.append)
        costs.append(usage)
        return reply

    return ask


@pytest.fixture(params=["chat/completions", "responses"])
def api(request, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.variables['OPENAI_BASE_URL']}/{request.param}")
    return request.param


def test_reply_is_streamed_and_counted(ask, server, costs, api):
    reply = ask("A long enough reply to come in more than one piece of the stream.")
    assert (reply.text[-7:], reply.cut, costs[0].cached_tokens, costs[0].estimates) == ("stream.", "", 7, 0)
    assert (server.keys, server.paths) == ({f"Bearer {KEY}"}, [f"/v1/{api}"])
    sent = server.requests[0]
    assert [message["role"] for message in sent.pop("messages", None) or sent.pop("input")] == ["system", "user"]
    assert sent == {"model": "m", "stream": True} | (
        {"store": False, "max_output_tokens": 1000, "reasoning": {"effort": "high"}}
        if api == "responses"
        else {"max_tokens": 1000, "stream_options": {"include_usage": True}, "reasoning_effort": "high"}
    )


def test_calls_go_back_with_what_the_server_wants_of_them(ask, server, api):
    reply = ask(Calls(("look", {"at": "x" * 100}), ("look", {})), tools=TOOLS)
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [
        ("look", {"at": "x" * 100}),
        ("look", {}),
    ]
    ask(error(400, "The encrypted content could not be verified"), "done", messages=answered(reply), tools=TOOLS)
    echo = "'encrypted_content': 'thought 1'" if api == "responses" else "'extra_content': {'signature': 1}"
    assert [echo in str(request) for request in server.requests] == [False, True, False]


def answered(reply):
    return [*PROMPT, reply, *(Message(role="tool", text="seen", answers=call.id) for call in reply.calls)]


def reasoned(*deltas):
    """A reply that makes one call after those pieces of reasoning, and is billed 900 tokens."""
    call = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 200, "completion_tokens": 900}}
    return Raw(200, [*({"choices": [{"delta": part}]} for part in [*deltas, call]), delta("", "tool_calls"), usage])


@pytest.mark.parametrize(("field", "is_sent_back"), [("reasoning_content", True), ("reasoning", False)])
def test_reasoning_takes_room_in_a_prompt_if_it_is_sent_back(ask, field, is_sent_back):
    reply = ask(reasoned({field: "Hm."}), tools=TOOLS)
    assert (tokens.size([reply]) > 900) == is_sent_back
    messages = answered(reply.model_copy(update={"rank": 2}))
    assert not tokens.fit(messages, tokens.size(PROMPT) + 500)[2].echo


def test_reasoning_details_go_back_in_whole_blocks(ask, server):
    text, summary = ({"type": f"reasoning.{kind}", "index": 0} for kind in ("text", "summary"))
    encrypted = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in ("one", "two")]
    pieces = [text | {"text": "Let ", "signature": ""}, text | {"text": "me."}, text | {"signature": "signed"}]
    pieces += [text | {"text": "More."}, summary | {"summary": "In "}, summary | {"summary": "short."}, *encrypted]
    reply = ask(reasoned(*({"reasoning_details": [piece]} for piece in pieces)), tools=TOOLS)
    ask(error(400, "Invalid `signature` in `thinking` block"), "done", messages=answered(reply), tools=TOOLS)
    whole = [text | {"text": "Let me.", "signature": "signed"}, pieces[3], summary | {"summary": "In short."}]
    assert [request["messages"][2].get("reasoning_details") for request in server.requests[1:]] == [
        whole + encrypted,
        None,
    ]


def test_malformed_arguments_go_back_as_json_objects(ask, server, api):
    written = ['{"at": "op', "", "[1]", '{"at": NaN}', '{"at": "\\ud800"}', '{"at": "a\nb"}', '{"at":1}']
    reply = ask(Calls(*(("look", arguments) for arguments in written)), tools=TOOLS)
    assert [call.arguments for call in reply.calls] == written
    for message in (reply, reply.model_copy(update={"echo": {}})):
        ask("done", messages=answered(message), tools=TOOLS)
        items = server.requests[-1].get("input") or [
            call["function"] for call in server.requests[-1]["messages"][2]["tool_calls"]
        ]
        assert [item["arguments"] for item in items if "arguments" in item] == [
            *["{}"] * 5,
            '{"at": "a\\nb"}',
            '{"at":1}',
        ]


def test_only_known_keys_are_hidden_in_a_reply_and_its_signature_stays(ask, server, api):
    code = "f(stride_token=stride0x1y2z3w4)"
    reply = ask(Calls(("look", {"at": f"{code} # {KEY}"})), tools=TOOLS)
    ask("done", messages=answered(reply), tools=TOOLS)
    for kept in (reply.model_dump_json(), json.dumps(server.requests[1])):
        assert f"{code} # [hidden]" in kept and KEY not in kept
        assert ("thought 1" if api == "responses" else "signature") in kept


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_whole_calls_without_their_own_index_stay_apart(ask, index):
    pieces = [index | {"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    reply = ask(Raw(200, [*events, delta("", "stop")]), tools=TOOLS)
    assert [(call.id, call.arguments) for call in reply.calls] == [("a", "{}"), ("b", "{}")]


@pytest.mark.parametrize(
    "refusal",
    [
        error(
            400, "Function tools with reasoning_effort are not supported in /v1/chat/completions. Use /v1/responses."
        ),
        error(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    ],
)
def test_model_that_needs_the_responses_api_gets_it_unasked(ask, server, refusal):
    assert ask(refusal, "hi", tools=TOOLS).text == "hi"
    assert server.paths == ["/v1/chat/completions", "/v1/responses"]
    assert server.requests[1]["reasoning"] == {"effort": "high"} and server.requests[1]["tools"][0]["name"] == "look"


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "m does not support tools"),
        error(404, "No endpoints found that support tool use"),
        error(500, "tools param requires --jinja flag"),
    ],
)
def test_server_without_tools_is_told_from_a_broken_one(ask, refusal):
    with pytest.raises(NoToolsError):
        ask(refusal, tools=TOOLS)


def test_address_of_an_azure_deployment_works_as_it_is_shown(ask, server, monkeypatch):
    path = "/openai/deployments/ours/chat/completions?api-version=2025-04-01-preview"
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}{path}")
    ask(error(400, "The chatCompletion operation does not work with this model", "OperationNotSupported"), "hi")
    assert server.paths == [path, "/openai/responses?api-version=2025-04-01-preview"]
    assert KEY in server.keys.pop()


def gemini_quota(quota):
    details = [{"violations": [{"quotaId": f"GenerateRequests{quota}PerProjectPerModel"}]}, {"retryDelay": "0.01s"}]
    message = "You exceeded your current quota, please check your plan and billing details."
    return Raw(429, [{"error": {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}}])


def test_reasoning_and_cache_writes_are_counted_and_priced(ask, costs):
    details = {"cached_tokens": 100, "cache_write_tokens": 800}
    usage = {"prompt_tokens": 1000, "completion_tokens": 5, "total_tokens": 1905, "prompt_tokens_details": details}
    ask(completion("hi", usage=usage))
    assert costs[0].reply_tokens == 905
    assert costs[0].cost(Settings(input_price=1e6, cached_price=0, output_price=0)) == 100 + 800 * 1.25


@pytest.mark.parametrize(
    ("failure", "is_billed"),
    [
        (Raw(200, [delta("Half a ")]), True),
        (lambda request: time.sleep(1) or "late", True),
        (error(504, "gateway timeout"), True),
        (error(503, "overloaded"), False),
    ],
)
def test_lost_request_counts_as_the_most_that_it_can_have_cost(ask, costs, failure, is_billed):
    ask(failure, "whole", model_timeout=0.5)
    assert [usage.reply_tokens for usage in costs[:-1]] == ([1000] if is_billed else [])


def test_refused_max_tokens_is_replaced_and_never_sent_with_the_other(ask, server):
    assert (
        ask(error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."), "hi").text == "hi"
    )
    assert [[name for name in request if name.startswith("max_")] for request in server.requests] == [
        ["max_tokens"],
        ["max_completion_tokens"],
    ]


@pytest.mark.parametrize("option", ["temperature", "reasoning_effort", "stream_options", "stream"])
def test_refused_option_is_left_out(ask, server, option):
    assert ask(error(400, f"'{option}' is not supported"), completion("hi"), temperature=0.5).text == "hi"
    assert [option in request for request in server.requests] == [True, False]


def test_refused_system_role_joins_the_first_message(ask, server):
    ask(error(400, "System role not supported"), "hi")
    (message,) = server.requests[1]["messages"]
    assert message["role"] == "user" and message["content"].startswith("Be brief.")


def test_limit_that_is_too_large_is_lowered(ask, server):
    ask(error(400, "max_tokens is too large: 1000. This model supports at most 600 completion tokens."), "hi")
    assert server.requests[1]["max_tokens"] == 600


def test_ignored_limit_is_enforced_here(ask):
    assert "length limit" in ask(Raw(200, [delta("word " * 100)] * 100)).cut


@pytest.mark.parametrize(
    "failure",
    [
        error(429, "Rate limit reached", "rate_limit_exceeded"),
        gemini_quota("PerMinute"),
        error(500, "oops"),
        Raw(503, b"<html>Bad gateway</html>"),
        Raw(200, {"error": {"message": "overloaded", "code": 502}}),
        Raw(200, [delta("Half a "), {"error": {"message": "lost the GPU"}}]),
        Raw(200, [delta("Half a ")]),
        Raw(200, b"<html>a portal</html>"),
        Raw(200, {"choices": "nonsense"}),
    ],
)
def test_transient_failure_is_tried_again(ask, logged, failure):
    assert ask(failure, "whole").text == "whole"
    assert "trying again" in logged[0]


def test_retry_after_is_honoured(ask, logged, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        client,
        "time",
        type("Clock", (), {"monotonic": lambda: clock[0], "sleep": lambda s: clock.__setitem__(0, clock[0] + s)}),
    )
    ask(error(429, "slow down", retry_after="7"), "hi")
    assert "in 7 s" in logged[0] and clock[0] == pytest.approx(7)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (error(429, "You exceeded your current quota", "insufficient_quota"), "no quota or credit"),
        (gemini_quota("PerDay"), "no quota or credit"),
        (error(402, "Payment required"), "no quota or credit"),
        (Raw(200, {"error": {"message": "pay up", "code": 402}}), "no quota or credit"),
        (error(401, f"Incorrect API key provided: {KEY}"), "Check OPENAI_API_KEY"),
        (error(404, "no such model"), "Check --model"),
        (error(400, "This model's maximum context length is 4096 tokens"), "--context-tokens"),
        (error(429, "come back tomorrow", retry_after="86400"), "a wait of 86400 s"),
        (completion("hi", usage={"prompt_tokens": 20, "completion_tokens": 1}), "cuts prompts short"),
    ],
)
def test_final_failure_is_not_tried_again(ask, server, failure, words):
    with pytest.raises(ModelError, match=words) as raised:
        ask(failure, "never asked for")
    assert len(server.requests) == 1 and KEY not in str(raised.value)


def test_server_that_keeps_failing_is_given_up(ask, server):
    with pytest.raises(ModelError, match="failed 6 times"):
        ask(*[error(500, "oops")] * 9)
    assert len(server.requests) == 6


def test_closed_port_is_named(ask, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        with pytest.raises(ModelError, match=r"127\.0\.0\.1:\d+ failed 6 times: Connection error"):
            ask()


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (completion(None), "blank"),
        (completion(" \n"), "blank"),
        (completion("<think>First I would " + STOP), "unfinished reasoning"),
        (completion(candidate("a", "b"), "length"), "cut at the length limit"),
        (completion(candidate("a", "b")[:-5]), "never closed"),
        (completion("Just use bigger blocks!"), "no JSON block"),
        (completion('```json\n{"submit": true, "record": {"new_cost": 3}}\n```'), "record.bad_relation"),
    ],
)
def test_poor_reply_is_refused(ask, response, words):
    reply = ask(response)
    with pytest.raises(DraftError, match=words):
        read_reply(Message(role="assistant", text=reply.text, cut=reply.cut))


def test_server_that_counts_nothing_gets_an_estimate(ask, costs):
    ask(completion("hi"))
    (usage,) = costs
    assert usage.estimates == 1 and usage.prompt_tokens > 150


@pytest.mark.parametrize(
    ("variables", "words"),
    [({}, "neither"), ({"OPENAI_BASE_URL": "localhost:80"}, "not an http"), ({"OPENAI_API_KEY": "clé"}, "not ASCII")],
)
def test_bad_address_is_refused_before_any_request(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=words):
        transport.address()
