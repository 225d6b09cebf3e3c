"""Axes that a site broadcasts: those that may be one though they were not, and those that were one and need not be."""

import itertools
from collections.abc import Iterator

from kernelhone.evidence import Capture, Probe
from kernelhone.kernels.domain.dimensions import Dimension, Member, with_twins
from kernelhone.kernels.domain.source import SourceEvidence

_MAX_GROUPS = 4


def _resized(base: Probe, axes: list[Member], size: int) -> Probe:
    return base.changed(dimensions={axis.name: size for axis in axes})


def cut_to_one(capture: Capture, base: Probe, members: list[Member], source: SourceEvidence) -> list[Probe]:
    """Each axis of a smaller tensor that the source speaks of broadcasting, at size one: alone, and with its twins."""
    largest = max(tensor.elements for tensor in capture.tensors)
    names = {
        f"{own.name}.shape[{axis}]"
        for own, tensor in zip(capture.domains, capture.tensors, strict=True)
        for axis, size in enumerate(tensor.shape)
        if size > 1 and tensor.elements < largest and source.may_broadcast(own.name)
    }
    together = [group for group in with_twins(member for member in members if member.name in names) if group[1:]]
    alone = [base.changed(dimensions={name: 1}) for name in sorted(names)]
    return alone + [_resized(base, group, 1) for group in together]


def filled_out(base: Probe, members: list[Member], dimensions: list[Dimension]) -> Iterator[list[Probe]]:
    """For each axis of one that is no dimension of its own, the probes that give it the size of each dimension."""
    known = {member for dimension in dimensions for member in dimension.members}
    ones = (member for member in members if member.size == 1 and not member.is_alone and member not in known)
    sizes = sorted({dimension.size_in(base) for dimension in dimensions} - {1})
    for group in itertools.islice(with_twins(ones), _MAX_GROUPS):
        yield [_resized(base, group, size) for size in sizes]
