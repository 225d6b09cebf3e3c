"""Extreme values must reach a call's activations, whatever else it is given."""

import pytest

from tests.harness import harness_for
from tests.repos import HEADER

OPS = f"""{HEADER}
@triton.jit
def mixture_kernel(x_ptr, table_ptr, y_ptr, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    x = tl.load(x_ptr + tl.program_id(0) * n + rows, mask=rows < n, other=float("-inf"))
    table = tl.load(table_ptr + rows[:, None] * WIDTH + cols[None, :], mask=rows[:, None] < n, other=0)
    weights = tl.exp(x - tl.max(x))
    tl.store(y_ptr + tl.program_id(0) * WIDTH + cols, tl.sum(weights[:, None] * table, 0) / tl.sum(weights))


def mixture(x, table):
    assert table.shape == (x.shape[1], 64) and x.is_contiguous() and table.is_contiguous()
    y = x.new_empty(len(x), 64)
    mixture_kernel[(len(x),)](x, table, y, x.shape[1], WIDTH=64, BLOCK=triton.next_power_of_2(x.shape[1]))
    return y
"""
MAIN = """\
import torch
import float_table, int8_table

with torch.device(float_table.DEVICE):
    for module, dtype in ((int8_table, torch.int8), (float_table, torch.float32)):
        torch.manual_seed(0)
        module.mixture(torch.randn(5, 24), (4 * torch.rand(24, 64)).to(dtype))
"""
FILES = ["int8_table.py", "float_table.py"]
pytestmark = pytest.mark.parametrize("file", FILES)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("extremes"), dict.fromkeys(FILES, OPS) | {"main.py": MAIN}) as opened:
        yield opened


@pytest.fixture(autouse=True)
def probes_of_extreme_values(keep_probes):
    keep_probes(lambda probe: probe.values != "shifted")


@pytest.mark.parametrize(
    ("weights", "evidence"),
    [("tl.exp(x)", "large values"), ("tl.exp(x - tl.max(x)) + tl.where(rows < n, x - x, 0)", "masked values")],
)
def test_fault_that_needs_extreme_activations_is_found_beside_a_larger_table(harness, file, weights, evidence):
    candidate = harness.judge(harness.edited(file, "tl.exp(x - tl.max(x))", weights))
    assert candidate.correct is False and evidence in candidate.ruling.reason


def test_valid_rewrite_passes_the_same_probes(harness, file):
    candidate = harness.judge(harness.edited(file, "0) / tl.sum(weights)", "0) * (1 / tl.sum(weights))"))
    assert (candidate.correct, candidate.ruling) == (True, None)
