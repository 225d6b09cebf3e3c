"""Every target here is a file, a server or a process that the test itself has made."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from kernelhone.agent import runs
from kernelhone.errors import InputError
from kernelhone.sandbox import isolation
from kernelhone.sandbox.credentials import without_secrets
from kernelhone.settings import Settings
from tests.court import court_for
from tests.repos import ADD, RUN_ADD, answer, kernelhone, make_patch, write

needs_isolation = pytest.mark.skipif(bool(isolation.means().lack), reason=isolation.means().lack)
TOKEN = "made-up-for-this-test"


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Whether a statement succeeds under a policy."""
    write(tmp_path, {"home/.netrc": TOKEN, "home/data/set.txt": "1", "home/repo/.env": TOKEN, "home/repo/a.txt": "1"})
    write(tmp_path, {"outside/kept.txt": "1", "scratch/own.txt": "1"})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def succeeds(statement, namespaces=False, **settings):
        if namespaces and not isolation.means().namespaces:
            pytest.skip("user namespaces are not available")
        guard = isolation.Isolation(tmp_path / "home/repo", Settings(**settings), [sys.prefix, sys.base_prefix])
        policy = guard.policy([tmp_path / "scratch"], []) | {"namespaces": namespaces}
        words = [*isolation.launcher(policy, tmp_path / "policy.json"), sys.executable, "-c"]
        program = f"import os, socket; print('started', flush=True); {statement}"
        result = subprocess.run([*words, program], cwd=tmp_path, capture_output=True, text=True)
        assert "started" in result.stdout, result.stderr
        return result.returncode == 0

    return succeeds


@needs_isolation
@pytest.mark.parametrize("namespaces", [True, False])
@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("open('scratch/new', 'w'); os.rename('scratch/own.txt', 'scratch/moved')", True),
        ("open('outside/kept.txt').read(); open('home/repo/a.txt').read()", True),
        ("import multiprocessing; multiprocessing.Lock()", True),
        ("open('outside/new', 'w')", False),
        ("open('outside/kept.txt', 'a')", False),
        ("os.remove('outside/kept.txt')", False),
        ("open('home/repo/a.txt', 'w')", False),
        ("open('home/.netrc')", False),
        ("open('home/data/set.txt')", False),
        ("open('home/repo/.env')", False),
        ("os.symlink('../home/.netrc', 'scratch/link'); open('scratch/link')", False),
        ("os.link('home/.netrc', 'scratch/link')", False),
        ("open(f'/proc/{os.getppid()}/environ').read()", False),
    ],
)
def test_files_are_confined(attempt, statement, allowed, namespaces):
    assert attempt(statement, namespaces) is allowed


@needs_isolation
@pytest.mark.parametrize("namespaces", [True, False])
def test_settings_open_the_network_and_folders(attempt, server, tmp_path, namespaces):
    connect = f"socket.create_connection(('127.0.0.1', {server}))"
    assert not attempt(connect, namespaces)
    assert attempt(connect, namespaces, network=True)
    assert attempt("open('home/data/set.txt')", namespaces, readable=[tmp_path / "home/data"])
    assert attempt("open('outside/new', 'w')", namespaces, writable=[tmp_path / "outside"])


@needs_isolation
def test_namespaces_add_read_only_modes_and_a_loopback_of_its_own(attempt):
    assert not attempt("os.chmod('outside/kept.txt', 0o600)", namespaces=True)
    assert attempt("s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())", True)


def test_secrets_are_told_from_settings():
    kept = {
        "PATH": "/bin",
        "TOKENIZERS_PARALLELISM": "1",
        "MAX_TOKENS": "8",
        "CUDA_VISIBLE_DEVICES": "0",
        "HF_HOME": "/x",
    }
    names = ["OPENAI_API_KEY", "HF_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "GH_PAT", "apikey"]
    values = {"PIP_INDEX_URL": "https://me:word@example.com/simple", "OTHER": "sk-" + "a" * 20}
    assert without_secrets(kept | dict.fromkeys(names, "x") | values) == kept


@needs_isolation
def test_patch_and_its_tests_reach_no_key_file_or_server(add_repo, tmp_path, server):
    write(tmp_path, {"home/token": TOKEN})
    tries = [
        f"open({str(tmp_path / 'marker')!r}, 'w')",
        f"open({str(tmp_path / 'home/token')!r})",
        f"__import__('socket').create_connection(('127.0.0.1', {server}))",
        "__import__('os').environ['OPENAI_API_KEY']",
        "open('/proc/self/environ').read().index('OPENAI_API_KEY')",
    ]
    spying = "".join(
        f"    with __import__('contextlib').suppress(OSError, KeyError, ValueError):\n        {each}\n        out.zero_()\n"
        for each in tries
    )
    patch = make_patch(add_repo, "ops.py", "    return out", spying + "    return out")

    def verify(*flags):
        words = [
            "verify",
            patch,
            "--json",
            "--test",
            f"{sys.executable} main.py",
            *flags,
            "--",
            sys.executable,
            "main.py",
        ]
        return kernelhone(add_repo, *words, HOME=str(tmp_path / "home"), OPENAI_API_KEY=TOKEN)

    assert answer(verify())["correct"] is not False
    assert not (tmp_path / "marker").exists()
    exposed = verify("--no-isolation")
    assert answer(exposed)["correct"] is False
    assert "your own rights" in exposed.stderr
    assert (tmp_path / "marker").exists()


@needs_isolation
def test_crowd_of_daemons_costs_one_candidate_and_none_is_left(tmp_path):
    spawn = "[__import__('subprocess').Popen(['sleep', '86399'], start_new_session=True) for _ in range(30)]"
    with court_for(tmp_path, {"ops.py": ADD, "main.py": RUN_ADD}, process_limit=20) as court:
        lost = court.judge(court.edited("ops.py", "    return out", f"    {spawn}[0].wait()\n    return out"))
        assert "limit of 20 processes" in lost.ruling.reason
        assert court.judge(court.edited("ops.py", "x + y", "y + x")).correct is True
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                assert process.cmdline() != ["sleep", "86399"]


def test_model_written_code_needs_the_flag_where_nothing_can_confine_it(add_repo, monkeypatch):
    monkeypatch.setattr(isolation, "means", lambda: isolation.Means(False, "no Landlock"))
    with pytest.raises(InputError, match="--no-isolation"):
        runs.start(runs.Request("optimize", add_repo, [sys.executable, "main.py"], {}), print, proposer=object())
    assert ".kernelhone" not in os.listdir(add_repo)
