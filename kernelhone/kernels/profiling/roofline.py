"""Places work on the roofline that was measured on this device, and names what limits it."""

from kernelhone.evidence import Ceilings, Compiled, Limit

# Below this share of a ceiling, the kernel is waiting, not working.
BOUND_FRACTION = 0.6
AT_ROOFLINE = 0.92
# A launch this short is mostly its own start and end.
LAUNCH_US = 5.0
# A kernel that only reads is a little faster than the copy that sets the roof.
_MAX_FRACTION = 1.1


def least_compute_s(compiled: Compiled, ceilings: Ceilings) -> float:
    """The least time that a launch's arithmetic needs.

    Tensor cores multiply bytes twice as fast as fp16, and TF32 half as fast. A GeForce sums floats at half rate, so
    int8 gains more there.
    """
    byte_rate = 2 * ceilings.matrix_flops_per_s
    # cuBLAS's int8 kernels may fall short of what the tensor cores can do.
    int8_rate = max(byte_rate, ceilings.int8_flops_per_s or 0)
    return (
        (compiled.matrix_flops + compiled.tf32_flops - compiled.byte_flops) / ceilings.matrix_flops_per_s
        + (compiled.byte_flops - compiled.int8_flops) / byte_rate
        + compiled.int8_flops / int8_rate
        + compiled.vector_flops / ceilings.vector_flops_per_s
    )


def place(work: list[tuple[Compiled, float]], time_us: float, ceilings: Ceilings) -> tuple[float | None, Limit]:
    """The fraction of the roofline that the work reaches, and what limits it.

    `work` holds each launch with the number of times that it ran in `time_us`.
    """
    memory_s = sum(compiled.moved_bytes * times for compiled, times in work) / ceilings.copy_bytes_per_s
    compute_s = sum(times * least_compute_s(compiled, ceilings) for compiled, times in work)
    fraction = max(memory_s, compute_s) * 1e6 / time_us
    # Where the work depends on data, or the figure is one that no GPU could reach, the counts are not the real work.
    trusted = fraction <= _MAX_FRACTION and all(compiled.counts_are_complete for compiled, _ in work)
    fraction = min(1, fraction)
    if time_us / sum(times for _, times in work) < LAUNCH_US:
        return fraction if trusted else None, "launch"
    if not trusted:
        return None, "unknown"
    return fraction, "latency" if fraction < BOUND_FRACTION else "memory" if memory_s >= compute_s else "compute"
