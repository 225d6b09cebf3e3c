"""A candidate that is only less precise. The gates before the final checks are stand-ins, and all else is real."""

import html
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kernelhone.agent import nodes, runs
from kernelhone.agent.prompts import render
from kernelhone.evals.judge import gates
from kernelhone.evals.judge.stages import final_checks
from kernelhone.publish.documents import document
from kernelhone.publish.page import render_page
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.records import Correctness, GateResult, Interval
from tests.agent.test_runs import Scripted
from tests.publish import ledgers
from tests.repos import ADD, RUN_ADD, make_patch, make_repo, replaced

pytestmark = pytest.mark.no_gpu
COMMAND = [sys.executable, "main.py"]
IMPRECISE = ("x + y", "x + y + 1e-7")
METRIC = {"metric": r"cost ([\d.]+)", "metric_goal": "lower"}
PRICE = "needs `--policy fast --max-error 0.04`; on your own inputs the error is 0.012"


@pytest.fixture(autouse=True)
def imprecision_is_noted(monkeypatch):
    def rule(case):
        case.candidate.correctness = Correctness(probes=1, undefined_probes=0, oracles=[], worst_error=0.012)
        if b"1e-7" in case.edited["ops.py"]:
            case.candidate.needed_max_error = 0.04
        else:
            case.candidate.correct = True

    monkeypatch.setitem(gates.GATES, "correctness", rule)


def as_if_on_a_gpu(monkeypatch, request, proposer=None, pairs=()):
    """Finishes a run whose end-to-end figures are those that the workload prints."""

    def time_alone(case):
        case.candidate.alone = Interval(ratio=3, low=2.9, high=3.1, samples=8)

    monkeypatch.setitem(gates.GATES, "time_alone", time_alone)
    monkeypatch.setitem(gates.GATES, "mechanism", lambda _: None)
    monkeypatch.setattr(final_checks, "sanitize", lambda *_: None)
    with runs.begun(request, print, proposer) as graph_runner:
        nodes.profile(context := graph_runner.context)
        context.profile.device.ceilings = ledgers.profile().device.ceilings
        if pairs:
            nodes.receive(context)
            context.run.pairs = list(pairs)
        graph_runner.finish()
    return context.ledger


@pytest.fixture
def metric_repo(tmp_path):
    cost = "10 - 4 * ('1e-7' in text) - ('num_warps' in text) + os.getpid() % 7 / 1e4"
    main = f"{RUN_ADD}import ops, os\ntext = open(ops.__file__).read()\nprint('cost', {cost})\n"
    return make_repo(tmp_path / "repo", {"ops.py": ADD, "main.py": main})


def verifying(repo, flags):
    return runs.Request("verify", repo, COMMAND, flags, Path(make_patch(repo, "ops.py", *IMPRECISE)))


def test_offer_stays_out_of_the_patch_and_the_search_goes_on(add_repo):
    proposer = Scripted(("BLOCK=128", "BLOCK=256"), IMPRECISE, ("BLOCK=256", "BLOCK=512"))
    ledger = runs.start(runs.Request("optimize", add_repo, COMMAND, {}), print, proposer)
    assert [candidate.is_win for candidate in ledger.candidates()] == [True, False, True]
    assert "1e-7" not in ledger.patch.read_text()
    (offer,) = document(ledger)["offers"]
    flags = ["--policy", "fast", "--max-error", "0.04"]
    assert shlex.split(offer["command"]) == ["kernelhone", "verify", offer["patch"], *flags, "--", *COMMAND]
    told = render("verdict", candidate=ledger.candidate(2), earlier_wins=[])
    page = html.unescape(render_page("", [("", ledger)], []))
    for text in (render_summary(ledger, delivers=False), render_report(ledger), page, told):
        assert f"not timed; {PRICE}" in text and offer["command"] in text
    subprocess.run(["git", "apply", offer["patch"]], cwd=add_repo, check=True)
    assert (add_repo / "ops.py").read_text() == replaced(ADD, "BLOCK=128", "BLOCK=256", *IMPRECISE)


def test_verified_offer_has_its_end_to_end_figure_and_is_not_applied(metric_repo, monkeypatch):
    ledger = as_if_on_a_gpu(monkeypatch, verifying(metric_repo, METRIC), pairs=[(10, 6.001), (10, 5.999), (10, 6)])
    result = document(ledger)
    assert (result["verdict"], result["correct"], result["patch"]) == ("inconclusive", None, None)
    assert result["reason"].startswith("1.67× faster end to end (95%: 1.66") and result["reason"].endswith(PRICE)
    assert "--metric" in result["offer"]["command"]
    assert not runs.apply(ledger)


def test_slower_candidate_is_said_to_be_less_precise_too():
    correctness = Correctness(probes=1, undefined_probes=0, oracles=[], worst_error=0.012)
    candidate = ledgers.failure(1, "add", "slower")
    candidate.correct, candidate.correctness, candidate.needed_max_error = None, correctness, 0.04
    gates.settle(candidate, GateResult(verdict="rejected", gate="time_alone", reason="it is slower"))
    assert candidate.ruling.reason == f"it is slower; it is also less precise, and {PRICE}"


@pytest.mark.slow
def test_offer_that_fails_the_users_tests_is_withdrawn(add_repo):
    result = document(runs.start(verifying(add_repo, {"test": "sh -c '! grep 1e-7 ops.py'"}), print))
    assert (result["verdict"], result["correct"], result["offer"]) == ("rejected", False, None)


@pytest.mark.slow
def test_best_offer_is_timed_on_top_of_its_wins_and_apart_from_them(metric_repo, monkeypatch):
    proposer = Scripted(("BLOCK=128", "BLOCK=128, num_warps=2"), IMPRECISE)
    ledger = as_if_on_a_gpu(monkeypatch, runs.Request("optimize", metric_repo, COMMAND, METRIC), proposer)
    run, offer = ledger.run(), ledger.candidate(2).offer
    assert (run.verdict, run.end_to_end.speedup.ratio) == ("accepted", pytest.approx(10 / 9, abs=0.01))
    assert str(offer).startswith("2.00× faster end to end") and offer.built_on == [1]
