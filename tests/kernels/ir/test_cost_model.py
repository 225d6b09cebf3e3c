import pytest

from tests.harness import harness_for
from tests.repos import HEADER

SCRIPT = """
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def square_kernel(x_ptr, y_ptr, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, tl.dot(x, x, input_precision=PRECISION))


def squares(x):
    y = torch.empty_like(x)
    for precision in ("tf32", "tf32x3", "ieee"):
        square_kernel[(1,)](x, y, precision)
    return y


@triton.jit
def copy_kernel(x_desc, y_ptr):
    tl.store(y_ptr + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :], x_desc.load([0, 0]))


def copied(x):
    y = torch.empty_like(x)
    copy_kernel[(1,)](TensorDescriptor.from_tensor(x, [32, 32]), y)
    return y


for site in (squares, copied):
    site(torch.randn(32, 32, device=DEVICE))
"""
FLOPS = 2 * 32**3


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("costs"), {"main.py": HEADER + SCRIPT}) as opened:
        yield opened


def test_matmul_of_fp32_is_counted_by_the_units_that_its_precision_uses(harness):
    counts = [launch.compiled for launch in harness.site("squares").captures[0].launches]
    found = [(count.matrix_flops, count.tf32_flops, count.vector_flops) for count in counts]
    assert found == [(FLOPS, FLOPS, 0), (3 * FLOPS, 3 * FLOPS, 0), (0, 0, FLOPS)]


def test_bytes_are_not_trusted_where_a_descriptor_comes_from_the_host(harness):
    (launch,) = harness.site("copied").captures[0].launches
    assert not launch.compiled.counts_are_complete
