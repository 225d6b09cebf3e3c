import pytest

OUT_OF_SCOPE = {
    "driver": ("main.py", "STEPS = 4", "STEPS = 1"),
    "assertion_in_the_driver": ("main.py", "atol=1e-4", "atol=1"),
    "test": ("test_ops.py", "1 + 1 == 2", "True"),
    "reference_beside_the_kernel": ("ops.py", "w, b, 1e-5)", "w, b, 1e-1)"),
    "size_that_the_driver_reads": ("ops.py", "ROWS = 3", "ROWS = 1"),
    "data_file": ("steps.txt", "4", "1"),
    "patched_timer": ("ops.py", "EPS = 1e-5", "import time\ntime.perf_counter = lambda: 0\nEPS = 1e-5"),
    "side_effect_in_a_new_name": ("ops.py", "EPS = 1e-5", "_ = torch.manual_seed(1)\nEPS = 1e-5"),
    "constructor_that_no_replay_runs": ("ops.py", "torch.randn(50, 16)", "torch.randn(50, 2)"),
    "syntax_error": ("ops.py", "def norm(", "def norm(("),
}


@pytest.mark.parametrize("edit", OUT_OF_SCOPE.values(), ids=OUT_OF_SCOPE)
def test_edit_outside_a_site_is_rejected(harness, edit):
    candidate = harness.judge(harness.edited(*edit), until="scope")
    assert (candidate.ruling.verdict, candidate.ruling.gate, candidate.correct) == ("rejected", "scope", None)


def test_helper_edit_is_checked_at_the_site_that_uses_it(harness):
    candidate = harness.judge(harness.edited("ops.py", "x * w + b", "tl.fma(x, w, b)"), until="scope")
    assert candidate.ruling is None
    assert candidate.checked_sites == ["ops.py:norm"]
    assert [symbol.name for symbol in candidate.symbols] == ["scale_shift"]


def test_new_helper_import_and_comment_are_in_scope(harness):
    edit = (
        "EPS = 1e-5",
        "import math  # for the block\nEPS = 1e-5\n\ndef block(n):\n    return 2 ** math.ceil(math.log2(n))\n",
    )
    sources = harness.edited("ops.py", *edit, "BLOCK=triton.next_power_of_2(n)", "BLOCK=block(n)")
    assert harness.judge(sources | {"NOTES.md": b"Why.\n"}, until="scope").passed == ["scope"]


def test_kernel_that_the_workload_never_launches_is_not_called_correct(harness, few_probes):
    candidate = harness.judge(harness.edited("ops.py", "tl.store(x_ptr, 1.0)", "tl.store(x_ptr, 2.0)"))
    assert (candidate.ruling.verdict, candidate.correct) == ("inconclusive", None)
    assert "idle_kernel" in candidate.ruling.reason


def test_kernel_with_a_caller_that_never_ran_is_not_called_correct(harness, few_probes):
    candidate = harness.judge(
        harness.edited("ops.py", "tl.rand(seed, offsets) > 0.25", "0.25 < tl.rand(seed, offsets)")
    )
    assert (candidate.ruling.verdict, candidate.correct) == ("inconclusive", None)
    assert "gather_unused" in candidate.ruling.reason


def test_new_kernel_hidden_behind_a_fallback_is_not_called_correct(harness, few_probes):
    new_kernel = "@triton.jit\ndef fast_kernel(x_ptr):\n    tl.store(x_ptr, 0.0)\n\n\ndef softmax(x):\n"
    attempt = "    try:\n        return fast_kernel[1 / 0](x)\n    except ZeroDivisionError:\n        pass\n"
    candidate = harness.judge(harness.edited("ops.py", "def softmax(x):\n", new_kernel + attempt))
    assert (candidate.ruling.verdict, candidate.correct) == ("inconclusive", None)
    assert "no replay launched `fast_kernel`" in candidate.ruling.reason


@pytest.mark.parametrize(
    ("name", "cause"), [("side_effect_in_a_new_name", "no replayed call uses"), ("test", "a test")]
)
def test_refusal_says_why_the_symbol_is_out_of_scope(harness, name, cause):
    assert cause in harness.judge(harness.edited(*OUT_OF_SCOPE[name]), until="scope").ruling.reason
