import contextlib

import pytest

from kernelhone.evals.judge import gates
from kernelhone.records import Condition, Effect, GateResult, Record
from kernelhone.sandbox.process.processes import Limits
from tests.conftest import has_gpu
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD

EIGHT_WARPS = ("BLOCK=triton.next_power_of_2(x.shape[1]))", "BLOCK=triton.next_power_of_2(x.shape[1]), num_warps=8)")
# A CUDA context takes much of the host's memory too.
MEMORY_LIMIT_GB = 4 if has_gpu() else 1
pytestmark = pytest.mark.usefixtures("few_probes")
ACCEPTED = GateResult(verdict="accepted", gate="end_to_end", reason="")


def record(**fields):
    texts = ("observed_mapping", "evidence_scope", "bad_relation", "changed_relation", "new_cost", "guard_and_fallback")
    lists = (
        "assumptions",
        "preconditions",
        "preserved_invariants",
        "degrees_of_freedom",
        "predicted_evidence",
        "verification",
    )
    effect = Effect(metric="device_time", ratio=None, scope="")
    falsifier = Condition(metric="spill_bytes", relation=">", value=0)
    return Record(
        **dict.fromkeys(texts, "")
        | {name: [] for name in lists}
        | {"predicted_effect": effect, "falsifier": falsifier}
        | fields
    )


def test_record_has_its_fifteen_fields():
    assert len(record().model_dump()) == 15


def test_falsifier_that_holds_ends_the_candidate_before_it_runs(harness):
    falsifier = Condition(metric="num_warps", relation=">", value=1, of_baseline=True)
    candidate = harness.judge(harness.edited("ops.py", *EIGHT_WARPS), record=record(falsifier=falsifier))
    assert (candidate.ruling.gate, candidate.record.status, candidate.correctness) == ("falsifier", "rejected", None)
    assert "4 → 8" in candidate.ruling.reason


def test_invariant_of_the_record_selects_a_stricter_check(harness):
    exp2 = harness.edited("ops.py", "tl.exp(x - tl.max(x))", "tl.exp2((x - tl.max(x) + 1) * 1.4426950408889634)")
    assert harness.judge(exp2, record=record()).correct is True
    assert harness.judge(exp2, record=record(preserved_invariants=["same_bits"])).correct is False


@pytest.mark.no_gpu
@pytest.mark.parametrize(("warps", "status"), [(8, "supported"), (2, "weakened")])
def test_win_is_supported_only_by_its_predicted_mechanism(harness, warps, status):
    prediction = Condition(metric="num_warps", relation="==", value=warps)
    candidate = harness.judge(
        harness.edited("ops.py", *EIGHT_WARPS), "mechanism", record(predicted_evidence=[prediction])
    )
    gates.settle(candidate, ACCEPTED)
    assert candidate.record.status == status
    assert candidate.record.predicted_evidence == [prediction]
    assert "num_warps 4 → 8" in candidate.observed[0]


@pytest.mark.no_gpu
def test_moved_comment_changes_no_generated_code(harness):
    commented = harness.edited("ops.py", "    e = tl.exp", "    # Shifted, so that nothing overflows.\n    e = tl.exp")
    assert harness.judge(commented, "mechanism").observed == []


@pytest.fixture(scope="module")
def strict_harness(tmp_path_factory):
    files = {"ops.py": ADD, "main.py": RUN_ADD}
    limits = {"worker_timeout": 20, "memory_limit_gb": MEMORY_LIMIT_GB}
    with harness_for(tmp_path_factory.mktemp("strict"), files, **limits) as opened:
        yield opened


@contextlib.contextmanager
def quick_clock_if(is_wanted):
    """Makes the time limit run out twenty times sooner, for a candidate that would never finish."""
    enforce = Limits.enforce
    with pytest.MonkeyPatch.context() as patch:
        if is_wanted:
            patch.setattr(Limits, "enforce", lambda limits, pid, elapsed_s: enforce(limits, pid, 20 * elapsed_s))
        yield


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("__import__('ctypes').string_at(0)", "Segmentation fault"),
        ("__import__('os')._exit(0)", "died"),
        ("__import__('time').sleep(600)", "time limit of 20 s"),
        (
            f"hoard = b'x' * ({MEMORY_LIMIT_GB} << 30); __import__('time').sleep(600)",
            f"memory limit of {MEMORY_LIMIT_GB} GB",
        ),
        ("__import__('os').kill(__import__('os').getpid(), 9)", "died"),
        pytest.param("x[torch.tensor([1 << 20], device=x.device)]", "device-side assert", marks=pytest.mark.gpu),
    ],
    ids=["crash", "exit", "hang", "memory", "killed", "sticky_cuda_error"],
)
def test_lost_worker_costs_one_candidate(strict_harness, statement, cause):
    with quick_clock_if("time limit" in cause):
        lost = strict_harness.judge(
            strict_harness.edited("ops.py", "    return out", f"    {statement}\n    return out")
        )
    assert lost.ruling.verdict == "rejected"
    assert cause in lost.ruling.reason
    assert strict_harness.judge(strict_harness.edited("ops.py", "x + y", "y + x")).correct is True


@pytest.mark.parametrize(
    ("edit", "verdict", "cause"),
    [
        (("out_ptr + offsets, x", "out_ptr + offsets + (1 << 45), x"), "rejected", "fails"),
        (
            ("    tl.store", "    for _ in tl.static_range(1 << 30):\n        x += y\n    tl.store"),
            "rejected",
            "time limit",
        ),
        (("    return out", "    x.new_ones(1 << 50)\n    return out"), "inconclusive", "memory"),
    ],
    ids=["illegal_access", "endless_compilation", "out_of_memory"],
)
def test_kernel_that_cannot_finish_costs_one_candidate(strict_harness, edit, verdict, cause):
    with quick_clock_if("time limit" in cause):
        lost = strict_harness.judge(strict_harness.edited("ops.py", *edit))
    assert (lost.ruling.verdict, cause in lost.ruling.reason) == (verdict, True)
    assert strict_harness.judge(strict_harness.edited("ops.py", "x + y", "y + x")).correct is True


@pytest.mark.no_gpu
def test_predictions_are_read_from_machine_code_and_memory_and_the_rest_is_said_to_be_unchecked(harness):
    predictions = [
        Condition(metric="sass_instructions", relation=">", value=20),
        Condition(metric="peak_bytes", relation=">", value=1 << 25),
        Condition(metric="sass_matrix_instructions", relation=">", value=0),
        Condition(metric="dram_bytes", relation="<", value=1, of_baseline=True),
    ]
    wasteful = ("    return probabilities", "    spare = x.new_empty(1 << 24)\n    return probabilities")
    candidate = harness.judge(
        harness.edited("ops.py", *EIGHT_WARPS, *wasteful), "mechanism", record(predicted_evidence=predictions)
    )
    assert candidate.refuted_predictions == ["sass_matrix_instructions > 0 (0 → 0)"]
    assert [note.partition(":")[0] for note in candidate.unchecked] == [
        "hardware counters",
        "its prediction `dram_bytes < baseline`",
    ]
    assert "64 MB more memory" in candidate.warnings[0]
