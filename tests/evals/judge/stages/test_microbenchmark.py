import pytest

from kernelhone import cancel
from kernelhone.evals.judge.checks.same_work import runs_the_same
from kernelhone.evals.judge.stages import microbenchmark, scope
from kernelhone.evals.judge.stages.microbenchmark import TURNS, time_other_shapes, wins_where_it_differs
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.interleaved_timing import TimedVariant
from tests.harness import harness_for
from tests.publish import ledgers
from tests.repos import ADD, RUN_ADD

LAUNCH = "    add_kernel[(triton.cdiv(n, 128),)](x, y, out, n, BLOCK=128)\n"
GUARDED = """    if n >= 512:
        add_kernel[(triton.cdiv(n, 128),)](x, y, out, n, BLOCK=128, num_warps=2)
        return out
    if n < 100:
        x = x.clone()
"""


def case_of(harness, launch):
    case = harness.case(harness.edited("ops.py", LAUNCH, launch))
    scope.rule(case)
    return case


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"ops.py": ADD, "main.py": f"{RUN_ADD}add(x[:256], x[:256])\n"}
    with harness_for(tmp_path_factory.mktemp("microbenchmark"), files) as opened:
        yield opened


def test_only_a_call_that_the_guard_leaves_alone_runs_the_same(harness):
    case = case_of(harness, GUARDED + LAUNCH)
    probes = [Probe(capture=harness.site("add").captures[0].id, sizes={512: size}) for size in (1024, 256, 64)]
    assert [runs_the_same(case, probe) for probe in probes] == [False, True, False]


def test_large_gain_on_a_light_call_counts_only_if_it_is_the_change_and_the_heavy_call_is_untouched(harness):
    captures = {capture.tensors[0].shape[0]: capture.id for capture in harness.site("add").captures}

    def wins(launch, times_us):
        timed = {
            captures[size]: (1, [TimedVariant(None, device_us=[us] * TURNS, host_us=[1] * TURNS) for us in pair])
            for size, pair in times_us.items()
        }
        return wins_where_it_differs(case_of(harness, launch), timed)

    assert wins(GUARDED + LAUNCH, {512: (10, 5), 256: (1000, 1004)})
    assert not wins(GUARDED + LAUNCH, {512: (10, 9.5), 256: (1000, 1000)})
    assert not wins(GUARDED + LAUNCH, {512: (1000, 1000), 256: (10, 5)})
    assert not wins(LAUNCH.replace("128)\n", "128, num_warps=2)\n"), {512: (10, 5), 256: (1000, 1004)})


def test_steady_difference_between_two_processes_is_no_gain_where_the_old_code_runs(harness, monkeypatch):
    def time_with_a_faster_second_process(_call, variants, *_):
        for variant, time_us in zip(variants, (25.2, 24.1), strict=True):
            variant.device_us = [time_us + turn / 100 for turn in range(TURNS)]
            variant.host_us = [1] * TURNS

    monkeypatch.setattr(microbenchmark, "time_interleaved", time_with_a_faster_second_process)
    case = case_of(harness, GUARDED + LAUNCH)
    assert time_other_shapes(case) is None
    assert all(timing.speedup.low > 1 for timing in case.candidate.timings)
    marks = {size: timing.is_unchanged for timing in case.candidate.timings for size in timing.probe.sizes.values()}
    assert marks == {size: 100 <= size < 512 for size in marks}
    assert set(marks.values()) == {True, False}


def test_other_shapes_that_there_is_no_time_for_are_listed_for_a_diff(harness):
    case = case_of(harness, GUARDED + LAUNCH)
    with cancel.within(1000, optional_s=0):
        assert time_other_shapes(case) is None
    assert [line.startswith("its speed on") for line in case.candidate.unchecked] == [True]


@pytest.mark.parametrize("owner", ["a rewrite", "a batch"])
def test_guard_is_not_passed_without_its_other_shapes(harness, owner):
    case = case_of(harness, GUARDED + LAUNCH)
    case.candidate.record, case.in_batch = (ledgers.record(), False) if owner == "a rewrite" else (None, True)
    # The time for optional work is over, and the check goes on to its first timing all the same.
    with cancel.within(1000, optional_s=0), pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(microbenchmark, "time_interleaved", lambda *_: 1 / 0)
        time_other_shapes(case)


def test_shape_that_runs_the_old_code_is_known_as_such_though_time_runs_out_in_its_group(harness, monkeypatch):
    def time_one_shape(_call, variants, *_):
        if case.candidate.timings:
            raise cancel.OutOfTime
        for variant, time_us in zip(variants, (100, 104), strict=True):
            variant.device_us, variant.host_us = [time_us + turn / 100 for turn in range(TURNS)], [1] * TURNS

    monkeypatch.setattr(microbenchmark, "time_interleaved", time_one_shape)
    case = case_of(harness, "    if n == 512:\n        x = x.clone()\n" + LAUNCH)
    assert time_other_shapes(case) is None
    assert [timing.is_unchanged for timing in case.candidate.timings] == [True]
    assert "operations are unchanged" in case.candidate.warnings[0]


@pytest.mark.parametrize(("new_host_us", "ratio"), [(60, 1), (50, 1.2), (10, 1.5)])
def test_host_bound_call_costs_the_longer_of_its_two_times_and_not_their_sum(harness, monkeypatch, new_host_us, ratio):
    def time_without_a_lead(_call, variants, *_, has_lead):
        # The baseline does the host's work before its launch, and the candidate does it afterwards.
        for variant, device_us, host_us in zip(variants, (100, 40), (60, new_host_us), strict=True):
            variant.device_us, variant.host_us = [device_us] * TURNS, [host_us] * TURNS

    monkeypatch.setattr(microbenchmark, "time_interleaved", time_without_a_lead)
    led = [TimedVariant(None, device_us=[40] * TURNS)] * 2
    timed = {capture.id: (1, led) for capture in harness.site("add").captures}
    case = case_of(harness, GUARDED + LAUNCH)
    assert microbenchmark._with_the_host(case, timed).ratio == pytest.approx(ratio)
