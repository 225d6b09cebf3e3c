"""A rewrite that suits every caller edits the author's kernel, and makes no copy of it."""

import difflib

import pytest

from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.table import REWRITES
from tests.harness import harness_for
from tests.repos import HEADER

OPS = f"""{HEADER}

@triton.jit
def squares_kernel(x_ptr, y_ptr, n, SHIFTS: tl.constexpr, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * n + cols, mask=cols < n, other=0).to(tl.float32)
        if SHIFTS:
            x = tl.where(cols < n, x + 1, 0)
        total += tl.sum(x * x)
    tl.store(y_ptr + tl.program_id(0), total)


def squares(x, shifts=False):
    y = x.new_empty(x.shape[0])
    squares_kernel[(x.shape[0],)](x, y, x.shape[1], shifts, BLOCK=64)
    return y


@triton.jit
def doubling_kernel(x_ptr, y_ptr, n, SHIFTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + cols, mask=cols < n)
        if SHIFTS:
            x += 1
        tl.store(y_ptr + row + cols, 2 * x, mask=cols < n)


def doubled(x, shifts=False):
    y = x.new_empty(x.shape)
    grid = (x.shape[0],)
    doubling_kernel[grid](x, y, x.shape[1], shifts, BLOCK=64)
    return y
"""
MAIN = "import ops, torch\nfor site in (ops.squares, ops.doubled):\n    site(torch.randn(3, 256, device=ops.DEVICE))\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("in_place"), {"ops.py": OPS, "main.py": MAIN}) as harness:
        yield harness


def edited(harness, site, name, guard):
    site_view = harness.site_view(site)
    site_view.device = site_view.device.model_copy(update={"generation": 9, "minor": 0})
    (rewrite,) = REWRITES[name](site_view)
    return rewrite.edit(rewrite.seeds[0], guard)


@pytest.mark.parametrize(("site", "name"), [("squares", "deferred-sums"), ("doubled", "loop-to-grid")])
def test_kernel_keeps_its_branches_and_is_right_with_either_flag(harness, site, name):
    text = (sources := edited(harness, site, name, Guard()))["ops.py"].decode()
    assert (text.count("@triton.jit"), text.count("if SHIFTS:"), text.count("grid = ")) == (
        2,
        2,
        int(site == "squares"),
    )
    assert sum(line[0] in "+-" for line in difflib.ndiff(OPS.splitlines(), text.splitlines())) <= 14
    assert harness.judge(sources).correct


def test_other_gpus_keep_one_program_for_the_whole_loop(harness):
    assert "65535) if _is_sm90() else 1)" in edited(harness, "doubled", "loop-to-grid", Guard())["ops.py"].decode()


def test_sum_that_lost_on_some_shapes_goes_into_a_copy_under_its_guard(harness):
    text = edited(harness, "squares", "deferred-sums", Guard({"x.shape[1]": (256, None)}))["ops.py"].decode()
    assert "def squares_kernel_deferred" in text and "x.shape[1] >= 256 and _is_sm90()" in text
