"""The model's tool loop, against a scripted server that speaks both APIs."""

import signal
import subprocess
import sys
import time

import pytest

from kernelhone.ledger import Ledger
from tests.models import HYPOTHESIS, Calls, block, candidate, edit, error, wait_until
from tests.repos import ADD, answer, environment, kernelhone, replaced, write
from tests.terminals import warm_command

pytestmark = pytest.mark.no_gpu
VARIABLES = {"KERNELHONE_DRAFTS": "1", "KERNELHONE_ISOLATION": "false"}
OPTIMIZE = ["optimize", "--model", "m", "--no-rules", "--json", "--", sys.executable, "main.py"]
SUBMIT = ("submit", {})


def optimize(repo, **variables):
    return answer(kernelhone(repo, *OPTIMIZE, **VARIABLES | variables))


@pytest.mark.parametrize("api", ["chat/completions", "responses"])
def test_tries_cost_no_candidate_and_a_kill_repeats_no_request(add_repo, server, api):
    write(add_repo, {".env": "add_kernel=1\n"})
    server.script += [
        Calls(("search", {"search": "add_kernel"}), ("nope", {}), ("file", "{"), edit("x + y", "y + x")),
        Calls(HYPOTHESIS, edit("tl.store", "tl.stor"), edit("atol=1e-5", "atol=1", file="main.py")),
        Calls(edit("x + y", "x - y", restart=True), ("file", {"file": "ops.py"})),
        Calls(
            edit("x - y", "y + x"),
            ("code", {"code": "add_kernel", "stage": "ttir"}),
            ("counters", {"counters": "lines"}),
        ),
        Calls(("probe", {"probe": {"sizes": {"512": 77}}}), SUBMIT),
    ]
    variables = VARIABLES | {"OPENAI_BASE_URL": f"{server.variables['OPENAI_BASE_URL']}/{api}"}
    with subprocess.Popen(
        warm_command(*OPTIMIZE), cwd=add_repo, env=environment(**variables), stderr=subprocess.DEVNULL
    ) as run:
        wait_until(
            lambda: len(server.requests) == 3 and len(Ledger.find(add_repo, None).conversations()[0].replies) == 3
        )
        run.send_signal(signal.SIGKILL)
    wait_until(
        lambda: (
            (resumed := kernelhone(add_repo, "resume", "--json", **variables)).returncode == 0
            or "still going" not in resumed.stderr
        )
    )
    result = answer(kernelhone(add_repo, "report", "--json"))
    assert len(server.requests) == 5 and set(server.paths) == {f"/v1/{api}"}
    assert all(
        text in server.told(1) for text in ("ops.py:", "no such tool", "does not parse", "Call `hypothesis` first")
    )
    assert ".env" not in server.told(1)
    assert "CompilationError" in server.told(2) and "no part of the site" in server.told(2)
    assert "it is wrong" in server.told(3) and "x - y" in server.told(3)
    assert all(text in server.told(4) for text in ("Your draft agrees", "tt.load", "there is no GPU"))
    (judged,) = result["candidates"]
    assert judged["correct"] and "`add_kernel` runs 4 programs" in judged["record"]["observed_mapping"]
    ledger = Ledger.find(add_repo, None)
    assert ledger.accumulated() == {"ops.py": replaced(ADD, "x + y", "y + x").encode()}
    assert ledger.usage().requests == 5


@pytest.mark.parametrize("first", [error(400, "m does not support tools"), "I see no tools."])
def test_server_without_tool_calls_gets_the_text_protocol(add_repo, server, first):
    store = "    tl.store(out_ptr + offsets, x + y, mask=mask)"
    tried = candidate(store, store.replace("x + y", "y + x")).replace('"restart": false', '"try": true')
    server.script += [first, tried, block({"submit": True})]
    (judged,) = optimize(add_repo)["candidates"]
    assert judged["correct"] and "Your draft agrees" in server.told(2)
    assert ["tools" in request for request in server.requests] == [True, False, False]
    assert "# How to reply" in server.requests[1]["messages"][0]["content"]


def test_notes_outlive_a_full_context_and_turns_are_bounded(add_repo, server):
    write(add_repo, {"long.py": "".join(f"value_{number} = {number} * {number} + 1\n" for number in range(250))})

    def reply(request):
        is_asked = "write a `note`" in server.told(-1)
        return Calls(("note", {"note": "blocks are too small"}) if is_asked else ("file", {"file": "long.py"}))

    server.script += [Calls(HYPOTHESIS, edit("x + y", "y + x")), *[reply] * 20]
    result = optimize(add_repo, KERNELHONE_CONTEXT_TOKENS="40000", KERNELHONE_TURNS="9")
    assert len(server.requests) == 9 and "its 9 turns" in result["model"]["conversations"][0]["closed"]
    last = str(server.requests[-1]["messages"])
    assert "Your notes: blocks are too small" in last and "+    tl.store(out_ptr + offsets, y + x" in last
    assert "call_1_0" not in last and "You have 1 more reply" in last


def test_failed_request_stops_the_run_only_once_the_others_have_their_replies(add_repo, server):
    def refused(request):
        wait_until(lambda: len(server.requests) == 3)
        return error(400, "Invalid prompt: flagged", "invalid_prompt")

    def late(request):
        wait_until(lambda: len(server.requests) == 3)
        time.sleep(1.5)
        return Calls(HYPOTHESIS)

    server.script += [refused, late, error(429, "slow down", retry_after="200")]
    result = kernelhone(add_repo, *OPTIMIZE, **VARIABLES | {"KERNELHONE_DRAFTS": "3"})
    assert result.returncode == 2 and "flagged" in result.stderr.rpartition("error:")[2]
    ledger = Ledger.find(add_repo, None)
    assert sorted(len(conversation.replies) for conversation in ledger.conversations()) == [0, 0, 1]
    assert len(server.requests) == 3 and ledger.usage().requests == 1


def test_model_is_told_the_truth_about_its_draft(add_repo, server):
    halved = "(x.to(tl.float16) + y.to(tl.float16)).to(tl.float32)"
    server.script += [
        Calls(HYPOTHESIS, edit("x + y", halved), ("probe", {"probe": {"values": "fresh"}})),
        Calls(edit("return out", "return out  # kept", restart=True), SUBMIT),
    ]
    optimize(add_repo)
    assert "agrees" not in server.told(1) and server.told(1).count("more than the policy allows") == 2
    assert "Nothing was submitted, because it changes no code" in server.told(2) and "none of" not in server.told(2)
    ledger = Ledger.find(add_repo, None)
    assert ledger.run().root_commit and b"# kept" in ledger.sources(ledger.conversations()[0].draft.files)["ops.py"]


def test_model_is_asked_before_the_rules_begin_and_hears_of_their_win(add_repo, server):
    def after_the_rules(request):
        wait_until(lambda: any(judged.is_win for judged in Ledger.find(add_repo, None).candidates()))
        return Calls(HYPOTHESIS)

    server.script += [after_the_rules, Calls(edit("x + y", "y + x", restart=True), SUBMIT)]
    words = [word for word in OPTIMIZE if word != "--no-rules"]
    result = answer(kernelhone(add_repo, *words, **VARIABLES))
    assert "BLOCK=128" in server.told(0) and "The version to beat has changed" in server.told(1)
    assert [judged["origin"]["proposer"] for judged in result["candidates"]] == ["built-in", "model"]
    patched = (ledger := Ledger.find(add_repo, None)).accumulated()["ops.py"].decode()
    assert "y + x" in patched and replaced(patched, "y + x", "x + y") != ADD

    replayed = answer(kernelhone(add_repo, "optimize", "--replay", str(ledger.folder), *words[3:], **VARIABLES))
    assert [judged["diff"] for judged in replayed["candidates"]] == [judged["diff"] for judged in result["candidates"]]
