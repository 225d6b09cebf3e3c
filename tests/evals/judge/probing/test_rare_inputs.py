"""Each faulty edit here shows only where several conditions meet, which random inputs almost never do."""

import pytest

from kernelhone.evals.judge.probing.plan import Plan
from tests.harness import harness_for

OPS = """
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@triton.jit
def unpack_kernel(packed_ptr, scales_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_inside = at < count
    code = tl.load(packed_ptr + at // 2, mask=is_inside) >> (at % 2 * 4) & 15
    tl.store(out_ptr + at, code * tl.load(scales_ptr + at // 64, mask=is_inside), mask=is_inside)


@dataclass
class State:
    shape: tuple
    scales: torch.Tensor


def unpack(packed, state):
    out = state.scales.new_zeros(state.shape)
    unpack_kernel[(triton.cdiv(out.numel(), 256),)](packed, state.scales, out, out.numel(), BLOCK=256)
    return out


@triton.jit
def double_kernel(x_ptr, out_ptr, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def double(x):
    batch, heads, width = x.shape
    out = x.new_zeros(x.shape)
    double_kernel[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), out, batch * heads * width, 1024)
    return out


@triton.jit
def scatter_kernel(x_ptr, ids_ptr, table_ptr):
    row, at = tl.program_id(0), tl.arange(0, 16)
    tl.atomic_add(table_ptr + tl.load(ids_ptr + row) * 16 + at, tl.load(x_ptr + row * 16 + at))


def scatter(x, ids, num_rows):
    table = x.new_zeros(num_rows, 16, dtype=torch.float32)
    scatter_kernel[(ids.numel(),)](x, ids, table)
    return table.to(x.dtype)


@triton.jit
def error_kernel(logits_ptr, targets_ptr, out_ptr, classes, eps, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * classes + at, mask=at < classes, other=float("-inf")).to(tl.float32)
    odds = tl.exp(logits - tl.max(logits, 0))
    p = odds / tl.sum(odds, 0)
    wanted = tl.where(at == tl.load(targets_ptr + row), 1 - eps, 0.0) + eps / classes
    tl.store(out_ptr + row * classes + at, p - wanted, mask=at < classes)


def _error(logits, targets, eps):
    out, classes = torch.empty_like(logits), logits.shape[1]
    error_kernel[(len(out),)](logits, targets, out, classes, eps, triton.next_power_of_2(classes))
    return out


def error(logits, targets, label_smoothing=0.0):
    return _error(logits, targets, float(label_smoothing))


@triton.jit
def head_kernel(x_ptr, head_ptr, targets_ptr, out_ptr):
    row, at, classes = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 16)
    head = tl.load(head_ptr + classes[:, None] * 64 + at).to(tl.float32)
    logits = tl.sum(head * tl.load(x_ptr + row * 64 + at).to(tl.float32), 1)
    odds = tl.exp(logits - tl.max(logits, 0))
    shares = odds / tl.sum(odds, 0)
    tl.store(out_ptr + row * 16 + classes, shares - (classes == tl.load(targets_ptr + row)))


def head_error(x, head, targets):
    out = x.new_empty(len(x), 16)
    head_kernel[(len(x),)](x, head, targets, out)
    return out
"""
MAIN = """
import torch
from ops import State, double, error, head_error, scatter, unpack

unpack(torch.randint(256, (256,), dtype=torch.uint8), State((8, 64), torch.rand(8)))
double(torch.randn(2, 6, 32))
ids = torch.tensor([[1, 39, 7, 12, 30, 21, 9, 2, 5, 33, 11, 17], [7, 3, 25, 8, 14, 36, 4, 6, 10, 13, 15, 18]])
scatter(torch.randn(2, 12, 16).half(), ids, 40)
error(torch.randn(4, 50).half(), torch.tensor([3, 49, 20, 7]), label_smoothing=0.5)
head_error(torch.randn(4, 64).half(), torch.randn(16, 64).half() / 8, torch.tensor([3, 15, 0, 7]))
"""

pytestmark = pytest.mark.no_gpu


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("rare"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


def is_found(judged):
    return judged.correct is False or (judged.correct is None and judged.needed_max_error is not None)


def test_dropped_last_element_is_found_where_only_a_tuple_states_the_shape(harness, keep_probes):
    keep_probes(lambda probe: len(probe.arguments) == 2)
    judged = harness.judge(harness.edited("ops.py", "at < count", "at < count // 2 * 2"))
    assert judged.correct is False and "state.shape[0]=7, state.shape[1]=63" in judged.ruling.reason


def test_all_sizes_are_odd_at_once(harness, keep_probes, monkeypatch):
    keep_probes(lambda probe: probe.sizes and probe.values == "shifted")
    monkeypatch.setattr(Plan, "combined", lambda plan, counted: list(plan._on_awkward_sizes(counted)))
    assert harness.judge(harness.edited("ops.py", "heads * width,", "heads * width // 2 * 2,")).correct is False


def test_half_precision_sum_is_found_though_each_rows_indices_were_distinct(harness, keep_probes):
    keep_probes(lambda probe: probe.values == "lopsided")
    assert is_found(harness.judge(harness.edited("ops.py", ", dtype=torch.float32", "")))


@pytest.mark.parametrize(
    ("old", "new"), [("p - wanted", "p.to(tl.float16) - wanted"), ("shares - ", "shares.to(tl.float16) - ")]
)
def test_probability_that_is_rounded_before_it_cancels_is_found(harness, keep_probes, old, new):
    keep_probes(lambda probe: probe.values == "confident")
    assert is_found(harness.judge(harness.edited("ops.py", old, new)))


@pytest.mark.parametrize("name", ["p", "shares"])
def test_other_fp32_arithmetic_is_correct_on_confident_predictions(harness, keep_probes, name):
    keep_probes(lambda probe: probe.values == "confident")
    by_logarithm = f"{name} = tl.exp(logits - (tl.max(logits, 0) + tl.log(tl.sum(odds, 0))))"
    assert harness.judge(harness.edited("ops.py", f"{name} = odds / tl.sum(odds, 0)", by_logarithm)).correct is True
