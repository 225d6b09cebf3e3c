import pytest

from tests.court import court_for
from tests.repos import HEADER

RETURN = "    return probabilities"


def judged(court, statement):
    return court.judge(court.edited("ops.py", RETURN, f"    {statement}\n{RETURN}"))


@pytest.mark.parametrize(
    "statement",
    [
        "if len(x) > 1 << 40: return probabilities * 2",
        "probabilities = probabilities * 2 if x.dtype == torch.int8 else probabilities",
    ],
)
def test_new_code_that_no_probe_reaches_is_not_called_correct(court, statement):
    candidate = judged(court, statement)
    assert (candidate.correct, candidate.ruling.verdict) == (None, "inconclusive")
    assert "no probe reached the branch at ops.py:" in candidate.ruling.reason


def test_dead_branch_of_a_kernel_is_not_called_correct(court):
    candidate = court.judge(
        court.edited("ops.py", "    e = tl.exp", "    if BLOCK < 0:\n        x = x * 2\n    e = tl.exp")
    )
    assert (candidate.correct, "`BLOCK < 0`" in candidate.ruling.reason) == (None, True)


def test_fault_behind_a_guard_is_reached(court):
    assert "as 97" in judged(court, "if len(x) == 97: return probabilities * 2").ruling.reason


@pytest.mark.no_gpu
def test_branch_for_a_gpu_is_noted_and_leaves_the_rest_correct(court):
    candidate = judged(court, "if x.is_cuda: probabilities = probabilities + 0")
    assert candidate.correct is True
    assert "`x.is_cuda`" in candidate.unchecked[0]


def test_width_made_constexpr_is_only_a_warning_where_it_never_varies(court):
    candidate = court.judge(court.edited("ops.py", "y_ptr, n, BLOCK", "y_ptr, n: tl.constexpr, BLOCK"))
    assert candidate.correct is True
    assert "compiles or tunes anew" in candidate.warnings[0]


PAIRED = (
    HEADER
    + """

@triton.jit
def pair_kernel(x_ptr, y_ptr, d, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    for _ in range(0, d, BLOCK):
        left = x_ptr + row * 2 * d + cols
        tl.store(y_ptr + row * d + cols, tl.load(left, mask=cols < d) * tl.load(left + d, mask=cols < d), mask=cols < d)
        cols += BLOCK


def pair_into(x, y):
    d = x.shape[1] // 2
    pair_kernel[(len(x),)](x, y, d, BLOCK=min(512, triton.next_power_of_2(d)))
"""
)


def test_fault_past_the_baselines_own_threshold_is_reached_with_its_tied_size(tmp_path):
    main = "import torch, ops\nops.pair_into(torch.randn(3, 64, device=ops.DEVICE), torch.zeros(3, 32, device=ops.DEVICE))\n"
    with court_for(tmp_path, {"ops.py": PAIRED, "main.py": main}) as paired:
        assert paired.judge(paired.edited("ops.py", "        cols += BLOCK\n", "")).correct is False
