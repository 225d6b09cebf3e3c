"""Each faulty edit here is right on the workload's calls, and wrong on another input that the site is meant to take."""

import sys

import pytest

from kernelhone.errors import InputError
from kernelhone.evals.judge.checks.shrink import read_probe
from kernelhone.kernels.scratch.scratch_repo import find_sample
from tests.harness import harness_for
from tests.repos import answer, kernelhone, make_repo

OPS = """
import torch
import triton
import triton.language as tl


@triton.jit
def write_kernel(x_ptr, slots_ptr, cache_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * width + at, mask=at < width)
    tl.store(cache_ptr + slot * width + at, x, mask=(at < width) & (slot >= 0))


def write(x, slots, cache):
    write_kernel[(len(x),)](x, slots, cache, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))


@triton.jit
def pool_kernel(x_ptr, offsets_ptr, bias_ptr, out_ptr, HAS_BIAS: tl.constexpr, MEAN: tl.constexpr):
    segment = tl.program_id(0)
    start, end = tl.load(offsets_ptr + segment), tl.load(offsets_ptr + segment + 1)
    total = 0.0
    for at in range(start, end):
        total += tl.load(x_ptr + at)
    if MEAN:
        total = total / tl.maximum(end - start, 1)
    if HAS_BIAS:
        total = total + tl.load(bias_ptr + segment)
    tl.store(out_ptr + segment, total)


def pool(x, offsets, bias=None, mode="mean"):
    assert mode in ("mean", "sum")
    out = x.new_empty(len(offsets) - 1)
    pool_kernel[(len(out),)](x, offsets, bias, out, bias is not None, mode == "mean")
    return out


@triton.jit
def times_kernel(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(a_ptr + at, mask=at < n) * tl.load(b_ptr + at, mask=at < n), mask=at < n)


def times(a, b, out):
    times_kernel[(1,)](a.contiguous(), b.contiguous(), out, len(a), BLOCK=triton.next_power_of_2(len(a)))
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.clone(), weight)
        return times(x, weight, x.new_empty(len(x)))

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return times(grad, weight, x.new_empty(len(x))), times(grad, x, x.new_empty(len(x)))
"""
MAIN = """
import torch
from ops import Product, pool, write

write(torch.randn(3, 8), torch.tensor([4, 0, 2]), torch.zeros(6, 8))
pool(torch.randn(12), torch.tensor([0, 3, 8, 10, 12]))
Product.apply(torch.randn(9, requires_grad=True), torch.randn(9, requires_grad=True)).backward(torch.randn(9))
"""
FILES = {"ops.py": OPS, "main.py": MAIN}
ADD_BIAS = "total = total + tl.load(bias_ptr + segment)"
FAULTS = {
    "a padding slot": (
        lambda probe: probe.patterns,
        "slot * width + at, x, mask=(at < width) & (slot >= 0)",
        "tl.maximum(slot, 0) * width + at, x, mask=at < width",
    ),
    "an empty segment": (lambda probe: probe.patterns, "tl.maximum(end - start, 1)", "(end - start)"),
    "a tensor in place of None": (lambda probe: probe.given, ADD_BIAS, "total = total + tl.load(bias_ptr)"),
    "another string": (lambda probe: probe.arguments, 'mode == "mean")', "True)"),
    "a frozen input": (
        lambda probe: probe.trainable is not None,
        "ctx.save_for_backward(x.clone(), weight)",
        "ctx.save_for_backward(x.clone() * x.requires_grad, weight)",
    ),
    "a second backward": (
        lambda probe: probe.backward == "twice",
        "times(grad, x, x.new_empty(len(x)))",
        "times(grad, x, x.data).clone()",
    ),
}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("domain"), FILES) as opened:
        yield opened


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_beyond_the_workloads_calls_is_found(harness, keep_probes, fault):
    is_kept, old, new = FAULTS[fault]
    keep_probes(is_kept)
    judged = harness.judge(harness.edited("ops.py", old, new))
    assert judged.correct is False
    assert is_kept(read_probe(judged.counterexample.probe)[-1])


def test_valid_edit_of_an_arm_that_the_workload_never_takes_is_correct(harness, keep_probes):
    keep_probes(lambda probe: probe.given or probe.arguments)
    assert harness.judge(harness.edited("ops.py", ADD_BIAS, "total += tl.load(bias_ptr + segment)")).correct is True


def test_setting_narrows_an_option_to_the_values_that_it_lists(harness, keep_probes):
    is_kept, old, new = FAULTS["another string"]
    keep_probes(lambda probe: probe.given or is_kept(probe))
    judged = harness.judge(harness.edited("ops.py", old, new), domain={"pool": {"mode": ["mean"]}})
    assert judged.correct is not False


def test_setting_that_names_no_argument_is_bad_input(harness):
    with pytest.raises(InputError, match="`slot`, which is no argument of `write`"):
        harness.judge(harness.edited("ops.py", "slot >= 0", "slot > -1"), domain={"write": {"slot": [-1]}})


@pytest.mark.slow
def test_length_in_too_narrow_a_dtype_is_found_though_the_first_calls_lengths_are_ones(tmp_path, keep_probes):
    keep_probes(lambda probe: "longer" in probe.patterns.values())
    with harness_for(tmp_path, {"main.py": find_sample("paged_decode").read_text()}) as harness:
        load = "tl.load(lengths_ptr + sequence)"
        assert harness.judge(harness.edited("main.py", load, f"{load}.to(tl.bfloat16).to(tl.int32)")).correct is False


@pytest.mark.slow
@pytest.mark.no_gpu
def test_long_lengths_get_a_table_wide_enough_for_pages_that_the_probe_has_cut(tmp_path, keep_probes):
    keep_probes(lambda probe: "longer" in probe.patterns.values())
    main = """
import torch
from paged import Pages, attend

pages = Pages(torch.randperm(9, dtype=torch.int32).view(3, 3), torch.tensor([25, 30, 27], dtype=torch.int32), 16)
attend(torch.randn(3, 2, 32), torch.randn(9, 16, 2, 32), torch.randn(9, 16, 2, 32), pages)
"""
    with harness_for(tmp_path, {"paged.py": find_sample("paged_decode").read_text(), "main.py": main}) as harness:
        load = "tl.load(lengths_ptr + sequence)"
        assert harness.judge(harness.edited("paged.py", load, f"{load}.to(tl.bfloat16).to(tl.int32)")).correct is False


SCATTER = """
import torch
import triton
import triton.language as tl


@triton.jit
def scatter_kernel(x_ptr, ids_ptr, table_ptr, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    tl.atomic_add(table_ptr + tl.load(ids_ptr + row) * WIDTH + at, tl.load(x_ptr + row * WIDTH + at))


def scatter(x, ids, num_rows):
    table = x.new_zeros(num_rows, 16, dtype=torch.float32)
    scatter_kernel[(len(x),)](x, ids, table, 16)
    return table.to(x.dtype)


scatter(torch.randn(14, 16).half(), torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 3, 1, 4, 5, 2]), 9)
"""


@pytest.mark.no_gpu
def test_half_precision_sum_that_loses_its_small_terms_is_not_called_correct(tmp_path, keep_probes):
    keep_probes(lambda probe: probe.values == "lopsided")
    with harness_for(tmp_path, {"main.py": SCATTER}) as harness:
        judged = harness.judge(harness.edited("main.py", ", dtype=torch.float32", ""))
        assert judged.correct is not True and (judged.needed_max_error or judged.counterexample)


@pytest.mark.slow
def test_reports_show_the_domain(tmp_path):
    repo = make_repo(tmp_path / "repo", FILES)
    (tmp_path / "mine.patch").write_text(
        "--- a/ops.py\n+++ b/ops.py\n@@ -10,3 +10,3 @@\n     slot = tl.load(slots_ptr + row)\n"
        "-    at = tl.arange(0, BLOCK)\n+    at = tl.arange(0, BLOCK).to(tl.int64)\n"
        "     x = tl.load(x_ptr + row * width + at, mask=at < width)\n"
    )
    verified = kernelhone(repo, "verify", str(tmp_path / "mine.patch"), "--json", "--", sys.executable, "main.py")
    assert '"correct": true' in verified.stdout, verified.stderr
    answer(kernelhone(repo, "report", "--json", "--html", "page.html"))
    for text in (kernelhone(repo, "report").stdout, (repo / "page.html").read_text()):
        assert "Input domain of" in text and "may hold -1" in text
