import asyncio
import json
import shlex
import stat
from pathlib import Path

import pytest

import kernelhone
from kernelhone import api, redaction
from kernelhone.agent.llm.api import Prompt
from kernelhone.agent.llm.client import Client
from kernelhone.agent.mcp.server import Tools
from kernelhone.agent.proposers.tools import reading
from kernelhone.agent.proposers.tools.calls import SearchCall
from kernelhone.cli.output import json_text, show, show_batch
from kernelhone.conversations import Message
from kernelhone.publish import markdown, overview
from kernelhone.publish.page import render_page
from kernelhone.redaction import redact, remember_commands
from kernelhone.settings import Settings
from tests import repos
from tests.models import completion
from tests.publish import ledgers
from tests.stage import staged

SECRET = "opensesame"


@pytest.fixture(autouse=True)
def no_key_is_known(monkeypatch):
    monkeypatch.setattr(redaction, "_patterns", set())
    redaction._remember_variable.cache_clear()


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN={} python x.py",
        "env STRIPE_KEY={} python x.py",
        "python x.py --api-key {}",
        "python x.py --hub_token={}",
        "python x.py +wandb.api_key={}",
        "python x.py --data https://ann:{}@example.com/set",
        "DATABASE_URL=postgres://ann:{}@db/x python x.py",
        "python x.py --data 'https://example.com/set?page=1&token={}&x=1'",
        "python x.py -H 'Authorization: Bearer {}'",
        "bash -c 'export DB_PASSWORD={}; python x.py'",
        "optimize --test 'HF_TOKEN={} pytest' -- python x.py",
        "optimize '--test=HF_TOKEN={} pytest' -- python x.py",
    ],
)
def test_key_in_a_command_is_hidden_there_and_where_it_is_echoed(line):
    remember_commands(line.format(SECRET))
    assert redact(f"login with {SECRET} failed") == "login with [hidden] failed"
    assert SECRET not in (shown := redact(line.format(SECRET))) and "x.py" in shown


@pytest.mark.parametrize(
    "line",
    [
        "TOKENIZERS_PARALLELISM=false python x.py --max-tokens 128 --max-new-token 64",
        "python x.py --pad-token '<|endoftext|>' --sort-key input_length --key attention --pass backward",
        "python -m x --use-auth-token training.py --token-file secrets/token --tokenizer gpt2-medium",
        "GIT_AUTHOR_NAME=Annabelle HF_TOKEN=$HF_TOKEN git clone ssh://git@example.com/a http://localhost:80/a@b",
    ],
)
def test_innocent_command_is_left_alone(line):
    remember_commands(line)
    assert redact(line) == line


def test_source_is_left_alone():
    text = '+@triton.autotune(configs, key=["n"])\n+k(N_TOKEN=stride_token_dim0, token=next_token1234(x), api_key=args.key)'
    package = Path(kernelhone.__file__).parent
    for source in [
        text,
        "dict(stride_token=hidden_size//2, n_token=hidden_size+1)",
        *(file.read_text() for file in package.glob("kernels/samples/*.py")),
    ]:
        assert redact(source) == source


@pytest.mark.parametrize(
    "text", ["HF_TOKEN=x7Kq92LmPz04Aa", "{'api_key': 'x7Kq92LmPz04Aa'}", "ghp_x7Kq92LmPz04Aa12345", "s3://a:x7Kq92@b/c"]
)
def test_unknown_key_is_hidden_by_its_look(text):
    assert "x7Kq92" not in redact(text) and redact(redact(text)) == redact(text)


def test_short_key_is_hidden_only_beside_its_name():
    remember_commands(words := ["python", "x.py", "--password", "add"])
    assert redact(f"{shlex.join(words)} failed in add") == "python x.py --password [hidden] failed in add"
    assert json.loads(json_text({"argv": words}))["argv"][-1] == "[hidden]"


def test_escaping_or_cutting_a_key_does_not_reveal_it():
    remember_commands(words := ['PASSWORD=Zebra\'s "<_quiet_>" é\\ tail', "python"])
    value = words[0].partition("=")[2]
    for text in (shlex.join(words), repr(words), json.dumps(words), value[:18]):
        assert "Zebra" not in redact(text)
    assert "Zebra" not in markdown.text(value) + json_text([value])


def test_inherited_key_is_not_stored_in_a_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    ledger = ledgers.save(tmp_path, [ledgers.failure(1, "add", "x", reason=f"bad {SECRET}")], reason=f"bad {SECRET}")
    assert not any(SECRET.encode() in content for content in repos.tree(tmp_path).values())
    assert ledger.candidate(1).ruling.reason == "bad [hidden]"


def test_run_stored_with_its_keys_is_shown_without_them_and_keeps_its_command(add_repo, capsys):
    ledger = ledgers.saying(add_repo, "WORD")
    for file in ledger.folder.rglob("*.json"):
        file.write_text(file.read_text().replace("WORD", f"HF_TOKEN={SECRET}"))
    show(ledger, as_json=True)
    show(ledger, as_json=False)
    result = api._result(ledger)
    shown = [capsys.readouterr().out, render_page("Run", [("Run", ledger)]), str(result), repr(result.candidates)]
    shown += [asyncio.run(Tools(add_repo, [], {}).ledger()), repos.kernelhone(add_repo, "report").stdout]
    for text in shown:
        assert SECRET not in text and "hidden" in text
    assert ledger.run().command == [f"HF_TOKEN={SECRET}"]
    ledger.save_run(ledger.run())
    assert stat.S_IMODE((ledger.folder / "run.json").stat().st_mode) == 0o600


def test_batch_shows_no_key_of_a_workload_or_its_name(tmp_path, monkeypatch, capsys):
    store = staged(tmp_path, monkeypatch).batch(workloads=[f"HF_TOKEN={SECRET} add"])
    show_batch(store, as_json=True)
    show_batch(store, as_json=False)
    commits = repos.git(store.repo, "log", store.batch().branch)
    shown = [capsys.readouterr().out, overview.render_batch_page(store), overview.render_batch_report(store), commits]
    assert all("HF_TOKEN" in text and SECRET not in text for text in shown)
    assert stat.S_IMODE(store.file.stat().st_mode) == 0o600


def test_errors_and_prompts_hold_no_key(add_repo, server):
    with pytest.raises(kernelhone.InputError, match="several machines") as raised:
        kernelhone.profile(f"HF_TOKEN={SECRET} torchrun --nnodes 2 main.py", repo=add_repo)
    server.script += [completion("ok")]
    Client(Settings(model="m"), print).complete(Prompt([Message(role="user", text=f"it printed {SECRET}")], 10), print)
    assert SECRET not in f"{raised.value} {raised.value!r} {server.requests}" and "[hidden]" in str(server.requests)
    refused = repos.kernelhone(add_repo, "report", "a", f"HF_TOKEN={SECRET}")
    assert refused.returncode == 2 and "HF_TOKEN=[hidden]" in refused.stderr


def test_key_in_a_stored_client_command_is_hidden_by_a_later_process(add_repo):
    ledger = ledgers.saying(add_repo, "the client sent hunterhunter")
    stored = json.loads((file := ledger.folder / "run.json").read_text())
    stored["settings"] |= {"client": "python load.py --password hunterhunter", "ready": "8000"}
    file.write_text(json.dumps(stored))
    shown = repos.kernelhone(add_repo, "report").stdout
    assert "the client sent" in shown and "hunterhunter" not in shown


def test_search_and_excerpts_show_no_line_of_a_private_key(tmp_path):
    body = "MIIEvQIBADANBgkqhkiG"
    text = f'KEY = """-----BEGIN PRIVATE KEY-----\n{body}\n{body}\n-----END PRIVATE KEY-----"""\nLAST = 1\n'
    found = reading.search(repos.make_repo(tmp_path, {"settings.py": text}), SearchCall(search="."))
    assert "settings.py:5: LAST = 1" in found and body not in found
    assert redaction.redacted_lines(text)[1:3] == [redaction.HIDDEN] * 2
