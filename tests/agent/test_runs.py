import signal
import subprocess
import sys

import psutil
import pytest

from kernelhone.agent import runs
from kernelhone.agent.proposers.base import Proposal
from kernelhone.ledger import Ledger, Skip
from kernelhone.records import Origin
from tests.models import wait_until
from tests.repos import ADD, HEADER, answer, command, environment, kernelhone, make_repo, replaced, tree, write

pytestmark = pytest.mark.no_gpu


class Scripted:
    """Proposes its edits one at a time, each made to the source with every win so far."""

    def __init__(self, *edits):
        self.edits, self.failures_seen = list(edits), []

    def propose(self, context):
        self.failures_seen.append([candidate.ruling.gate for candidate in context.candidates if candidate.ruling])
        if not self.edits:
            return Skip(site=context.site_view.site.id, why="the script has ended")
        source = replaced(context.site_view.code.content("ops.py").decode(), *self.edits.pop(0))
        return Proposal("edit", Origin(proposer="script", move="edit"), None, {"ops.py": source.encode()})


def optimize(repo, proposer=None, **flags):
    return runs.start(runs.Request("optimize", repo, [sys.executable, "main.py"], flags), lambda _: None, proposer)


def test_wins_build_on_each_other_and_failures_come_back(add_repo):
    proposer = Scripted(("x + y", "y + x"), ("y + x", "y - x"), ("BLOCK=128", "BLOCK=128, num_warps=2"))
    ledger = optimize(add_repo, proposer, isolation=False)
    assert [candidate.ruling.verdict for candidate in ledger.candidates()] == ["unmeasured", "rejected", "unmeasured"]
    assert proposer.failures_seen == [[], [], ["correctness"], ["correctness"]]
    assert "gpu-numerical-safety" in [load.skill for load in ledger.run().skills]
    subprocess.run(["git", "apply", ledger.patch], cwd=add_repo, check=True)
    assert (add_repo / "ops.py").read_text() == replaced(ADD, "x + y", "y + x", "BLOCK=128", "BLOCK=128, num_warps=2")


def test_win_that_fails_the_users_tests_costs_only_itself(add_repo):
    proposer = Scripted(("x + y", "y + x"), ("BLOCK=128", "BLOCK=128, num_warps=2"))
    ledger = optimize(add_repo, proposer, isolation=False, test="sh -c '! grep num_warps ops.py'")
    assert [candidate.ruling.verdict for candidate in ledger.candidates()] == ["unmeasured", "rejected"]
    assert ledger.run().verdict == "unmeasured" and b"y + x" in ledger.patch.read_bytes()
    assert b"num_warps" not in ledger.patch.read_bytes()


def test_block_that_was_not_tunable_after_all_is_left_alone_next_time(add_repo):
    write(
        add_repo,
        {
            "ops.py": ADD.replace("x + y", "x + y + tl.arange(0, BLOCK) * 0.01"),
            "main.py": "import torch, ops\nops.add(*torch.randn(2, 512))\n",
        },
    )
    first, *later = optimize(add_repo).candidates()
    assert (first.title, first.ruling.verdict) == ("BLOCK=512", "rejected")
    assert [candidate.title.partition("=")[0] for candidate in later] == ["num_warps"]


def test_skills_decide_which_rewrites_are_tried(add_repo, tmp_path):
    write(
        tmp_path, {"skills/gpu-kernel-execution/SKILL.md": "---\nname: gpu-kernel-execution\ndescription: Ours.\n---\n"}
    )
    assert optimize(add_repo, skills=tmp_path / "skills").candidates() == []


def two_sites():
    second = ADD.removeprefix(HEADER).replace("add", "plus")
    return {"ops.py": ADD + second, "main.py": "import torch, ops\nx = torch.randn(512)\nops.plus(ops.add(x, x), x)\n"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_stopped_run_leaves_no_process_and_resumes_where_it_was(tmp_path, number):
    repo = make_repo(tmp_path / "repo", two_sites())
    process = subprocess.Popen(
        command("optimize", "--", sys.executable, "main.py"), cwd=repo, env=environment(), stderr=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    wait_until(lambda: list(repo.glob(".kernelhone/runs/*/candidates/0002.json")))
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert len(children) >= 3
    wait_until(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children))
    finished = Ledger.find(repo, None).candidates()[0]
    assert finished.is_win
    assert "not finished" in kernelhone(repo, "report").stdout

    resumed = kernelhone(repo, "resume", "--json")
    assert [candidate["verdict"] for candidate in answer(resumed)["candidates"]] == ["unmeasured", "unmeasured"]
    assert "running the workload" not in resumed.stderr
    assert "candidate 1" not in resumed.stderr
    assert answer(resumed)["candidates"][0]["correctness"] == finished.correctness.model_dump()
    before = tree(repo)
    assert answer(kernelhone(repo, "resume", "--json")) == answer(resumed)
    assert tree(repo) == before
