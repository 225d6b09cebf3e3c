"""Workloads that do not end by themselves, or have several processes: training loops, ranks and servers."""

import socket
import sys

import pytest

from kernelhone.agent import runs
from kernelhone.errors import InputError
from kernelhone.evals.judge.stages.end_to_end import Confirmation
from tests.repos import ADD, answer, git, kernelhone, make_repo, replaced, write

pytestmark = pytest.mark.no_gpu
ENDLESS = """\
import itertools, torch
from ops import add

for step in itertools.count():
    add(torch.randn(64), torch.full((64,), float(step)))
"""
RANKS = """\
import time, torch, torch.distributed as dist
import ops

def summed(x):
    y = ops.add(x, x)
    dist.all_reduce(y)
    return y

dist.init_process_group("gloo")
for step in range(6):
    summed(torch.randn(64))
    ops.add(*torch.randn(2, 100 + 100 * dist.get_rank()))
    time.sleep(0.05 * dist.get_rank())
dist.destroy_process_group()
"""
SERVER = """\
import http.server, sys, torch
from ops import add

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/add":
            add(torch.ones(300), torch.ones(300))
        self.send_response(200)
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
CLIENT = """\
import http.client, sys

for _ in range(3):
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/add")
    connection.getresponse()
"""


def one_pair(repo, command, flags):
    """Profiles the command, and times it against itself as the end-to-end gate would on a GPU."""
    with runs.begun(runs.Request("profile", repo, command, flags), print) as runner:
        runner.finish()
        context = runner.context
        confirmation = Confirmation(context.executor, context.workspaces.base, context.run, context.profile, {})
        return context.profile, confirmation._sample(1)[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_endless_loop_is_stopped_and_the_users_own_edit_is_judged(tmp_path):
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": ENDLESS, "kernelhone.toml": "stop_after = 0.5"})
    write(repo, {"ops.py": replaced(ADD, "x + y", "y + x"), "notes.txt": "", "scratch.py": "print(1)\n"})
    before = git(repo, "status", "--short")
    result = kernelhone(repo, "verify", "--against", "HEAD", "--json", "--", sys.executable, "main.py")
    judged = answer(result)
    assert judged["correct"] and "+    tl.store(out_ptr + offsets, y + x" in judged["diff"]
    stopped = [line for line in judged["unchecked"] if "`add`" in line]
    assert len(stopped) == 1 and "where the command was stopped" in stopped[0]
    assert "not judged: notes.txt" in result.stderr and "not judged: scratch.py" in result.stderr
    assert git(repo, "status", "--short") == before


def test_endless_loop_is_timed_on_its_first_steps(tmp_path):
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": ENDLESS})
    profile, pair = one_pair(repo, [sys.executable, "main.py"], {"stop_after": 0.5})
    assert profile.clock.is_stopped and min(pair) > 0


@pytest.mark.slow
@pytest.mark.cold
def test_every_ranks_calls_are_captured_and_the_slowest_rank_is_timed(tmp_path):
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": RANKS})
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        "main.py",
    ]
    profile, pair = one_pair(repo, command, {})
    (site,) = profile.sites
    assert {capture.tensors[0].shape[0]: capture.calls for capture in site.captures} == {64: 12, 100: 6, 200: 6}
    assert (profile.ranks, profile.collectives["all_reduce"]) == (2, 12) and min(pair) >= 0.05

    write(repo, {"ops.py": replaced(ADD, "    return out", "    return out * (1 + (n == 200))")})
    assert answer(kernelhone(repo, "verify", "--against", "HEAD", "--json", "--", *command))["correct"] is False
    refused = kernelhone(repo, "profile", "--site", "summed", "--", *command)
    assert refused.returncode == 2 and "it makes a collective (all_reduce)" in refused.stderr


@pytest.mark.slow
@pytest.mark.cold
def test_server_is_profiled_judged_and_timed_under_its_load(tmp_path):
    repo, port = make_repo(tmp_path, {"ops.py": ADD, "main.py": SERVER, "load.py": CLIENT}), free_port()
    flags = {"ready": f"http://127.0.0.1:{port}/health", "client": f"{sys.executable} load.py {port}"}
    profile, pair = one_pair(repo, [sys.executable, "main.py", port], flags)
    assert (profile.kernels[0].launches, profile.clock.mode) == (3, "metric") and min(pair) > 0

    write(repo, {"ops.py": replaced(ADD, "x + y", "y + x")})
    words = ["--ready", port, "--client", flags["client"], "--json", "--", sys.executable, "main.py", port]
    assert answer(kernelhone(repo, "verify", "--against", "HEAD", *words))["correct"]


def test_endless_loop_is_stopped_though_the_patched_site_is_called_only_before_it(tmp_path):
    ops = ADD + "\n\ndef prefill(x):\n    return add(x, x) * 2\n"
    main = replaced(ENDLESS, "from ops import add\n", "from ops import add, prefill\n\nprefill(torch.randn(32))\n")
    repo = make_repo(
        tmp_path, {"ops.py": ops, "main.py": main, "kernelhone.toml": "stop_after = 0.5\nworkload_timeout = 30"}
    )
    write(repo, {"ops.py": replaced(ops, "* 2", "* 2.0")})
    assert answer(kernelhone(repo, "verify", "--against", "HEAD", "--json", "--", sys.executable, "main.py"))["correct"]


def test_script_that_prints_its_metric_last_is_left_to_finish(tmp_path):
    main = (
        "import time\n"
        + replaced(ENDLESS, "itertools.count():", "range(150):\n    time.sleep(0.01)")
        + "print('took 3 ms')\n"
    )
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": main})
    profile, pair = one_pair(repo, [sys.executable, "main.py"], {"stop_after": 0.2, "metric": r"took (\d+) ms"})
    assert not profile.clock.is_stopped and pair[0] == pair[1] > 0


def test_endless_loop_in_a_worker_thread_is_stopped(tmp_path):
    main = replaced(ENDLESS, "for step in itertools.count():\n", "def loop():\n  for step in itertools.count():\n")
    main += "\nimport threading\n(thread := threading.Thread(target=loop)).start()\nthread.join()\n"
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": main})
    profile, pair = one_pair(repo, [sys.executable, "main.py"], {"stop_after": 0.5, "workload_timeout": 40})
    assert profile.clock.is_stopped and min(pair) > 0


def test_server_behind_a_shell_script_is_profiled_once_it_prints_a_line_with_a_url(tmp_path):
    port, line = free_port(), "Running on http://127.0.0.1 (Press CTRL+C to quit)"
    main = replaced(SERVER, "http.server.HTTPServer(", "server = http.server.HTTPServer(")
    main = replaced(main, ".serve_forever()", f"\nprint({line!r})\nserver.serve_forever()")
    script = f"{sys.executable} main.py {port}\necho ended\n"
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": main, "load.py": CLIENT, "serve.sh": script})
    flags = {"ready": line, "client": f"{sys.executable} load.py {port}", "workload_timeout": 40}
    profile = runs.start(runs.Request("profile", repo, ["sh", "serve.sh"], flags), print).run().profile
    assert profile.kernels[0].launches == 3


@pytest.mark.parametrize(
    ("ready", "limit", "seen"),
    [("listening", "budget", "no line that matches"), ("http://127.0.0.1:{}/", "workload_timeout", "refused")],
)
def test_server_that_never_becomes_ready_is_named_with_what_was_last_seen(tmp_path, ready, limit, seen):
    repo = make_repo(tmp_path, {"serve.sh": "echo loading\nsleep 60\n"})
    flags = {"ready": ready.format(free_port()), "client": "true", limit: 3}
    with pytest.raises(InputError, match=f"never became ready.*{seen}") as raised:
        runs.start(runs.Request("profile", repo, ["sh", "serve.sh"], flags), print)
    assert "| loading" in raised.value.advice
