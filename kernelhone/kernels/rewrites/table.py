"""The built-in rewrites, by the names that skills and reports give them."""

from collections.abc import Callable

from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.rewrites.change import Change
from kernelhone.kernels.rewrites.config import (
    alignment,
    constant_divisors,
    dropped_masks,
    eviction_hints,
    fewer_recompiles,
    launch_options,
    pipelining,
    relaxed_atomics,
    unrolling,
)
from kernelhone.kernels.rewrites.fusion import epilogue_fusion, merged_launches, prologue_fusion
from kernelhone.kernels.rewrites.host import (
    batched_launches,
    device_scalars,
    dispatch,
    hoisted_conversions,
    host_constants,
    needless_copies,
    needless_waits,
    strided_reads,
    zero_fills,
)
from kernelhone.kernels.rewrites.loops import (
    branches_to_masks,
    covered_width,
    edge_tiles,
    gathered_atomics,
    hoisted_loads,
    peeled_edges,
    skipped_headers,
    skipped_tiles,
    tensor_descriptors,
    tight_loops,
)
from kernelhone.kernels.rewrites.numerics import cheaper_math, deferred_sums, narrow_dots, one_pass, swapped_dots
from kernelhone.kernels.rewrites.schedule import (
    column_tiles,
    grouped_programs,
    idle_programs,
    longest_first,
    loop_to_grid,
    packed_heads,
    programs_per_sm,
    several_passes,
    several_rows,
    split_reduction,
    two_pass,
)

Finder = Callable[[SiteView], list[Change]]

_MODULES = (
    alignment,
    batched_launches,
    branches_to_masks,
    cheaper_math,
    column_tiles,
    constant_divisors,
    covered_width,
    deferred_sums,
    device_scalars,
    dispatch,
    dropped_masks,
    edge_tiles,
    epilogue_fusion,
    eviction_hints,
    fewer_recompiles,
    gathered_atomics,
    grouped_programs,
    hoisted_conversions,
    hoisted_loads,
    host_constants,
    idle_programs,
    launch_options,
    longest_first,
    loop_to_grid,
    merged_launches,
    narrow_dots,
    needless_copies,
    needless_waits,
    one_pass,
    packed_heads,
    peeled_edges,
    pipelining,
    programs_per_sm,
    prologue_fusion,
    relaxed_atomics,
    several_passes,
    several_rows,
    skipped_headers,
    skipped_tiles,
    split_reduction,
    strided_reads,
    swapped_dots,
    tensor_descriptors,
    tight_loops,
    two_pass,
    unrolling,
    zero_fills,
)
REWRITES: dict[str, Finder] = {module.NAME: module.find for module in _MODULES}
