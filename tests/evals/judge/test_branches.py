import pytest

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
