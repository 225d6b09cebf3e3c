"""Which draft a conversation keeps and goes on from. Times, tuning and the gates that need a GPU are stand-ins."""

import sys

import pytest

from kernelhone.agent import nodes, runs
from kernelhone.agent.proposers.llm.turn import Turn
from kernelhone.agent.proposers.tools.measuring import Measuring, Tried
from kernelhone.evals.judge import gates
from kernelhone.records import GateResult
from tests.models import HYPOTHESIS, Calls, edit

pytestmark = pytest.mark.no_gpu
SUBMIT = ("submit", {})
# For the code that marks a draft, its time in µs and its error. The original takes 10 µs.
TRIES = {"y + x": (5, 0), "x + y + 1e-3": (2, 1e-3), "x - y": (8, 0), "": (10, 0)}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    def try_out(measuring):
        code = measuring.case.edited["ops.py"].decode()
        time_us, error = next(figures for mark, figures in TRIES.items() if mark in code)
        return Tried(rounding_error=error, times_us=[(measuring.context.site_view.site.captures[0], 10, time_us)])

    def correctness(case):
        case.candidate.correct = b"x - y" not in case.edited["ops.py"]
        return None if case.candidate.correct else GateResult(verdict="rejected", gate="correctness", reason="wrong")

    monkeypatch.setattr(Measuring, "try_out", try_out)
    monkeypatch.setitem(gates.GATES, "correctness", correctness)


def optimize(repo):
    flags = {"model": "m", "rules": False, "drafts": 1, "isolation": False}
    return runs.start(runs.Request("optimize", repo, [sys.executable, "main.py"], flags), print)


def test_best_precise_draft_outlives_an_imprecise_one_and_a_rejected_one(add_repo, server):
    tries = [edit("x + y", new, restart=True) for new in ("y + x", "x + y + 1e-3", "x - y")]
    server.script += [Calls(HYPOTHESIS, *tries, SUBMIT)]
    rejected, kept = optimize(add_repo).candidates()
    assert "x - y" in rejected.diff and "y + x" in kept.diff and kept.is_win


def test_model_goes_on_from_its_win_as_it_was_tuned(add_repo, server, monkeypatch):
    def tune(context, number):
        candidate = context.ledger.candidate(number)
        code = context.ledger.sources(candidate.files)["ops.py"]
        candidate.files = context.ledger.store({"ops.py": code.replace(b"BLOCK=128", b"BLOCK=128, num_warps=2")})
        context.ledger.save(candidate)

    monkeypatch.setattr(nodes, "tune", tune)
    monkeypatch.setattr(Turn, "_ending_after", lambda *_: "")
    server.script += [Calls(HYPOTHESIS, edit("x + y", "y + x"), SUBMIT), Calls(("file", {"file": "ops.py"}))]
    optimize(add_repo)
    (added,) = [line for line in server.told(1).splitlines() if line.startswith("+ ")]
    assert "tuning changed" in server.told(1) and "num_warps=2" in added and "num_warps=2" in server.told(2)
