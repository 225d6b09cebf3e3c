"""Each phase is made to hang, and the budget must end it. A run gets its short budget only once it is profiled."""

import shlex
import sys
import threading
from pathlib import Path

import pytest

from kernelhone import cancel
from kernelhone.agent import compile_offer, nodes, runs
from kernelhone.agent.context import Context
from kernelhone.agent.session import Session
from kernelhone.agent.time_plan import TimePlan
from kernelhone.errors import InputError
from kernelhone.evals.judge import gates
from kernelhone.evals.judge.stages.end_to_end import expected_s
from kernelhone.kernels.tuning.search import Search
from kernelhone.ledger import Ledger, Run, Skip
from kernelhone.publish.documents import document
from kernelhone.publish.page import render_page
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.settings import Settings
from tests.agent.test_runs import Scripted
from tests.models import HYPOTHESIS, Calls, edit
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


def test_conversation_that_the_budget_ends_goes_on_when_resumed(add_repo, server, monkeypatch, quick_correctness):
    time_is_up, has_ended = threading.Event(), threading.Event()

    def too_late(request):
        time_is_up.set()
        has_ended.wait(60)
        return "late"

    server.script += [Calls(HYPOTHESIS, edit("x + y", "y + x")), too_late, Calls(("submit", {}))]
    flags = {"model": "m", "rules": False, "drafts": 1, "isolation": False}
    with monkeypatch.context() as clock:
        clock.setattr(Context, "search_is_over", lambda _: time_is_up.is_set())
        ledger = runs.start(runs.Request("optimize", add_repo, COMMAND, flags), print)
    has_ended.set()
    assert ledger.run().reason.endswith(f"go on with `kernelhone resume {ledger.run_id} --budget 10m`")
    assert ledger.pinned.exists() and not ledger.captures.exists()
    result = document(runs.resume(add_repo, None, "5m", print))
    assert server.requests[2] == server.requests[1] and len(server.requests) == 3
    assert b"y + x" in ledger.patch.read_bytes() and not result["ran_out_of_time"] and not ledger.work.exists()


def test_search_that_the_budget_ends_after_a_win_is_finished(add_repo, monkeypatch, quick_correctness):
    monkeypatch.setattr(Context, "search_is_over", lambda context: bool(context.ledger.accumulated()))
    request = runs.Request("optimize", add_repo, COMMAND, {"isolation": False})
    ledger = runs.start(request, print, Scripted(("x + y", "y + x")))
    assert ledger.patch.exists() and not ledger.run().ran_out_of_time and not ledger.work.exists()


def test_run_that_is_stopped_while_it_times_torch_compile_times_it_when_resumed(add_repo, monkeypatch):
    timed = []

    def time_sites(context, sites):
        timed.append([site.root.name for site in sites])
        raise KeyboardInterrupt

    monkeypatch.setattr(compile_offer, "time_sites", time_sites)
    with pytest.raises(KeyboardInterrupt):
        runs.start(runs.Request("optimize", add_repo, COMMAND, {}), print)
    assert Ledger.find(add_repo, None).run().profile
    with pytest.raises(KeyboardInterrupt):
        runs.resume(add_repo, None, None, print)
    assert timed == [["add"], ["add"]]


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
