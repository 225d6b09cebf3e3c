"""A dimension is a set of axes and integer arguments whose sizes change together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelhone.evidence import Capture, Probe


@dataclass(frozen=True)
class Member:
    """One axis of a tensor, or an integer argument. `position` counts from both ends, and an argument has none."""

    name: str
    size: int
    position: tuple[int, int] | None = None
    # Whether its tensor has a single element.
    is_alone: bool = False
    # This is the same for the same axis of all tensors of one shape.
    twins: str = ""
    # The part of its size that stays, as when it is the sum of this dimension and another.
    fixed: int = 0


@dataclass(frozen=True)
class Dimension:
    """Members that must change in proportion. If `is_set_apart`, other members have the same size and stay."""

    members: tuple[Member, ...]
    is_set_apart: bool = False

    @property
    def size(self) -> int:
        """The captured size of the largest member."""
        return max(member.size for member in self.members if not member.fixed)

    @property
    def step(self) -> int:
        """What that size must be a multiple of, for the smaller members to follow."""
        return self.size // math.gcd(*(member.size - member.fixed for member in self.members))

    @property
    def positions(self) -> set[tuple[int, int]]:
        return {member.position for member in self.members if member.position}

    @property
    def is_innermost(self) -> bool:
        """Whether it is the width of some tensor's rows."""
        return any(first > 0 and last == -1 for first, last in self.positions)

    def overlaps(self, other: "Dimension") -> bool:
        return not {member.name for member in self.members}.isdisjoint(member.name for member in other.members)

    def size_in(self, probe: Probe) -> int:
        largest = next(member for member in self.members if member.size == self.size)
        return probe.dimensions.get(largest.name, probe.sizes.get(largest.size, largest.size))

    def resized(self, probe: Probe, size: int) -> Probe:
        """The probe with this dimension at that size, or at the next one that its members can follow."""
        size = -(-size // self.step) * self.step
        new = {member: (member.size - member.fixed) * size // self.size + member.fixed for member in self.members}
        if self.is_set_apart:
            return probe.changed(dimensions={member.name: value for member, value in new.items()})
        return probe.changed(sizes={member.size: value for member, value in new.items()})

    def __str__(self) -> str:
        return " and ".join(member.name for member in self.members)


def with_others_cut(probe: Probe, kept: Dimension, dimensions: list[Dimension]) -> Iterator[Probe]:
    """The probe, and then the same with more and more of its other sizes cut, to make room for the kept one."""
    yield probe
    others = [other for other in dimensions if not other.is_set_apart and not other.overlaps(kept)]
    for other in sorted(others, key=lambda other: (other.is_innermost, -other.size_in(probe))):
        floor = 16 if other.is_innermost else 2
        while other.size_in(probe) > max(floor, other.step):
            probe = other.resized(probe, max(floor, other.size_in(probe) // 8))
            yield probe
            if other.size_in(probe) < floor + other.step:
                break


def members_by_size(capture: Capture) -> dict[int, list[Member]]:
    """The axes and the integer arguments of each size, those of the largest tensors first."""
    found = defaultdict[int, list[Member]](list)
    for tensor, domain in zip(capture.tensors, capture.domains, strict=True):
        for axis, size in enumerate(tensor.shape):
            size -= domain.kind == "offsets"
            name, position = f"{domain.name}.shape[{axis}]", (axis, axis - len(tensor.shape))
            found[size].append(Member(name, size, position, tensor.elements == 1, f"{tensor.shape} {axis}"))
    bounds = [domain.bound for domain in capture.domains]
    for name, value in capture.options.items():
        if type(value) is int and value > 1 and (value in found or [value] in bounds):
            found[value].append(Member(name, value))
    by_bytes = sorted(capture.tensors, key=lambda tensor: -tensor.stored_bytes)
    order = dict.fromkeys([*(size for tensor in by_bytes for size in tensor.shape), *found])
    return {size: found[size] for size in order if size and size in found}


def with_twins(members: Iterable[Member]) -> list[list[Member]]:
    """The axes, grouped so that tensors of one shape, such as keys and values, change together."""
    groups = defaultdict[str, list[Member]](list)
    for member in members:
        groups[member.twins].append(member)
    return list(groups.values())
