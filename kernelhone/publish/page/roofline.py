"""The roofline plot: each kernel at its counted operations per byte, and at the rate that it reached."""

from collections import defaultdict
from dataclasses import dataclass

from kernelhone.evidence import Ceilings, Compiled, KernelUse, Profile, Symbol
from kernelhone.kernels.profiling.roofline import least_compute_s
from kernelhone.publish.page.callouts import Spot, callouts
from kernelhone.publish.page.scales import Scale, decades

# As many numbers as a phone's plot holds. Kernels come hottest first.
_MAX_PLOTTED = 12


@dataclass(frozen=True)
class Point:
    flops_per_byte: float
    flops_per_s: float


@dataclass(frozen=True)
class Placement:
    number: int
    kernel: KernelUse
    bytes_per_s: float | None = None
    point: Point | None = None
    why_no_point: str = ""


@dataclass(frozen=True)
class Roofline:
    ceilings: Ceilings
    placements: list[Placement]
    plotted: list[tuple[Placement, Spot]]
    across: Scale
    up: Scale


def _work(profile: Profile) -> defaultdict[Symbol, list[tuple[Compiled, int]]]:
    work = defaultdict(list)
    for capture in (capture for site in profile.sites for capture in site.captures):
        for launch in capture.launches:
            if launch.compiled:
                work[launch.kernel].append((launch.compiled, capture.calls))
    return work


def _place(number: int, kernel: KernelUse, work: list[tuple[Compiled, int]], ceilings: Ceilings) -> Placement:
    moved_bytes = sum(compiled.moved_bytes * calls for compiled, calls in work)
    flops = sum((compiled.matrix_flops + compiled.vector_flops) * calls for compiled, calls in work)
    if not kernel.time_us:
        return Placement(number, kernel, why_no_point="the profiler did not time it")
    if not (moved_bytes or flops):
        return Placement(number, kernel, why_no_point="its bytes and operations were not counted")
    if not kernel.roof_fraction:
        return Placement(number, kernel, why_no_point="its counts are too rough to place it")
    compute_s = sum(least_compute_s(compiled, ceilings) * calls for compiled, calls in work)
    least_s = max(moved_bytes / ceilings.copy_bytes_per_s, compute_s)
    # `time_us` covers the launches that the profiler timed, which need not be as many as were captured. The ledger
    # keeps that count only within `roof_fraction`, so the time of the captured work is taken from there.
    time_s = least_s / kernel.roof_fraction
    if not (moved_bytes and flops):
        why = f"it has no counted {'operations' if moved_bytes else 'bytes'}"
        return Placement(number, kernel, moved_bytes / time_s, why_no_point=why)
    if number > _MAX_PLOTTED:
        why = f"it is not among the {_MAX_PLOTTED} hottest"
        return Placement(number, kernel, moved_bytes / time_s, why_no_point=why)
    point = Point(flops / moved_bytes, flops / time_s)
    return Placement(number, kernel, moved_bytes / time_s, point)


def roofline(profile: Profile) -> Roofline | None:
    if not (ceilings := profile.device.ceilings):
        return None
    work = _work(profile)
    placements = [
        _place(number, kernel, work[Symbol(file=kernel.file, name=kernel.name)], ceilings)
        for number, kernel in enumerate(profile.kernels, 1)
    ]
    points = [placement.point for placement in placements if placement.point]
    peaks = [ceilings.matrix_flops_per_s, ceilings.vector_flops_per_s]
    ridges = [peak / ceilings.copy_bytes_per_s for peak in peaks]
    across = decades([*ridges, *(point.flops_per_byte for point in points)])
    up = decades([*peaks, across.low * ceilings.copy_bytes_per_s, *(point.flops_per_s for point in points)])
    spots = callouts([(across.fraction(point.flops_per_byte), 1 - up.fraction(point.flops_per_s)) for point in points])
    plotted = list(zip((placement for placement in placements if placement.point), spots, strict=True))
    return Roofline(ceilings, placements, plotted, across, up)
