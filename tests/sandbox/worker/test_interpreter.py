from pathlib import Path

import pytest

from tests.sandbox.worker.scripts import run_script


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    return run_script(Path(__file__).with_name("bridged_kernels.py"), tmp_path_factory.mktemp("bridged"), "workload")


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
        "argmax",
        "loop",
        "autotune",
        "broadcast",
        "helper_twice",
    ],
)
def test_bridged_operation_gives_pytorchs_bits(errors, case):
    assert errors[case] == 0


def test_bf16_dot_accumulates_in_fp32(errors):
    assert errors["dot"] < 1e-5


def test_invalid_shape_is_refused_though_an_equal_valid_one_is_cached(errors):
    assert "must have type `constexpr[int]`" in errors["float_shape"]


def test_gap_that_is_not_bridged_is_named(errors):
    assert "libdevice.j0 is not available under Triton's interpreter" in errors["unknown_libdevice"]
