"""The gate's bookkeeping, on real processes. Figures come from what a script prints, so no test depends on speed."""

import pytest

from kernelhone import cancel
from kernelhone.evals.judge.stages.end_to_end import Confirmation, NoSampleError, read_pair
from kernelhone.sandbox.protocol import TimedRun, Turn
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD

MAIN = RUN_ADD + "import ops, os\nprint(f'cost {ops.COST + os.getpid() % 7 / 1000} ms')\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"ops.py": ADD + "\n\nCOST = 10\n", "main.py": MAIN}
    with harness_for(tmp_path_factory.mktemp("metric"), files, metric=r"cost ([\d.]+)", metric_goal="lower") as opened:
        yield opened


def confirm(harness, sources, pairs, goal="lower"):
    """One live pair, after those that an interrupted run had saved."""
    run = harness.run.model_copy(
        update={"pairs": pairs, "settings": harness.run.settings.model_copy(update={"metric_goal": goal})}
    )
    gate = Confirmation(harness.executor, harness.workspaces.base, run, harness.profile, sources)
    return gate.rule(lambda: 0, lambda: None, lambda _: None), run


def test_better_figure_is_accepted(harness):
    result, run = confirm(harness, harness.edited("ops.py", "COST = 10", "COST = 8"), [(10, 8.01), (10, 7.99), (10, 8)])
    assert result.verdict == "accepted"
    assert run.pairs[3] == pytest.approx((10, 8), abs=0.01)
    assert run.end_to_end.speedup.ratio == pytest.approx(1.25, abs=0.01)


def test_lower_figure_is_rejected_where_higher_is_better(harness):
    result, _ = confirm(
        harness, harness.edited("ops.py", "COST = 10", "COST = 8"), [(8.01, 10), (7.99, 10), (8, 10)], "higher"
    )
    assert (result.verdict, result.gate) == ("rejected", "end_to_end")


def test_gain_inside_the_noise_is_inconclusive(harness):
    assert confirm(harness, {}, [(10, 9), (10, 10.5), (10, 9.5)])[0].verdict == "inconclusive"


def test_candidate_that_fails_the_workloads_own_check_is_rejected(harness):
    result, _ = confirm(harness, harness.edited("ops.py", "x + y", "x - y"), [])
    assert result.verdict == "rejected"
    assert "AssertionError" in result.reason


def test_first_look_that_cannot_fit_is_not_started(harness, monkeypatch):
    monkeypatch.setattr(harness.profile, "wall_s", 1000)
    with cancel.within(100), pytest.raises(cancel.OutOfTime):
        confirm(harness, harness.edited("ops.py", "x + y", "x - y"), [])


def test_deadline_in_a_later_look_leaves_the_earlier_looks_result(harness):
    run = harness.run.model_copy(update={"pairs": [(10, 9), (10, 9.9), (10, 9.2), (10, 9.6)]})
    hanging = harness.edited("ops.py", "COST = 10", "import time\ntime.sleep(600)")
    gate = Confirmation(harness.executor, harness.workspaces.base, run, harness.profile, hanging)
    with cancel.within(0.3):
        result = gate.rule(lambda: 1000, lambda: None, lambda _: None)
    assert (result.verdict, run.end_to_end.speedup.samples, gate.ran_out_of_time) == ("inconclusive", 4, True)


def timed(*turns):
    fields = ("kind", "steps", "elapsed_s", "compile_s", "call_s")
    return TimedRun(turns=[Turn(**dict(zip(fields, turn, strict=False))) for turn in turns], output="", failure="")


def test_start_up_and_warm_up_are_left_out():
    baseline = timed(("arrived", 0, 50, 0), ("step", 2, 9, 5), ("step", 12, 3, 1), ("left", 12, 7, 0))
    candidate = timed(("arrived", 0, 5, 0), ("step", 2, 1, 0), ("step", 12, 2, 1), ("left", 12, 1, 0))
    assert read_pair("steps", baseline, candidate) == (0.2, 0.1)
    assert read_pair("steps", baseline, candidate, counts_compilation=True) == (0.3, 0.2)


def test_recompiling_counts_against_the_candidate():
    baseline = timed(("step", 2, 9, 5), ("step", 12, 2, 0))
    assert read_pair("steps", baseline, timed(("step", 2, 9, 5), ("step", 12, 5, 4))) == (0.2, 0.5)


def test_candidate_that_skips_a_benchmark_gives_no_sample():
    call = ("calls", 0, 1, 0, 1e-4)
    with pytest.raises(NoSampleError):
        read_pair("calls", timed(call, call), timed(call))
