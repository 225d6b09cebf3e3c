"""The parser and both of its users, on IR that Triton really generated."""

import pytest

from kernelhone.evidence import Probe
from kernelhone.kernels.ir.parser import parse_functions
from kernelhone.kernels.ir.range_analysis import overflowing_offset
from kernelhone.kernels.measure.worker_pool import call_of
from tests.harness import harness_for
from tests.repos import HEADER

SCRIPT = """
@triton.jit
def square_kernel(x_ptr, y_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, tl.dot(x, x))


def square(x):
    y = torch.empty(32, 32, device=DEVICE)
    square_kernel[(1,)](x, y)
    return y


@triton.jit
def row_sum_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    pointers = x_ptr + tl.program_id(0) * n + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(0, n, BLOCK):
        total += tl.load(pointers)
        pointers += BLOCK
    if tl.program_id(0) > 0:
        tl.store(y_ptr + tl.program_id(0), tl.sum(total))
    else:
        tl.store(y_ptr, 0.0)


def row_sum(x):
    y = x.new_empty(len(x))
    row_sum_kernel[(len(x),)](x, y, x.shape[1], BLOCK=32)
    return y


@triton.jit
def power_kernel(x_ptr, n, HOW: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    if HOW == "return":
        if tl.program_id(0) >= n:
            return
        x = tl.dot(x, x)
    elif HOW == "if":
        if tl.program_id(0) < n:
            x = tl.dot(x, x)
    else:
        while n > 0:
            x = tl.dot(x, x)
            n -= 2
    tl.store(x_ptr + at, x)


def powers(x):
    for how in ("return", "if", "while"):
        power_kernel[(1,)](x, 3, how)


powers(torch.randn(32, 32, device=DEVICE) / 8)
for dtype in (torch.int8, torch.float8_e5m2, torch.float16):
    square(torch.ones(32, 32, device=DEVICE).to(dtype))
row_sum(torch.ones(3, 128, device=DEVICE))
"""


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("ir"), {"main.py": HEADER + SCRIPT}) as opened:
        yield opened


@pytest.fixture(scope="module")
def row_sum(harness):
    """The launch and its TTIR."""
    site = harness.site("row_sum")
    (capture,) = site.captures
    call = call_of(site, Probe(capture=capture.id))
    (result,) = harness.workers.baseline.compiler.compile([(call, None)], describe=True)
    return capture.launches[0], result.launches[0].artifact.ttir


def test_loops_branches_and_reductions_become_regions(row_sum):
    (function,) = parse_functions(row_sum[1])
    (body,) = function.regions
    loop, branch = (operation for operation in body if operation.regions)
    assert (loop.name, len(loop.results), len(loop.bindings), loop.operands[2]) == ("scf.for", 2, 3, "%n")
    assert (branch.name, len(branch.regions), body[-1].name) == ("scf.if", 2, "tt.return")
    (reduction,) = (operation for operation in branch.regions[0] if operation.regions)
    assert any(loop.results[1] in operation.operands for operation in branch.regions[0])
    assert [operation.name for operation in reduction.regions[0]] == ["arith.addf", "tt.reduce.return"]


def test_loads_through_an_advancing_pointer_count_once_in_each_iteration(row_sum):
    compiled = row_sum[0].compiled
    # Both arms of the branch store one element in each program.
    assert (compiled.requested_bytes, compiled.moved_bytes) == (4 * 3 * (128 + 2), 4 * 3 * (128 + 1))
    assert compiled.counts_are_complete


def test_counts_are_incomplete_where_a_matmul_may_be_skipped_or_repeated(harness):
    launches = harness.site("powers").captures[0].launches
    assert [launch.compiled.counts_are_complete for launch in launches] == [False] * 3


@pytest.mark.parametrize(("rows", "offset"), [(1 << 24, None), ((1 << 24) + 1, 1 << 31)])
def test_offset_of_a_row_overflows_at_32_bits(row_sum, rows, offset):
    launch, ttir = row_sum
    assert overflowing_offset(ttir, launch.model_copy(update={"grid": [rows]})) == offset


def test_matmuls_of_bytes_are_counted_apart(harness):
    launches = [launch for capture in harness.site("square").captures for launch in capture.launches]
    assert {launch.compiled.matrix_flops for launch in launches} == {2 * 32**3}
    counted = {launch.tensors["x_ptr"].dtype: launch.compiled.byte_flops for launch in launches}
    assert counted == {"int8": 2 * 32**3, "float8_e5m2": 2 * 32**3, "float16": 0}
    assert [launch.tensors["x_ptr"].dtype for launch in launches if launch.compiled.int8_flops] == ["int8"]
