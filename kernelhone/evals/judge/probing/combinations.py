"""Combines changes that are each within the domain. Many faults need two at once, such as a bias and a ragged size."""

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kernelhone.domain import EMPTYING
from kernelhone.evidence import Probe

# The chance that a combination has a change of each kind. Any other kind has an even chance.
_CHANCES = {"values": 0.4, "layout": 0.15, "dtypes": 0.2, "trainable": 0.3, "backward": 0.3}
_MAX_OF_A_KIND = 3
_COMBINED_VALUES = ("shifted", "negative", "sparse")


def _difference(probe: Probe, base: Probe) -> dict[str, Any]:
    """The arguments of `base.changed` that give the probe."""
    found = {}
    for name, value in probe:
        if value != (old := getattr(base, name)):
            is_table = isinstance(value, dict)
            found[name] = dict(entry for entry in value.items() if entry not in old.items()) if is_table else value
    return {name: value for name, value in found.items() if value != {}}


def _kind(change: dict[str, Any]) -> str | None:
    """What a change is to. Two of one kind are never combined, and None stands for one that is not combined at all."""
    is_extreme = "values" in change and (change["values"] not in _COMBINED_VALUES or len(change) > 1)
    sizes = {**change.get("sizes", {}), **change.get("dimensions", {})}
    if (
        not change
        or is_extreme
        or 0 in sizes.values()
        or change.keys() & {"stale", "unread", "rank", "new_axes", "autotune_config"}
    ):
        return None
    if len(change.keys() & {"patterns", "dtypes"}) > 1:
        return None
    if given := change.get("given"):
        return str(given[0].name)
    for name in ("patterns", "arguments"):
        if name in change:
            return f"{name} {next(iter(change[name]))}"
    return str(sorted(map(str, sizes))) if sizes else next((name for name in _CHANCES if name in change), None)


def _by_kind(base: Probe, singles: list[Probe]) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict[str, list[dict[str, Any]]](list)
    for change in (_difference(probe, base) for probe in singles):
        if change.get("values") == "shifted" and len(change) > 1:
            del change["values"]
        if kind := _kind(change):
            found[kind].append(change)
    return found


def with_each_option(base: Probe, other: Probe, singles: list[Probe]) -> Iterator[Probe]:
    """The other probe, and then that with each change of an option, of a pattern or of the gradients in turn."""
    yield other
    for changes in _by_kind(base, singles).values():
        chosen = [change for change in changes if change.keys() <= {"arguments", "given", "patterns", "trainable"}]
        yield from (other.changed(**change) for change in chosen[:_MAX_OF_A_KIND])


def pairs(base: Probe, singles: list[Probe]) -> Iterator[Probe]:
    """Each pattern that leaves a kernel nothing to work on, with the first changes of each option."""
    changes = [change for changes in _by_kind(base, singles).values() for change in changes]
    empty = [
        change for change in changes if change.keys() == {"patterns"} and EMPTYING & {*change["patterns"].values()}
    ]
    for kind in _by_kind(base, singles).values():
        options = [change for change in kind if change.keys() <= {"arguments", "given"}]
        yield from (base.changed(**option).changed(**pattern) for option in options[:2] for pattern in empty)


def combinations(base: Probe, singles: list[Probe]) -> Iterator[Probe]:
    """An endless, seeded series of combinations. The first turns on every option that was off."""
    by_kind, everything = _by_kind(base, singles), base
    for change in (changes[0] for changes in by_kind.values()):
        if "given" in change or any(value is True for value in change.get("arguments", {}).values()):
            everything = everything.changed(**change)
    yield everything.changed(backward="from every output") if "backward" in by_kind else everything
    generator = random.Random(0)
    while True:
        probe = base.changed(seed=generator.randrange(1000))
        resized: set[int | str] = set()
        for kind, changes in by_kind.items():
            change = generator.choice(changes)
            # Sizes that were changed together fit each other only as long as no other change moves one of them.
            sizes = {*change.get("sizes", {}), *change.get("dimensions", {})}
            if generator.random() < _CHANCES.get(kind, 0.5) and resized.isdisjoint(sizes):
                probe, resized = probe.changed(**change), resized | sizes
        yield probe
