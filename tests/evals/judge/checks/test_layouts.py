"""A layout counts only where the baseline itself reads it rightly."""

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
"""
)
MAIN = """\
import torch
from ops import DEVICE, gain

x, w = torch.randn(2, 6, 20, device=DEVICE)
for _ in range(5):
    gain(x, w)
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
