"""A real server, with a model that is far too small to write a kernel."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.api import Prompt
from kernelhone.agent.llm.client import Client
from kernelhone.conversations import Message
from kernelhone.errors import ModelError
from kernelhone.settings import Settings
from tests.models import KEY, wait_until
from tests.repos import ADD, answer, kernelhone
from tests.terminals import chat

MODEL = os.environ.get("TEST_GGUF")
CONTEXT = 4096
pytestmark = pytest.mark.skipif(
    not (MODEL and shutil.which("llama-server")),
    reason="needs llama-server on PATH and a model in TEST_GGUF, as .ci/run has",
)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("llama") / "log"
    flags = f"--host 127.0.0.1 --port {port} -c {CONTEXT} -np 1 --seed 1 --jinja --offline --no-webui --api-key {KEY}"
    with (
        log.open("w") as stream,
        subprocess.Popen(["llama-server", "-m", MODEL, *flags.split()], stdout=stream, stderr=stream) as server,
    ):
        try:
            wait_until(lambda: "listening on" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def configured(address, monkeypatch, no_settings_from_the_environment):
    settings = {
        "MODEL": "smol",
        "CONTEXT_TOKENS": CONTEXT,
        "REPLY_TOKENS": 96,
        "DRAFTS": 1,
        "REPAIRS": 1,
        "TEMPERATURE": 0,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"KERNELHONE_{name}", str(value))
    monkeypatch.setenv("OPENAI_BASE_URL", address)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def complete(text):
    return Client(Settings(model="smol", temperature=0), print).complete(
        Prompt([Message(role="user", text=text)], 16), print
    )


def test_our_token_bounds_hold_for_a_real_tokenizer():
    text = ADD + "Tensors: bfloat16[16384×4100], strides [4100, 1]; 169.8 µs a launch.\n" * 5
    assert tokens.least(text) < complete(text)[1].prompt_tokens < tokens.most(text)


def test_wrong_key_and_overflow_are_named(monkeypatch):
    with pytest.raises(ModelError, match="--context-tokens"):
        complete("word " * 2 * CONTEXT)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(ModelError, match="Check OPENAI_API_KEY"):
        complete("hi")


def test_poor_replies_are_refused_and_nothing_runs(add_repo):
    result = answer(kernelhone(add_repo, "optimize", "--no-rules", "--json", "--", sys.executable, "main.py"))
    (conversation,) = result["model"]["conversations"]
    assert (result["candidates"], result["patch"], len(conversation["refusals"])) == ([], None, 2)
    assert result["model"]["usage"]["estimates"] == 0 and result["model"]["usage"]["cached_tokens"] > 0


def test_chat_streams_its_answer_and_writes_nothing(add_repo):
    with chat(add_repo, "--token-limit", "1500", "--", sys.executable, "main.py") as terminal:
        assert "The model is smol" in terminal.until()
        shown = terminal.enter("What is the capital of France?")
        assert "Paris" in shown and "1 requests" in shown
        assert "no change to apply" in terminal.enter("/apply")
        terminal.leave()
    assert (add_repo / "ops.py").read_text() == ADD
