"""Finds which of a call's sizes are independent, by changing them and seeing whether the baseline still runs soundly.

Equal sizes may be one dimension, or equal by chance. Different sizes may be one too, as a row and its packed form are.
"""

import itertools
from dataclasses import replace

from kernelhone.kernels.domain.dimensions import Dimension
from kernelhone.kernels.domain.equal_sizes import around_each_driver, may_hold_fixed_axes, split
from kernelhone.kernels.domain.resizer import MAX_TRIES, Resizer

_MAX_SIZES = 8


def find_dimensions(resizer: Resizer) -> list[Dimension]:
    """Searches in rounds, so that what each round needs is compiled together."""
    wholes = [Dimension(tuple(members)) for size, members in resizer.members.items() if size > 1][:_MAX_SIZES]
    found = resizer.free(wholes)
    tied = [whole for whole in wholes if whole not in found]
    parts = split(resizer, wholes)
    for whole in wholes:
        if may_hold_fixed_axes(resizer, whole) and any(whole.overlaps(part) for part in parts):
            found, tied = ([other for other in listed if other != whole] for listed in (found, tied))
    options = {whole: _with_companions(resizer, whole, wholes) for whole in tied}
    resizer.compile_ahead([option for joined in options.values() for option in joined])
    for whole in tied:
        found += itertools.islice((option for option in options[whole] if _mends(resizer, whole, option)), 1)
        # It may only have to be at least as large as another, or a multiple of a block.
        if resizer.results(whole)[0].is_sound and resizer.is_passed_on(whole):
            found.append(whole)
    # Heads may be as many as the batch by chance, and those of keys as many as those of values too.
    found += [*parts, *split(resizer, [part for part in parts if len(part.members) > 1])]
    found += [part for whole in wholes for part in around_each_driver(resizer, whole, found)]
    found += resizer.free(_ones(resizer))
    return list({frozenset(dimension.members): dimension for dimension in found}.values())


def _mends(resizer: Resizer, alone: Dimension, joined: Dimension) -> bool:
    """Whether the joined dimension is free, and sound in the direction in which the one alone strayed."""
    if not resizer.is_free(joined):
        return False
    pairs = zip(resizer.results(alone), resizer.results(joined), strict=False)
    return all(new.is_sound for old, new in pairs if old.strays)


def _with_companions(resizer: Resizer, whole: Dimension, wholes: list[Dimension]) -> list[Dimension]:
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
    found = [Dimension(sum(group, whole.members)) for group in groups[: 4 * MAX_TRIES]]
    # An argument may equal the size by chance.
    axes = tuple(member for member in whole.members if member.position)
    if axes and axes != whole.members:
        found += [Dimension(sum(group, axes), is_set_apart=True) for group in [(), *groups[:MAX_TRIES]]]
    found = [option for option in found if len({member.name for member in option.members}) == len(option.members)]
    return resizer.accepted(sorted(found, key=lambda option: len({member.size for member in option.members})))


def _ones(resizer: Resizer) -> list[Dimension]:
    """For each position, the first set of axes of size one that can grow. The others are for broadcasting."""
    ones, found = resizer.members.get(1, []), list[Dimension]()
    for axis in dict.fromkeys(member.position[0] for member in ones if member.position):
        alike = [member for member in ones if member.position and member.position[0] == axis]
        # A vector of one length or one slot belongs to a batch of one.
        sets = [[member for member in alike if not member.is_alone], alike, ones, *([member] for member in alike)]
        options = [Dimension(members, True) for members in dict.fromkeys(map(tuple, sets)) if members]
        growing = (option for option in resizer.accepted(options, resizer.is_own_dimension) if resizer.free([option]))
        found += itertools.islice(growing, 1)
    return found
