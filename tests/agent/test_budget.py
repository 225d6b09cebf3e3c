"""Each phase is made to hang, and the budget must end it. A run gets its short budget only once it is profiled."""

import shlex
import sys
from pathlib import Path

import pytest

from kernelhone import cancel
from kernelhone.agent import nodes, runs
from kernelhone.agent.session import Session
from kernelhone.agent.time_plan import TimePlan
from kernelhone.errors import InputError
from kernelhone.evals.judge import gates
from kernelhone.evals.judge.stages.end_to_end import expected_s
from kernelhone.kernels.tuning.search import Search
from kernelhone.ledger import Run, Skip
from kernelhone.publish.documents import document
from kernelhone.publish.page import render_page
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.settings import Settings
from tests.publish import ledgers
from tests.repos import make_patch, write

pytestmark = pytest.mark.no_gpu
COMMAND = [sys.executable, "main.py"]
HANG = "import time; time.sleep(600)"


def finished_within(time_s, request, proposer=None):
    with runs.begun(request, print, proposer) as graph_runner:
        nodes.profile(graph_runner.context)
        graph_runner.context.grant(time_s)
        graph_runner.finish()
    return graph_runner.context.ledger


def verifying(repo, *edit, **flags):
    return runs.Request("verify", repo, COMMAND, flags, Path(make_patch(repo, "ops.py", *edit)))


@pytest.fixture
def quick_correctness(monkeypatch):
    def passes(case):
        case.candidate.correct = True

    monkeypatch.setitem(gates.GATES, "correctness", passes)


def test_budget_too_small_for_profiling_names_the_cause_and_can_be_resumed(add_repo, quick_correctness):
    ledger = runs.start(verifying(add_repo, "x + y", "y + x", budget="0.01s"), print)
    result = document(ledger)
    assert (result["verdict"], result["correct"], result["ran_out_of_time"]) == ("inconclusive", None, True)
    assert result["unchecked"] == ["every gate: the budget ran out"]
    for text in (render_report(ledger), render_page("", [("", ledger)], [])):
        assert "while the workload was being profiled" in text
        assert f"kernelhone resume {ledger.run_id} --budget" in text
    assert document(runs.resume(add_repo, None, None, print)) == result
    result = document(runs.resume(add_repo, None, "5m", print))
    assert (result["verdict"], result["correct"], result["ran_out_of_time"]) == ("unmeasured", True, False)
    assert not any("budget" in line for line in result["unchecked"])
    assert not ledger.work.exists()


def test_outside_agent_is_told_of_a_workload_that_outlasts_the_budget(add_repo):
    write(add_repo, {"main.py": HANG})
    with pytest.raises(InputError, match="budget ran out while the workload was being profiled"):
        Session(runs.Request("optimize", add_repo, COMMAND, {"budget": 0.5}), print)


def test_hanging_candidate_is_not_blamed_when_the_budget_ends_its_check(add_repo):
    request = verifying(add_repo, "    n = x.numel()", "    while x.numel():\n        pass\n    n = x.numel()")
    result = document(ledger := finished_within(1, request))
    assert (result["verdict"], result["gate"], result["correct"]) == ("inconclusive", "correctness", None)
    assert "Not checked: the gate `mechanism`: the budget ran out." in render_summary(ledger)


def test_hanging_tests_are_left_unchecked_until_the_run_is_resumed(add_repo, tmp_path, quick_correctness):
    test = shlex.join(["sh", "-c", f"test -e {tmp_path}/go || sleep 600"])
    ledger = finished_within(1, verifying(add_repo, "x + y", "y + x", test=test, isolation=False))
    result = document(ledger)
    assert (result["verdict"], result["correct"], result["patch"]) == ("inconclusive", None, None)
    assert test in result["reason"]
    (tmp_path / "go").touch()
    result = document(runs.resume(add_repo, None, "5m", print))
    assert (result["verdict"], result["correct"]) == ("unmeasured", True)


def test_budget_ends_a_proposer_that_waits_for_a_process(add_repo):
    class Waits:
        def propose(self, context):
            context.tester.run_script("hang.py", {"hang.py": HANG.encode()})
            return Skip(site=context.site_view.site.id, why="it ended by itself")

    run = finished_within(1, runs.Request("optimize", add_repo, COMMAND, {}), Waits()).run()
    assert (run.verdict, run.reason.partition(";")[0]) == ("unmeasured", "the budget ran out before a change was found")


def test_search_leaves_a_win_the_time_for_its_pairs_unless_an_outside_agent_drives_it():
    run = Run(id="", kind="optimize", command=COMMAND, cwd=".", settings=Settings(), profile=ledgers.profile())
    run.profile.wall_s = 60
    left_s, wins = expected_s(run.profile, 6), [ledgers.win(1, "add", "a win")]
    assert TimePlan(run, wins, left_s, left_s).search_is_over
    assert not TimePlan(run, [], left_s, left_s).search_is_over
    assert not TimePlan(run.model_copy(update={"receives": True}), wins, left_s, left_s).search_is_over


def test_round_of_tuning_that_is_cut_short_leaves_the_earlier_rounds():
    class Blocks:
        def __init__(self):
            self.search_space, self.seeds, self.current = {"BLOCK": [64, 128]}, [{"BLOCK": 64}], {}

        def fits_registers(self, _):
            return True

    def evaluate(variants):
        (variant,) = variants
        variant.times_us["call"] = (10, 640 / variant.config["BLOCK"] - 1)
        if variant.config["BLOCK"] == 128:
            raise cancel.OutOfTime

    search = Search(evaluate, lambda: False)
    assert [variant.config for variant in search.run([Blocks()])] == [{"BLOCK": 64}]
