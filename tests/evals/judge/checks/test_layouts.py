"""Which layouts a candidate must take, and which it must give."""

import pytest

from tests.harness import harness_for
from tests.repos import HEADER

OPS = (
    HEADER
    + """

@triton.jit
def gain_kernel(x_ptr, w_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * tl.load(w_ptr + at, mask=at < n), mask=at < n)


def gain(x, w):
    y = x.new_empty(x.shape)
    gain_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), w.clone(), y, x.numel(), BLOCK=64)
    return y


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return gain(x, w.contiguous())

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0], None
"""
)
MAIN = """\
import torch
from ops import DEVICE, Gain, gain

x, w = torch.randn(2, 6, 20, device=DEVICE)
for _ in range(5):
    gain(x, w)
    Gain.apply(x.detach().requires_grad_(), w).backward(torch.randn(20, 6, device=DEVICE).T)
"""


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("layouts"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


@pytest.mark.parametrize(
    ("edit", "is_correct"), [(("w.clone()", "w.contiguous()"), True), (("x.contiguous()", "x.clone()"), False)]
)
def test_patch_need_not_repeat_a_misreading_of_the_baselines(harness, keep_probes, edit, is_correct):
    keep_probes(lambda probe: probe.layout == "transposed")
    assert harness.judge(harness.edited("ops.py", *edit)).correct is is_correct


@pytest.mark.parametrize(
    ("new", "is_correct"), [("(dy * w).contiguous()", True), ("(dy * w).repeat(1, 2)[:, : w.shape[1]]", False)]
)
def test_gradient_may_become_contiguous_and_nothing_else(harness, few_probes, new, is_correct):
    edit = ("return dy * ctx.saved_tensors[0]", f"(w,) = ctx.saved_tensors\n        return {new}")
    assert harness.judge(harness.edited("ops.py", *edit)).correct is is_correct
