import subprocess
import sys
from pathlib import Path

import pytest

from tests.repos import answer, environment


@pytest.fixture(scope="module")
def errors():
    script = Path(__file__).with_name("bridged_kernels.py")
    return answer(subprocess.run([sys.executable, script], env=environment(), capture_output=True, text=True))


@pytest.mark.parametrize(
    "case",
    [
        "arithmetic",
        "comparison",
        "scalar_mask",
        "rounding",
        "fp8",
        "reduction",
        "libdevice",
        "alias",
        "constant_first",
        "loop",
        "autotune",
    ],
)
def test_bridged_operation_gives_pytorchs_bits(errors, case):
    assert errors[case] == 0


def test_bf16_dot_accumulates_in_fp32(errors):
    assert errors["dot"] < 1e-5


def test_gap_that_is_not_bridged_is_named(errors):
    assert "libdevice.j0 is not available under Triton's interpreter" in errors["unknown_libdevice"]
