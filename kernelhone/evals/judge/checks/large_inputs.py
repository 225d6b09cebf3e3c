"""Checks calls that are too large to run, for 32-bit overflow and for the limits of the grid.

The host code runs on meta tensors, which have sizes and no memory, and the IR of its launches is analysed.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.checker import ProbeFailure
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.ir.range_analysis import overflowing_offset
from kernelhone.kernels.measure.input_generation import Sizes, resized_bytes, with_related_sizes
from kernelhone.kernels.measure.worker_pool import Version, call_of, compile_limit_s
from kernelhone.sandbox.protocol import Call, Compilation

GRID_LIMITS = (2**31 - 1, 65535, 65535)
# This is 1.5 times what 32 bits can index, so that the offsets that overflow are not just a masked tail.
_ELEMENTS = 3 << 30
_ROWS = 70_000
# A batch is never as long as that, but its product with a few heads may be.
_BATCH = 11_000
_MAX_WIDE_TENSORS = 2
# Host code that raises one of these exceptions is refusing the call on purpose.
_REFUSALS = ("AssertionError", "ValueError")


def is_oversized(capture: Capture, probe: Probe) -> bool:
    """Whether the probe is one for this check, and must not really be run."""
    return (
        probe.layout == "wide"
        or resized_bytes(capture, probe.sizes) > max(capture.stored_bytes, 1 << 30)
        or any(0 <= new - count < 16 for new in probe.sizes.values() for count in (_ROWS, _BATCH))
    )


def _counts_rows(capture: Capture, size: int) -> bool:
    """Whether the size is the longest outer axis of a tensor of data, as a count of tokens is."""
    shapes = [
        tensor.shape for tensor in capture.tensors if tensor.shape and (tensor.is_float or tensor.item_bytes == 1)
    ]
    return not any(len(shape) > 2 for shape in shapes) or any(size == max(shape[:-1], default=0) for shape in shapes)


def _probes(capture: Capture) -> Iterator[Probe]:
    sizes, largest = Sizes(capture), max(capture.tensors, key=lambda tensor: tensor.elements)
    for size in dict.fromkeys([*sizes.outer, *largest.shape[:1]]):
        holder = max((tensor for tensor in capture.tensors if size in tensor.shape), key=lambda tensor: tensor.elements)
        if size > 1 and holder.elements:
            axes = "outer" if size in sizes.inner else "all"
            for new in (_ROWS if _counts_rows(capture, size) else _BATCH, _ELEMENTS // (holder.elements // size)):
                # With the same remainder, Triton can reuse the kernel that it has compiled.
                yield Probe(capture=capture.id, sizes={size: new + (size - new) % 16}, axes=axes)
    # A few scales are no view of a tensor of billions of elements.
    matrices = [
        index
        for index, tensor in enumerate(capture.tensors)
        if tensor.is_float and tensor.shape[1:] and tensor.shape[-1] > 1 and 4 * tensor.elements >= largest.elements
    ]
    yield from (Probe(capture=capture.id, layout="wide", only=index) for index in matrices[:_MAX_WIDE_TENSORS])


def _site_probes(case: GateInput, site: Site) -> list[Probe]:
    return [probe for capture in representatives(case, site) for probe in _probes(capture)]


def _flaw(capture: Capture, probe: Probe, compilation: Compilation) -> str:
    """Why a compiled call would pass a limit of the grid or overflow an offset, or "" if it would not."""
    # An index may point to the last row of a table that has grown.
    index_sizes = {size for tensor in capture.tensors if not tensor.is_float for size in tensor.shape}
    index = next((new - 1 for old, new in probe.sizes.items() if old not in index_sizes), None)
    is_plausible = all(new < _ROWS or _counts_rows(capture, old) for old, new in probe.sizes.items())
    for launch in compilation.launches:
        for axis, (size, limit) in enumerate(zip(launch.grid, GRID_LIMITS, strict=False)):
            if size > limit and is_plausible:
                return f"`{launch.kernel.name}` would need {size} programs on axis {axis}, which stops at {limit}"
        if (
            launch.artifact
            and (offset := overflowing_offset(launch.artifact.ttir, launch, index, launch.inputs)) is not None
        ):
            return f"`{launch.kernel.name}` would reach an offset of {offset} by way of 32 bits, which overflow"
    return ""


def _compile(version: Version, site: Site, probes: list[Probe], describe: bool = True) -> list[Compilation]:
    jobs: list[tuple[Call, str | None]] = [(call_of(site, probe), None) for probe in probes]
    return version.compiler.compile(jobs, describe=describe, meta=True, within_s=compile_limit_s())


@contextlib.contextmanager
def compiling_ahead(case: GateInput, site: Site) -> Iterator[None]:
    """Compiles the oversized calls in the background, while the body of the `with` runs other probes.

    It does so only without a GPU, where the compilers are workers of their own and would be idle.
    """

    def compile_all() -> None:
        with contextlib.suppress(SandboxError):
            for version in versions:
                _compile(version, site, probes, describe=False)

    probes = _site_probes(case, site)
    versions = [
        version for version in (case.workers.baseline, case.candidate_version) if version.compiler is not version.runner
    ]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, compile_all)
        yield


def check(case: GateInput, site: Site, only: Probe | None = None) -> ProbeFailure | None:
    """Returns the first oversized call on which the candidate has a flaw and the baseline has none."""
    probes = [only] if only else _site_probes(case, site)
    try:
        baseline = dict(enumerate(_compile(case.workers.baseline, site, probes)))
        for number in [number for number, compilation in baseline.items() if compilation.fault]:
            if related := with_related_sizes(site.capture(probes[number].capture), probes[number]):
                probes[number], baseline[number] = related, _compile(case.workers.baseline, site, [related])[0]
        ran = [(probes[number], compilation) for number, compilation in baseline.items() if not compilation.fault]
        valid = [probe for probe, compilation in ran if not _flaw(site.capture(probe.capture), probe, compilation)]
        compiled = _compile(case.candidate_version, site, valid)
    except SandboxError as error:
        case.candidate.unchecked.append(f"32-bit overflow and grid limits in `{site.root.name}`: {error}")
        return None
    causes = [compilation.fault.message for compilation in baseline.values() if compilation.fault and not ran]
    for probe, compilation in zip(valid, compiled, strict=True):
        fault = compilation.fault
        refusal = f"it refuses the call: {fault.message}" if fault and fault.exception in _REFUSALS else ""
        if flaw := _flaw(site.capture(probe.capture), probe, compilation) or refusal:
            return ProbeFailure(site, probe, flaw, cost_a_worker=False)
        if fault:
            causes.append(fault.message)
    if causes:
        case.candidate.unchecked.append(f"32-bit overflow and grid limits in `{site.root.name}`: {causes[0]}")
    return None
