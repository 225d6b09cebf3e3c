"""Kernels that serve many callers: optional pointers, lengths that must not be specialised, grids capped by the work."""

import pytest

from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.table import REWRITES
from tests.harness import harness_for
from tests.kernels.rewrites.checks import (
    assert_correct,
    assert_declines,
    first_edit,
    launches_of,
)
from tests.repos import HEADER

DEVICES = """\
import torch

IS_OLD = False


def get_multiprocessor_count():
    return torch.cuda.get_device_properties("cuda").multi_processor_count if torch.cuda.is_available() else 2


def describe():
    return {"multi_processor_count": get_multiprocessor_count(), "warps": 64}
"""
SUMS = """
@triton.jit
def {name}(x_ptr, copy_ptr, sums_ptr, rows, programs, COPIES: tl.constexpr, BLOCK: tl.constexpr, SQUARES: tl.constexpr = False):
    cols, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, programs):
        x = tl.load(x_ptr + row * BLOCK + cols)
        if COPIES:
            tl.store(copy_ptr + row * BLOCK + cols, x + tl.load(copy_ptr + {earlier} * BLOCK + cols))
        if SQUARES:
            x *= x
        total += x
    tl.store(sums_ptr + tl.program_id(0) * BLOCK + cols, total)
"""
OPS = f"""{HEADER}
from devices import IS_OLD, describe, get_multiprocessor_count


{SUMS.format(name="sums_kernel", earlier="row")}
{SUMS.format(name="lagging_kernel", earlier="(row - programs)")}

def capped(x, copy=None):
    rows, width = x.shape
    programs = min(get_multiprocessor_count(), rows)
    sums = x.new_empty((programs, width))
    if not IS_OLD:
        sums_kernel[(programs,)](x, copy, sums, rows, programs, copy is not None, width)
    return sums.sum(0)


def lagging(x, copy=None, squares=False):
    rows, width = x.shape
    sums = x.new_empty((2, width))
    lagging_kernel[(2,)](x, copy, sums, rows, 2, copy is not None, width, SQUARES=squares)
    return sums.sum(0)


def read_twice(x):
    rows, width = x.shape
    sums = x.new_empty((min(get_multiprocessor_count(), rows), width))
    grid = (min(rows, get_multiprocessor_count() // 1),)
    sums_kernel[grid](x, None, sums, rows, min(get_multiprocessor_count(), rows), False, width)
    return sums.sum(0)


def described(x):
    rows, width = x.shape
    device = describe()
    sms, warps = device["multi_processor_count"], device["warps"]
    programs = min(sms * warps // 64, rows)
    sums = x.new_empty((programs, width))
    sums_kernel[(programs,)](x, None, sums, rows, programs, False, width)
    return sums.sum(0)


def read_later(x):
    rows, width = x.shape
    programs = min(get_multiprocessor_count(), rows)
    sums = x.new_empty((programs, width))
    sums_kernel[(programs,)](x, None, sums, rows, programs, False, width)
    return sums[: get_multiprocessor_count()].sum(0)


@triton.jit(do_not_specialize=["n"])
def flat_kernel(x_ptr, y_ptr, n, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at_row = at // WIDTH * stride + at % WIDTH
    tl.store(y_ptr + at_row, 2 * tl.load(x_ptr + at_row, mask=at < n), mask=at < n)


def flat(x):
    y = torch.empty_like(x)
    flat_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), x.stride(0), x.shape[1], 1024)
    return y
"""
SITES = ("capped", "lagging", "read_twice", "described", "read_later", "flat")
MAIN = "import ops, torch\n" + "".join(f"ops.{name}(torch.randn(40, 64, device=ops.DEVICE))\n" for name in SITES)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(
        tmp_path_factory.mktemp("general"), {"devices.py": DEVICES, "ops.py": OPS, "main.py": MAIN}
    ) as opened:
        yield opened


def find(harness, site, name):
    return REWRITES[name](harness.site_view(site))


@pytest.mark.no_gpu
@pytest.mark.parametrize("site", ["capped", "read_twice", "described"])
def test_count_of_sms_is_multiplied_inside_its_cap(harness, site):
    (rewrite,) = find(harness, site, "programs-per-sm")
    edits = [rewrite.edit({"programs_per_sm": factor}, Guard()) for factor in (4, 32)]
    assert [launches_of(harness, site, sources)[0].grid for sources in edits] == [[8], [40]]
    assert_correct(harness, site, edits[0])


def test_count_that_is_read_again_after_the_launch_is_left_alone(harness):
    assert_declines(find(harness, "read_later", "programs-per-sm"), "an SM count that can be scaled")


@pytest.mark.no_gpu
def test_pointer_that_is_none_here_is_still_followed_for_the_callers_that_give_it(harness):
    (rewrite,) = find(harness, "capped", "pipelining")
    assert launches_of(harness, "capped", first_edit(rewrite))[0].compiled.async_copies
    assert rewrite.conditions == []


@pytest.mark.no_gpu
def test_loop_whose_iterations_depend_on_each_other_only_under_a_flag_is_pipelined_without_that_flag(harness):
    (rewrite,) = find(harness, "lagging", "pipelining")
    sources = first_edit(rewrite)
    assert rewrite.conditions == ["copy is None"] and launches_of(harness, "lagging", sources)[0].compiled.async_copies
    assert_correct(harness, "lagging", sources)


def test_length_that_is_not_specialised_is_declared_a_multiple(harness):
    (rewrite,) = find(harness, "flat", "alignment")
    sources = first_edit(rewrite)
    (before,), (after,) = launches_of(harness, "flat"), launches_of(harness, "flat", sources)
    assert rewrite.conditions == ["x.numel() % 16 == 0"]
    assert (before.compiled.vector_bytes, after.compiled.vector_bytes) == (4, 16)
    assert_correct(harness, "flat", sources, policy="exact")
