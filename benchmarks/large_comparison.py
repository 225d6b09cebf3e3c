"""The device memory that comparing a 4 GB output takes, beyond the results that it is compared with.

On a GPU, from the repository's root: python -m benchmarks.large_comparison
"""

import torch

from kernelhone.sandbox.worker.compare import tolerance
from kernelhone.sandbox.worker.runtime import guarded_memory

BYTES = 4 << 30

for dtype, wider in ((torch.bfloat16, torch.float32), (torch.float32, torch.float64)):
    oracle = torch.randn((BYTES // dtype.itemsize // 8192, 8192), dtype=wider, device="cuda")
    first = oracle.to(dtype)
    # A candidate's results arrive in host memory.
    second, got = first.clone(), first.cpu()
    got[-1, -1] += 1
    torch.cuda.reset_peak_memory_stats()
    held_bytes = torch.cuda.memory_allocated()
    assert guarded_memory.same_bits(first, second)
    assert not all(guarded_memory.same_bits(*piece) for piece in tolerance.pieces(first, got))
    assert tolerance.undefined_count(first, second, is_noisy=False) == 0
    result = tolerance.FloatResult((first, second), oracle)
    fault = result.special_fault(got) or result.limits("safe").excess(result.errors(got)) > 1
    extra_mb = (torch.cuda.max_memory_allocated() - held_bytes) >> 20
    print(f"{dtype}: {extra_mb} MB extra; the one wrong element was {'found' if fault else 'missed'}")
    del oracle, first, second, got
