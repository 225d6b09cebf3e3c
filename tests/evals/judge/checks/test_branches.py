import textwrap

import pytest

from tests.harness import harness_for
from tests.repos import ADD, HEADER, replaced

RETURN = "    return probabilities"


@pytest.fixture(autouse=True)
def probes_that_compile_other_code(keep_probes):
    keep_probes(lambda probe: probe.widened or 1 in probe.sizes.values())


def judged(harness, statement):
    return harness.judge(harness.edited("ops.py", RETURN, f"    {statement}\n{RETURN}"))


@pytest.mark.parametrize(
    "statement",
    [
        "if len(x) > 1 << 40: return probabilities * 2",
        "probabilities = probabilities * 2 if x.dtype == torch.int8 else probabilities",
    ],
)
def test_new_code_that_no_probe_reaches_is_not_called_correct(harness, statement):
    candidate = judged(harness, statement)
    assert (candidate.correct, candidate.ruling.verdict) == (None, "inconclusive")
    assert "no probe reached the branch at ops.py:" in candidate.ruling.reason


@pytest.mark.parametrize(("bound", "correct"), [(0, True), (1 << 40, None)])
def test_branch_of_a_cached_function_counts_where_a_probe_used_its_result(harness, bound, correct):
    cached = f"@functools.cache\ndef _scale(rows):\n    scale = 2 - 1\n    if rows > {bound}:\n        scale = 1\n    return scale\n"
    sources = harness.edited("ops.py", RETURN, f"    probabilities *= _scale(len(x))\n{RETURN}")
    sources["ops.py"] = b"import functools\n" + sources["ops.py"] + f"\n\n{cached}".encode()
    assert harness.judge(sources).correct is correct


def test_dead_branch_of_a_kernel_is_not_called_correct(harness):
    candidate = harness.judge(
        harness.edited("ops.py", "    e = tl.exp", "    if BLOCK < 0:\n        x = x * 2\n    e = tl.exp")
    )
    assert (candidate.correct, "`BLOCK < 0`" in candidate.ruling.reason) == (None, True)


EXPONENTIAL, AFFINE = "    e = tl.exp", "    return x * w + b"
NEVER_COMPILED = {
    "dtype_of_a_pointer": (EXPONENTIAL, "if x_ptr.dtype.element_ty == tl.int8:\n        x = x * 2"),
    "dtype_of_a_value": (EXPONENTIAL, "x = x * 2 if x.dtype.is_int() else x"),
    "constant_that_the_kernel_computes": (EXPONENTIAL, "HALF: tl.constexpr = BLOCK // 2\n    if HALF < 0:\n        x = -x"),
    "in_a_helper": (AFFINE, "if x.dtype == tl.float64:\n        x = x * 2"),
    "after_a_helper_has_returned": (AFFINE, "if x.dtype == tl.float32:\n        return b + x * w\n    x = x * 2"),
}  # fmt: skip


@pytest.mark.parametrize(("anchor", "added"), NEVER_COMPILED.values(), ids=NEVER_COMPILED)
def test_branch_that_the_compiler_leaves_out_of_every_probe_is_not_called_correct(harness, anchor, added):
    candidate = harness.judge(harness.edited("ops.py", anchor, f"    {added}\n{anchor}"))
    assert (candidate.correct, candidate.ruling.verdict) == (None, "inconclusive")
    assert "no probe reached the branch at ops.py:" in candidate.ruling.reason


COMPILED = {
    "dtype_of_the_workload": (EXPONENTIAL, "if x.dtype.is_floating():\n        x = x + 0"),
    "helper_at_another_size": (AFFINE, "if x.shape[0] == 1:\n        x = x + 0"),
    "each_iteration_of_an_unrolled_loop": (AFFINE, "for i in tl.static_range(2):\n        x = x + 0 if i else x * 1"),
    "value_that_a_helper_computes": (AFFINE, "if tl.sum(x * x) >= 0:\n        x = x + 0"),
}


@pytest.mark.parametrize(("anchor", "added"), COMPILED.values(), ids=COMPILED)
def test_branch_that_is_compiled_for_some_probe_counts_as_reached(harness, anchor, added):
    candidate = harness.judge(harness.edited("ops.py", anchor, f"    {added}\n{anchor}"))
    assert (candidate.correct, candidate.unchecked) == (True, [])


def test_fault_behind_a_guard_is_reached(harness):
    assert "as 97" in judged(harness, "if len(x) == 97: return probabilities * 2").ruling.reason


@pytest.mark.no_gpu
def test_branch_for_a_gpu_is_noted_and_leaves_the_rest_correct(harness):
    candidate = judged(harness, "if x.is_cuda: probabilities = probabilities + 0")
    assert candidate.correct is True
    assert "`x.is_cuda`" in candidate.unchecked[0]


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


COUNTED = (
    HEADER
    + """

@triton.jit
def count_kernel(x_ptr, count_ptr, BLOCK: tl.constexpr):
    tl.store(count_ptr, 1 + tl.sum((tl.load(x_ptr + tl.arange(0, BLOCK)) > 0).to(tl.int32)))


@triton.jit
def fill_kernel(y_ptr, count):
    tl.store(y_ptr, count)


def counted(x):
    count, y = x.new_empty(1, dtype=torch.int32), x.new_zeros(1)
    count_kernel[(1,)](x, count, BLOCK=16)
    if count.item():
        fill_kernel[(1,)](y, count.item() + 1)
    return y
"""
)
TUNER = '@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256)], key=[])\n'
TUNED = replaced(ADD, "@triton.jit", f"{TUNER}@triton.jit", ", BLOCK=128", "")
KERNEL = ADD[ADD.index("@triton.jit") : ADD.index("def add(")]
FACTORY = f"def make():\n{textwrap.indent(KERNEL, '    ')}    return add_kernel\n\n\nadd_kernel = make()\n\n\n"
MAIN = """\
import torch
import counted, nested, paired, tuned

with torch.device(paired.DEVICE):
    paired.pair_into(torch.randn(3, 64), torch.zeros(3, 32))
    counted.counted(torch.randn(16))
    x, y = torch.randn(256), torch.randn(256)
tuned.add(x, y)
nested.add(x, y)
"""


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """A harness with one unusual kernel in each file."""
    files = {"paired.py": PAIRED, "counted.py": COUNTED, "tuned.py": TUNED, "nested.py": replaced(ADD, KERNEL, FACTORY)}
    with harness_for(tmp_path_factory.mktemp("unusual"), files | {"main.py": MAIN}) as opened:
        yield opened


def test_fault_past_the_baselines_own_threshold_is_reached_with_its_tied_size(unusual):
    assert unusual.judge(unusual.edited("paired.py", "        cols += BLOCK\n", "")).correct is False


def test_branch_of_a_launch_that_depends_on_another_kernels_result_counts_as_reached(unusual):
    store = "    tl.store(y_ptr, count)"
    edited = unusual.edited("counted.py", store, f"    if count.dtype.is_int():\n        count += 0\n{store}")
    assert unusual.judge(edited).correct is True


@pytest.mark.parametrize(("elements", "correct"), [(128, True), (256, True), (512, None)])
def test_branch_that_only_a_configuration_which_is_not_chosen_compiles_counts_as_reached(unusual, elements, correct):
    store = "    tl.store("
    edited = unusual.edited("tuned.py", store, f"    if x.shape[0] == {elements}:\n        x += 0\n{store}")
    assert unusual.judge(edited).correct is correct


@pytest.mark.parametrize(("test", "correct"), [("is_floating", True), ("is_int", None)])
def test_dead_branch_of_a_kernel_inside_a_function_is_not_called_correct(unusual, test, correct):
    store = "        tl.store("
    edited = unusual.edited("nested.py", store, f"        if x.dtype.{test}():\n            x += 0\n{store}")
    assert unusual.judge(edited).correct is correct


def test_unreached_second_arm_is_named_by_the_test_that_must_fail(harness):
    candidate = judged(harness, "probabilities = probabilities if x.dtype != torch.int8 else probabilities * 2")
    assert "unless `x.dtype != torch.int8`" in candidate.ruling.reason
