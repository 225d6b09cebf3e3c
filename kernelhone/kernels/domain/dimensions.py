"""Finds which of a call's sizes are independent, by changing them and seeing whether the baseline still runs soundly.

Equal sizes may be one dimension, or equal by chance. Different sizes may be one too, as a row and its packed form are.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kernelhone.errors import SandboxError
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.sandbox.protocol import DryRunResult, Expectation

_MAX_SIZES = 8
_MAX_TRIES = 12
_MAX_FIXED_SIZE = 4
_MAX_PARTS_TRIED = 24
_MAX_LOOSE_MEMBERS = 3
_MAX_SUBSETS = 64
_MAX_DRIVERS = 4
_SIZES_MUST_MATCH = "must match the size of tensor"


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


class DimensionFinder:
    """Searches in rounds, so that what each round needs is compiled together."""

    def __init__(self, workers: WorkerPool, site: Site, base: Probe) -> None:
        self._workers, self._site, self._base = workers, site, base
        self._members = members_by_size(site.capture(base.capture))

    def find(self) -> list[Dimension]:
        wholes = [Dimension(tuple(members)) for size, members in self._members.items() if size > 1][:_MAX_SIZES]
        found = self._free(wholes)
        tied = [whole for whole in wholes if whole not in found]
        parts = self._split(wholes)
        for whole in filter(self._may_hold_fixed_axes, wholes):
            if any(whole.overlaps(part) for part in parts):
                found, tied = ([other for other in listed if other != whole] for listed in (found, tied))
        options = {whole: self._with_companions(whole, wholes) for whole in tied}
        self._workers.compile_for_baseline(
            self._site, [probe for joined in options.values() for option in joined for probe in self._scaled(option)]
        )
        for whole in tied:
            found += itertools.islice((option for option in options[whole] if self._mends(whole, option)), 1)
            # It may only have to be at least as large as another, or a multiple of a block.
            if self._results(whole)[0].is_sound and self._is_passed_on(whole):
                found.append(whole)
        # Heads may be as many as the batch by chance, and those of keys as many as those of values too.
        found += [*parts, *self._split([part for part in parts if len(part.members) > 1])]
        found += [part for whole in wholes for part in self._around_each_driver(whole, found)]
        found += self._free(self._ones())
        return list({frozenset(dimension.members): dimension for dimension in found}.values())

    def _split(self, wholes: list[Dimension]) -> list[Dimension]:
        """The parts of these dimensions that are free by themselves. No two overlap."""
        parts = self._free([part for whole in wholes for part in self._parts(whole)])
        # Members that are too large merely go unread. So of the parts that can grow the smallest is right, and of those
        # that can only shrink the largest.
        growing = [part for part in parts if self._results(part)[0].is_sound]
        shrinking = [part for part in parts if part not in growing]
        likely = [part for part in growing if not any(set(other.members) < set(part.members) for other in growing)]
        likely += [part for part in shrinking if not any(set(other.members) > set(part.members) for other in shrinking)]
        likely.sort(key=lambda part: not all(result.is_sound for result in self._results(part)))
        found: list[Dimension] = []
        for part in likely:
            if not any(map(part.overlaps, found)):
                found.append(part)
        return found

    def _scaled(self, dimension: Dimension) -> list[Probe]:
        """Probes with the dimension doubled, and halved if it can be."""
        size = dimension.size_in(self._base)
        smaller = [size // 2] if size // 2 >= dimension.step else []
        return [dimension.resized(self._base, new) for new in (2 * size, *smaller)]

    def _results(self, dimension: Dimension) -> list[Expectation]:
        """How the baseline fares on the scaled probes, up to the first on which it strays."""
        results: list[Expectation] = []
        for probe in self._scaled(dimension):
            if not any(result.strays for result in results):
                results += self._workers.expectations(self._site, [probe], strictly=True)
        return results

    def _is_free(self, dimension: Dimension) -> bool:
        """Whether it can change by itself. The baseline may refuse one direction, but must never stray.

        A size that another tensor's must equal makes it stray in one direction, and leave a part unread in the other.
        """
        results = self._results(dimension)
        is_taken = results[0].is_sound or (results[-1].is_sound and not self._is_broadcast_when_halved(dimension))
        return is_taken and not any(result.strays for result in results)

    def _is_broadcast_when_halved(self, part: Dimension) -> bool:
        """Whether it is halved to one, which PyTorch stretches to fit an axis that it must otherwise equal."""
        rest = tuple(member for member in self._members.get(part.size, []) if member not in part.members)
        if not (rest and part.is_set_apart and part.size_in(self._base) == 2):
            return False
        sketches = self._dry_runs([self._scaled(side)[0] for side in (part, Dimension(rest, True))])
        return any(sketch.fault and _SIZES_MUST_MATCH in sketch.fault.message for sketch in sketches)

    def _free(self, options: list[Dimension]) -> list[Dimension]:
        self._workers.compile_for_baseline(self._site, [probe for option in options for probe in self._scaled(option)])
        return list(filter(self._is_free, options))

    def _mends(self, alone: Dimension, joined: Dimension) -> bool:
        """Whether the joined dimension is free, and sound in the direction in which the one alone strayed."""
        if not self._is_free(joined):
            return False
        pairs = zip(self._results(alone), self._results(joined), strict=False)
        return all(new.is_sound for old, new in pairs if old.strays)

    def _dry_runs(self, probes: list[Probe]) -> list[DryRunResult]:
        return self._workers.dry_runs(self._site, probes)

    def _accepted(
        self, options: list[Dimension], is_wanted: Callable[[Dimension], bool] = bool, count: int = _MAX_TRIES
    ) -> list[Dimension]:
        """The first few wanted options that the host code takes in some direction."""
        taken = (
            option
            for option in options
            if not all(sketch.fault for sketch in self._dry_runs(self._scaled(option))) and is_wanted(option)
        )
        return list(itertools.islice(taken, count))

    def _with_companions(self, whole: Dimension, wholes: list[Dimension]) -> list[Dimension]:
        """The dimension joined with sizes that may be its multiples, its parts, or its sums with something else."""
        others = [other for other in wholes if other != whole]
        related = [other.members for other in others if max(other.size, whole.size) % min(other.size, whole.size) == 0]
        addends = {-1, 1, *(other.size for other in others)}
        sums = [
            tuple(replace(member, fixed=other.size - whole.size) for member in other.members)
            for other in others
            if other.size - whole.size in addends
        ]
        groups = [chosen for count in (1, 2, 3) for chosen in itertools.combinations([*sums, *related], count)]
        found = [Dimension(sum(group, whole.members)) for group in groups[: 4 * _MAX_TRIES]]
        # An argument may equal the size by chance.
        axes = tuple(member for member in whole.members if member.position)
        if axes and axes != whole.members:
            found += [Dimension(sum(group, axes), is_set_apart=True) for group in [(), *groups[:_MAX_TRIES]]]
        found = [option for option in found if len({member.name for member in option.members}) == len(option.members)]
        return self._accepted(sorted(found, key=lambda option: len({member.size for member in option.members})))

    def _is_passed_on(self, part: Dimension) -> bool:
        """Whether the host code reads the part's size and launches by it."""
        base, *scaled = self._dry_runs([self._base, *self._scaled(part)])
        return any(not sketch.fault and _launched_sizes(sketch) != _launched_sizes(base) for sketch in scaled)

    def _may_hold_fixed_axes(self, whole: Dimension) -> bool:
        """Whether some members may be axes that never change, such as one with an entry for keys and one for values."""
        return whole.size <= _MAX_FIXED_SIZE and not all(result.is_sound for result in self._results(whole))

    def _parts(self, whole: Dimension) -> list[Dimension]:
        """Subsets of equal sizes which the host code reads, while it also reads one of the others or they are fixed."""

        def rest_of(part: Dimension) -> Dimension:
            return Dimension(tuple(member for member in whole.members if member not in part.members), True)

        singles = [Dimension((member,), True) for member in whole.members]
        active = [single for single in singles if self._is_passed_on(single) or not self._accepted([single])]
        may_be_fixed = self._may_hold_fixed_axes(whole)
        if len(active) < (1 if may_be_fixed else 2):
            return []
        subsets = [*self._asserted_equal(whole.members), *_subsets(whole.members)]
        options = [Dimension(subset, True) for subset in dict.fromkeys(subsets)]
        options = [option for option in options if 0 < len(option.members) < len(whole.members)]
        return self._accepted(
            options,
            lambda part: self._is_passed_on(part) and (may_be_fixed or self._is_passed_on(rest_of(part))),
            _MAX_PARTS_TRIED,
        )

    def _asserted_equal(self, members: tuple[Member, ...]) -> list[tuple[Member, ...]]:
        """The groups of members that the host code takes only if they change together."""
        groups: list[tuple[Member, ...]] = []
        left = list(members)
        while left:
            group = self._completed([left.pop(0)], left)
            groups += [tuple(sorted(group, key=members.index))] if group[1:] else []
            left = [member for member in left if member not in group]
        return groups

    def _completed(self, group: list[Member], others: list[Member]) -> list[Member]:
        """The group, with each other member that takes its change past one more of the host code's assertions."""

        def doubled(members: list[Member]) -> Probe:
            return self._scaled(Dimension(tuple(members), True))[0]

        if not self._dry_runs([doubled(group)])[0].fault:
            return group
        calls = [call_of(self._site, doubled([*group, *added])) for added in ([], *([other] for other in others))]
        with contextlib.suppress(SandboxError):
            now, *reached = self._workers.baseline.compiler.progress(call_of(self._site, self._base), calls)
            if max(reached, default=0) > now:
                best = others[reached.index(max(reached))]
                return self._completed([*group, best], [other for other in others if other != best])
        return []

    def _around_each_driver(self, whole: Dimension, found: list[Dimension]) -> list[Dimension]:
        """Each member by which the host launches, with the fewest others that must grow when it does.

        It is for those that the dimensions found so far change only together with another such member.
        """

        def can_grow(members: list[Member]) -> bool:
            doubled = self._scaled(Dimension(tuple(members), True))[0]
            is_taken = not self._dry_runs([doubled])[0].fault
            return is_taken and self._workers.expectations(self._site, [doubled], strictly=True)[0].is_sound

        drivers = [member for member in whole.members if self._is_passed_on(Dimension((member,), True))]
        parts = []
        for driver in drivers[:_MAX_DRIVERS] if len(drivers) > 1 else ():
            is_apart = any({*dimension.members} & {*drivers} == {driver} for dimension in found)
            members = [member for member in whole.members if member == driver or member not in drivers]
            if is_apart or not can_grow(members):
                continue
            for other in [member for member in members if member != driver]:
                fewer = [member for member in members if member != other]
                members = fewer if can_grow(fewer) else members
            parts.append(Dimension(tuple(members), True))
        return self._free(parts)

    def _ones(self) -> list[Dimension]:
        """For each position, the first set of axes of size one that can grow. The others are for broadcasting."""
        ones, found = self._members.get(1, []), list[Dimension]()
        for axis in dict.fromkeys(member.position[0] for member in ones if member.position):
            alike = [member for member in ones if member.position and member.position[0] == axis]
            # A vector of one length or one slot belongs to a batch of one.
            sets = [[member for member in alike if not member.is_alone], alike, ones, *([member] for member in alike)]
            options = [Dimension(members, True) for members in dict.fromkeys(map(tuple, sets)) if members]
            growing = (option for option in self._accepted(options, self._is_passed_on) if self._free([option]))
            found += itertools.islice(growing, 1)
        return found


def _launched_sizes(sketch: DryRunResult) -> list[object]:
    """A call's grids and integer arguments. A stride follows any tensor's size, so it shows nothing."""
    return [
        (launch.grid, [value for name, value in launch.scalars.items() if "stride" not in name.lower()])
        for launch in sketch.launches
    ]


def _subsets(members: tuple[Member, ...]) -> list[tuple[Member, ...]]:
    """Subsets that may be a dimension of their own, the likeliest first."""
    # A vector or an argument may go with any axis of the larger tensors.
    loose = [member for member in members if member.position in (None, (0, -1))][:_MAX_LOOSE_MEMBERS]
    extras = [chosen for count in range(len(loose) + 1) for chosen in itertools.combinations(loose, count)]
    axes = [(member, member.position) for member in members if member.position and member not in loose]
    groups = [
        [member for member, position in axes if position[end] == axis]
        for end in (0, 1)
        for axis in dict.fromkeys(position[end] for _, position in axes)
    ]
    # Keys and values have one shape, and change together.
    names = dict.fromkeys(member.twins for member, _ in axes)
    twins = [[member for member, _ in axes if member.twins == name] for name in names]
    groups += [[*itertools.chain(*chosen)] for count in (1, 2, 3) for chosen in itertools.combinations(twins, count)]
    cuts = [part for cut in range(1, len(members)) for part in (members[:cut], members[cut:])]
    joined = (tuple(sorted([*group, *extra], key=members.index)) for group in groups for extra in extras)
    likely, half = list(dict.fromkeys(joined))[:_MAX_SUBSETS], _MAX_SUBSETS // 2
    return [*likely[:half], *cuts, *((member,) for member in members), *likely[half:]]
