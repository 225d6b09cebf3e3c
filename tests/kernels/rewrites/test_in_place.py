"""A kernel with a caller that the workload never runs is edited in place, if that caller provably sees no change."""

import ast

import pytest

from kernelhone.kernels.analysis.switches import is_unchanged_by_default
from kernelhone.kernels.rewrites.table import REWRITES
from tests.harness import harness_for
from tests.kernels.rewrites.cases import site_view_of
from tests.kernels.rewrites.checks import first_edit
from tests.repos import replaced

OPS = """\
import torch
import triton
import triton.language as tl


@triton.jit
def total_kernel(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total_ptr, tl.sum(tl.load(x_ptr + at, mask=at < n, other=0)))


def total(x):
    out = x.new_zeros(1)
    total_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), out, x.numel(), BLOCK=64)
    return out


def never_run(x, out):
    total_kernel[(1,)](x, out, x.numel(), BLOCK=1024)
"""
MAIN = "import torch\nfrom ops import total\n\ntotal(torch.randn(200, device='cuda' if torch.cuda.is_available() else 'cpu'))\n"
OLD = """\
def kernel(x, n):
    for at in range(n):
        tl.store(x + at, tl.exp(tl.load(x + at)))
"""
SWITCH = ("(x, n)", "(x, n, FAST: tl.constexpr = False)")


def test_hint_goes_into_the_kernel_itself_and_the_judge_needs_no_run_of_the_other_caller(tmp_path):
    with harness_for(tmp_path, {"ops.py": OPS, "main.py": MAIN}) as harness:
        (rewrite,) = REWRITES["relaxed-atomics"](site_view_of(harness, "total"))
        edited = first_edit(rewrite)["ops.py"].decode()
        assert edited.count("@triton.jit") == 1 and harness.judge({"ops.py": edited.encode()}).correct
        for_all = harness.judge({"ops.py": replaced(edited, "constexpr = None", 'constexpr = "relaxed"').encode()})
        assert for_all.correct is None and "`never_run`" in for_all.ruling.reason


@pytest.mark.parametrize(
    ("edits", "is_unchanged"),
    [
        ((*SWITCH, "tl.exp(tl.load(x + at))", "fast(x) if FAST and n > 1 else tl.exp(tl.load(x + at))"), True),
        ((*SWITCH, "    for", "    if FAST:\n        return\n    for"), True),
        (("(x, n)", "(x, n, S: tl.constexpr = None)", "range(n)", "tl.range(n, num_stages=S)"), True),
        (("(x, n)", "(x, n, S: tl.constexpr = 2)", "range(n)", "tl.range(n, num_stages=S)"), False),
        ((*SWITCH, "    for", "    if not FAST:\n        return\n    for"), False),
        ((*SWITCH, "    for", "    if FAST or n > 1:\n        return\n    for"), False),
        ((*SWITCH, "tl.exp", "tl.exp2"), False),
        ((*SWITCH, "def", "@wrapped\ndef"), False),
        (("(x, n)", "(x, n, FAST: tl.constexpr)"), False),
        (("(x, n)", "(x, FAST: tl.constexpr = False, n=0)"), False),
    ],
)
def test_only_an_edit_that_the_defaults_turn_off_counts_as_no_change(edits, is_unchanged):
    old, new = (ast.parse(source).body[0] for source in (OLD, replaced(OLD, *edits)))
    assert is_unchanged_by_default(old, new) == is_unchanged
