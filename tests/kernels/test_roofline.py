import pytest

from kernelhone.evidence import Ceilings, Compiled
from kernelhone.kernels.roofline import place
from tests.court import court_for
from tests.repos import HEADER

CEILINGS = Ceilings(copy_bytes_per_s=1e12, matrix_flops_per_s=1e15, vector_flops_per_s=1e13)


@pytest.mark.parametrize(
    ("work", "time_us", "placed"),
    [
        ({"moved_bytes": 90_000_000}, 100, (0.9, "memory")),
        ({"moved_bytes": 10_000_000}, 100, (0.1, "latency")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 8 * 10**10}, 100, (0.8, "compute")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 14 * 10**10, "byte_flops": 14 * 10**10}, 100, (0.7, "compute")),
        ({"moved_bytes": 20_000}, 2, (0.01, "launch")),
        ({"moved_bytes": 10**10, "counts_are_complete": False}, 100, (None, "unknown")),
    ],
)
def test_limit_is_named(work, time_us, placed):
    fields = dict.fromkeys(Compiled.model_fields, 0) | {"code_sha256": "", "counts_are_complete": True, "sass": {}}
    assert place([(Compiled(**fields | work), 3)], 3 * time_us, CEILINGS) == pytest.approx(placed)


PRODUCT = """
@triton.jit
def square_kernel(x_ptr, y_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, tl.dot(x, x))


def square(x):
    y = torch.empty(32, 32, device=DEVICE)
    square_kernel[(1,)](x, y)
    return y


for dtype in (torch.int8, torch.float8_e5m2, torch.float16):
    square(torch.ones(32, 32, device=DEVICE).to(dtype))
"""


def test_products_of_bytes_are_counted_apart(tmp_path):
    with court_for(tmp_path, {"main.py": HEADER + PRODUCT}) as court:
        launches = [each for capture in court.site("square").captures for each in capture.launches]
    assert {each.compiled.matrix_flops for each in launches} == {2 * 32**3}
    counted = {each.tensors["x_ptr"].dtype: each.compiled.byte_flops for each in launches}
    assert counted == {"int8": 2 * 32**3, "float8_e5m2": 2 * 32**3, "float16": 0}
