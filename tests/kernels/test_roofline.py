import pytest

from kernelhone.evidence import Ceilings, Compiled
from kernelhone.kernels.roofline import place

CEILINGS = Ceilings(copy_bytes_per_s=1e12, matrix_flops_per_s=1e15, vector_flops_per_s=1e13)


@pytest.mark.parametrize(
    ("work", "time_us", "placed"),
    [
        ({"moved_bytes": 90_000_000}, 100, (0.9, "memory")),
        ({"moved_bytes": 10_000_000}, 100, (0.1, "latency")),
        ({"moved_bytes": 10_000_000, "matrix_flops": 8 * 10**10}, 100, (0.8, "compute")),
        ({"moved_bytes": 20_000}, 2, (0.01, "launch")),
        ({"moved_bytes": 10**10, "counts_are_complete": False}, 100, (None, "unknown")),
    ],
)
def test_limit_is_named(work, time_us, placed):
    fields = dict.fromkeys(Compiled.model_fields, 0) | {"code_sha256": "", "counts_are_complete": True, "sass": {}}
    assert place([(Compiled(**fields | work), 3)], 3 * time_us, CEILINGS) == pytest.approx(placed)
