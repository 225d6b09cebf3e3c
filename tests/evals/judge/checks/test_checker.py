import pytest

from kernelhone.evals.judge.checks import memory
from kernelhone.evals.judge.stages import scope
from tests.harness import harness_for
from tests.repos import ADD, HEADER, RUN_ADD, replaced

SHARES = (
    HEADER
    + """

@triton.jit
def rest_kernel(x_ptr, y_ptr, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + at)
    e = tl.exp(x - tl.max(x))
    share = e / tl.sum(e)
    tl.store(y_ptr + at, share * (x - tl.sum(share * x)))


def rest(x):
    y = x.new_empty(x.shape)
    rest_kernel[(len(x),)](x.contiguous(), y, N=x.shape[1])
    return y
"""
)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    ops = "import os\n" + replaced(ADD, "    return out", "    return out, str(os.getpid())")
    main = replaced(RUN_ADD, "y = add", "y, _ = add")
    main += "import shares\ntorch.manual_seed(0)\nshares.rest(torch.randn(8, 32, device=DEVICE))\n"
    files = {"ops.py": ops, "shares.py": SHARES, "main.py": main}
    with harness_for(tmp_path_factory.mktemp("checker"), files) as opened:
        yield opened


def test_baseline_that_differs_between_processes_is_named_with_what_differs(harness):
    result = harness.judge(harness.edited("ops.py", "x + y", "y + x")).ruling
    assert result.verdict == "inconclusive"
    assert "disagrees with itself in another process (output[1]: " in result.reason


def test_error_that_is_reported_is_that_of_the_workloads_own_call(harness, keep_probes):
    keep_probes(lambda probe: probe.values in ("large", "distant") and not probe.sizes)
    candidate = harness.judge(
        harness.edited("shares.py", "tl.exp(x - tl.max(x))", "tl.exp2((x - tl.max(x)) * 1.4426950408889634)")
    )
    assert candidate.correct and 0 < candidate.correctness.worst_error < 1e-5
    assert candidate.correctness.error_in_words == f"{candidate.correctness.worst_error:.2g}"


def test_results_with_the_same_bits_are_said_to_have_them(harness, keep_probes):
    keep_probes(lambda probe: False)
    candidate = harness.judge(harness.edited("shares.py", "    return y", "    return y.clone()"))
    assert candidate.correct and "the baseline's own bits" in candidate.correctness.error_in_words


def test_peak_memory_is_kept_even_where_it_grows_too_little_for_a_warning(harness):
    case = harness.case(harness.edited("shares.py", "    return y", "    return y.clone()"))
    assert (scope.rule(case), memory.rule(case), case.candidate.warnings) == (None, None, [])
    before, after = case.candidate.peak_bytes
    assert after > before >= 8 * 32 * 4
