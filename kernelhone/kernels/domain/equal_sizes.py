"""Divides the axes and arguments of one size into the dimensions that are equal only by chance."""

import itertools

from kernelhone.kernels.domain.dimensions import Dimension, Member, with_twins
from kernelhone.kernels.domain.resizer import Resizer

_MAX_FIXED_SIZE = 4
_MAX_PARTS_TRIED = 24
_MAX_LOOSE_MEMBERS = 3
_MAX_SUBSETS = 64
_MAX_DRIVERS = 4


def split(resizer: Resizer, wholes: list[Dimension]) -> list[Dimension]:
    """The parts of these dimensions that are free by themselves. No two overlap."""
    parts = resizer.free([part for whole in wholes for part in _parts(resizer, whole)])
    # Members that are too large merely go unread. So of the parts that can grow the smallest is right, and of those
    # that can only shrink the largest.
    growing = [part for part in parts if resizer.results(part)[0].is_sound]
    shrinking = [part for part in parts if part not in growing]
    likely = [part for part in growing if not any(set(other.members) < set(part.members) for other in growing)]
    likely += [part for part in shrinking if not any(set(other.members) > set(part.members) for other in shrinking)]
    likely.sort(key=lambda part: not all(result.is_sound for result in resizer.results(part)))
    found: list[Dimension] = []
    for part in likely:
        if not any(map(part.overlaps, found)):
            found.append(part)
    return found


def may_hold_fixed_axes(resizer: Resizer, whole: Dimension) -> bool:
    """Whether some members may be axes that never change, such as one with an entry for keys and one for values."""
    return whole.size <= _MAX_FIXED_SIZE and not all(result.is_sound for result in resizer.results(whole))


def _parts(resizer: Resizer, whole: Dimension) -> list[Dimension]:
    """Subsets of equal sizes which the host code reads, while it also reads one of the others or they are fixed."""

    def rest_of(part: Dimension) -> Dimension:
        return Dimension(tuple(member for member in whole.members if member not in part.members), True)

    singles = [Dimension((member,), True) for member in whole.members]
    active = [single for single in singles if resizer.is_passed_on(single) or not resizer.accepted([single])]
    may_be_fixed = may_hold_fixed_axes(resizer, whole)
    if len(active) < (1 if may_be_fixed else 2):
        return []
    subsets = [*_asserted_equal(resizer, whole.members), *_subsets(whole.members)]
    options = [Dimension(subset, True) for subset in dict.fromkeys(subsets)]
    options = [option for option in options if 0 < len(option.members) < len(whole.members)]
    return resizer.accepted(
        options,
        lambda part: resizer.is_passed_on(part) and (may_be_fixed or resizer.is_passed_on(rest_of(part))),
        _MAX_PARTS_TRIED,
    )


def _asserted_equal(resizer: Resizer, members: tuple[Member, ...]) -> list[tuple[Member, ...]]:
    """The groups of members that the host code takes only if they change together."""
    groups: list[tuple[Member, ...]] = []
    left = list(members)
    while left:
        group = _completed(resizer, [left.pop(0)], left)
        groups += [tuple(sorted(group, key=members.index))] if group[1:] else []
        left = [member for member in left if member not in group]
    return groups


def _completed(resizer: Resizer, group: list[Member], others: list[Member]) -> list[Member]:
    """The group, with each other member that takes its change past one more of the host code's assertions."""
    if not resizer.dry_runs([resizer.doubled(group)])[0].fault:
        return group
    now, *reached = resizer.progress([group, *([*group, other] for other in others)])
    if max(reached, default=0) <= now:
        return []
    best = others[reached.index(max(reached))]
    return _completed(resizer, [*group, best], [other for other in others if other != best])


def around_each_driver(resizer: Resizer, whole: Dimension, found: list[Dimension]) -> list[Dimension]:
    """Each member by which the host launches, with the fewest others that must grow when it does.

    It is for those that the dimensions found so far change only together with another such member.
    """
    drivers = [member for member in whole.members if resizer.is_passed_on(Dimension((member,), True))]
    parts = []
    for driver in drivers[:_MAX_DRIVERS] if len(drivers) > 1 else ():
        is_apart = any({*dimension.members} & {*drivers} == {driver} for dimension in found)
        members = [member for member in whole.members if member == driver or member not in drivers]
        if is_apart or not resizer.can_grow(members):
            continue
        for other in [member for member in members if member != driver]:
            fewer = [member for member in members if member != other]
            members = fewer if resizer.can_grow(fewer) else members
        parts.append(Dimension(tuple(members), True))
    return resizer.free(parts)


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
    twins = with_twins(member for member, _ in axes)
    groups += [[*itertools.chain(*chosen)] for count in (1, 2, 3) for chosen in itertools.combinations(twins, count)]
    cuts = [part for cut in range(1, len(members)) for part in (members[:cut], members[cut:])]
    joined = (tuple(sorted([*group, *extra], key=members.index)) for group in groups for extra in extras)
    likely, half = list(dict.fromkeys(joined))[:_MAX_SUBSETS], _MAX_SUBSETS // 2
    return [*likely[:half], *cuts, *((member,) for member in members), *likely[half:]]
