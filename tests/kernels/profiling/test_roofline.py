import pytest

from kernelhone.evidence import Ceilings, Compiled, Device
from kernelhone.kernels.ir.resources import resident_programs
from kernelhone.kernels.profiling.roofline import least_compute_s, place
from kernelhone.sandbox.protocol import Artifact
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD

CEILINGS = Ceilings(copy_bytes_per_s=1e12, matrix_flops_per_s=1e15, vector_flops_per_s=1e13)
NO_WORK = dict.fromkeys(Compiled.model_fields, 0) | {"code_sha256": "", "counts_are_complete": True, "sass": {}}


@pytest.mark.parametrize(
    ("work", "time_us", "placed"),
    [
        ({"moved_bytes": 90_000_000}, 100, (0.9, "memory")),
        ({"moved_bytes": 10_000_000}, 100, (0.1, "latency")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 8 * 10**10}, 100, (0.8, "compute")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 14 * 10**10, "byte_flops": 14 * 10**10}, 100, (0.7, "compute")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 4 * 10**10, "tf32_flops": 4 * 10**10}, 100, (0.8, "compute")),
        ({"moved_bytes": 20_000}, 2, (0.01, "launch")),
        ({"moved_bytes": 105_000_000}, 100, (1, "memory")),
        ({"moved_bytes": 130_000_000}, 100, (None, "unknown")),
        ({"moved_bytes": 40_000_000, "counts_are_complete": False}, 100, (None, "unknown")),
    ],
)
def test_limit_is_named(work, time_us, placed):
    assert place([(Compiled(**NO_WORK | work), 3)], 3 * time_us, CEILINGS) == pytest.approx(placed)


@pytest.mark.parametrize(("measured", "times_fp16"), [(4e15, 4), (1.2e15, 2), (None, 2)])
def test_int8_is_held_to_its_own_measured_rate_and_fp8_is_not(measured, times_fp16):
    ceilings = CEILINGS.model_copy(update={"int8_flops_per_s": measured})
    fp8 = NO_WORK | {"matrix_flops": 10**15, "byte_flops": 10**15}
    assert least_compute_s(Compiled(**fp8 | {"int8_flops": 10**15}), ceilings) == pytest.approx(1 / times_fp16)
    assert least_compute_s(Compiled(**fp8), ceilings) == pytest.approx(1 / 2)


def test_sm_holds_no_more_programs_than_its_gpu_allows():
    sizes = {"warp_size": 32, "threads_per_sm": 1536, "registers_per_sm": 65536, "shared_bytes_per_sm": 100 << 10}
    one_warp = Artifact.model_construct(num_warps=1, registers=16, shared_bytes=0)
    held = [resident_programs(one_warp, Device.model_construct(programs_per_sm=limit, **sizes)) for limit in (16, 24)]
    assert held == [16, 24]


@pytest.mark.gpu
def test_gpu_tells_its_own_limits_and_int8_rate(tmp_path):
    with harness_for(tmp_path, {"ops.py": ADD, "main.py": RUN_ADD}) as harness:
        device = harness.profile.device
    assert {"minor", "programs_per_sm", "reserved_shared_bytes"} <= device.model_fields_set
    assert device.programs_per_sm in (16, 24, 32) and device.reserved_shared_bytes == 1024
    assert 0.5 < device.ceilings.int8_flops_per_s / device.ceilings.matrix_flops_per_s < 5
