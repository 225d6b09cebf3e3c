"""A rewrite that suits every caller edits the author's kernel, and makes no copy of it."""

import difflib

import pytest

from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.table import REWRITES
from tests.harness import harness_for
from tests.kernels.rewrites.checks import assert_correct
from tests.repos import HEADER, replaced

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


@triton.jit
def first_rows_kernel(x_ptr, y_ptr, length, n_rows, DOUBLES: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(n_rows):
        if row < length:
            total += tl.load(x_ptr + row * BLOCK + cols)
            if DOUBLES:
                total *= 2
    tl.store(y_ptr + cols, total)


def first_rows(x, length=2, doubles=False):
    y = x.new_empty(x.shape[1])
    first_rows_kernel[(1,)](x.contiguous(), y, length, x.shape[0], doubles, BLOCK=x.shape[1])
    return y
"""
MAIN = """\
import ops, torch
for site in (ops.squares, ops.doubled, ops.first_rows):
    site(torch.randn(3, 256, device=ops.DEVICE))
"""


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
        3,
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


def loop_to_grid(folder, *replacements):
    main = "import ops, torch\nops.doubled(torch.randn(3, 256, device=ops.DEVICE))\n"
    with harness_for(folder, {"ops.py": replaced(OPS, *replacements), "main.py": main}) as harness:
        sources = edited(harness, "doubled", "loop-to-grid", Guard())
        assert_correct(harness, "doubled", sources)
    return sources["ops.py"].decode()


def test_grid_that_the_new_launch_still_reads_stays(tmp_path):
    assert "grid[0]" in loop_to_grid(tmp_path, "grid = (x.shape[0],)", "grid = (sum(1 for _ in x),)")


def test_branch_that_no_launch_takes_stays(tmp_path):
    text = loop_to_grid(tmp_path, "[grid](x, y, x.shape[1], shifts", "[grid](x, y, x.shape[1], False")
    assert text.count("if SHIFTS:") == 2


def test_loop_with_constant_bounds_keeps_the_authors_kernel_for_other_gpus(tmp_path):
    text = loop_to_grid(tmp_path, "doubling_kernel(x_ptr, y_ptr, n,", "doubling_kernel(x_ptr, y_ptr, n: tl.constexpr,")
    assert "def doubling_kernel_split" in text


def test_loop_is_tightened_behind_a_flag_and_with_no_copy(harness):
    text = (sources := edited(harness, "first_rows", "tight-loops", Guard()))["ops.py"].decode()
    assert text.count("@triton.jit") == OPS.count("@triton.jit")
    assert "range(tl.minimum(n_rows, length) if TIGHT_LOOP else n_rows)" in text
    assert "if TIGHT_LOOP or row < length:" in text and "TIGHT_LOOP=_is_sm90()" in text
    assert harness.judge(sources).correct
