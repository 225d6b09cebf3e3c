"""Searches many rewrites at once: all their seeds first, then around the best configs of the most promising."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

from kernelhone import cancel
from kernelhone.kernels.constants.places import OPTIONS
from kernelhone.kernels.rewrites.change import Config, Tunable
from kernelhone.kernels.tuning.evaluate import SAME_SPEED, T, Variant

# How many rewrites each round refines. The first round takes many, since an untuned structure may be slow.
_WIDTHS = (8, 4, 2, 2, 1, 1, 1, 1)
# After the first round, only this many of the best rewrites are refined.
_FOLLOWED = 4
_SMALL_SPACE = 8
_FAR_BEHIND, _WORTH_CHECKING = 0.7, 0.9
_SCATTERED, _SCATTER_STEPS = 16, 2
# A parameter's name, and whether its value grows.
_Step = tuple[str, bool]


def _steps(rewrite: Tunable, config: Config) -> list[_Step]:
    """How the config departs from the present code in numbers that may change results. Launch options do not."""
    changed = (name for name, value in rewrite.current.items() if config[name] != value and name not in OPTIONS)
    return [(name, config[name] > rewrite.current[name]) for name in changed]


def _first_configs(rewrite: Tunable) -> list[Config]:
    return [*rewrite.seeds, *(neighbours(rewrite.search_space, rewrite.current) if rewrite.current else [])]


def neighbours(search_space: dict[str, list[int]], centre: Config) -> list[Config]:
    """The configs one step from `centre`, or all configs if the space is small.

    A step changes one parameter, either alone or together with `num_warps`, which keeps each thread's work the same.
    """
    if math.prod(map(len, search_space.values())) <= _SMALL_SPACE:
        return [dict(zip(search_space, values, strict=True)) for values in itertools.product(*search_space.values())]

    def stepped(name: str, step: int) -> Config:
        beyond = sorted(value for value in search_space[name] if (value - centre[name]) * step > 0)[::step]
        return {name: beyond[0]} if beyond else {}

    steps = [stepped(name, step) for name in search_space for step in (-1, 1)]
    if "num_warps" in search_space:
        steps += [stepped(name, step) | stepped("num_warps", step) for name in search_space for step in (-1, 1)]
    return [centre | step for step in steps if step]


@dataclass
class Search(Generic[T]):
    """A local search. `tried` holds each rewrite's variants, and may start with those of an earlier search."""

    evaluate: Callable[[list[Variant[T]]], None]
    out_of_time: Callable[[], bool]
    avoid: Callable[[T, Config], bool] = lambda rewrite, config: False
    tried: dict[T, list[Variant[T]]] = field(default_factory=dict)
    passes: Callable[[Variant[T]], bool] = lambda variant: True
    # For each step that was checked alone, the value at which it failed, or None if it passed.
    _ends: dict[tuple[T, _Step], int | None] = field(default_factory=dict)

    def run(self, rewrites: list[T]) -> list[Variant[T]]:
        """Returns the variants that ran, the one that saves the most time first."""
        for variant in (variant for rewrite in rewrites for variant in self.tried.get(rewrite, [])):
            self._note_check(variant)
        self._try([(rewrite, config) for rewrite in rewrites for config in _first_configs(rewrite)])
        for number, width in enumerate(_WIDTHS):
            ranked = sorted(rewrites, key=self._best_saving_us, reverse=True)
            hopeful = list(filter(self._gains if number else self._might_gain, ranked))
            unfinished = [rewrite for rewrite in hopeful[: _FOLLOWED if number else None] if self._next(rewrite)]
            wanted = [(rewrite, config) for rewrite in unfinished[:width] for config in self._next(rewrite)]
            if not number:
                # The first configs are new again if there was no time to compile them.
                wanted += [(rewrite, config) for rewrite in rewrites for config in _first_configs(rewrite)]
                wanted += [(rewrite, config) for rewrite in rewrites for config in self._scattered(rewrite)]
            self._try(wanted)
        return sorted(
            (variant for rewrite in rewrites for variant in self._timed(rewrite)), key=lambda variant: -variant.saved_us
        )

    def _timed(self, rewrite: T) -> list[Variant[T]]:
        return [
            variant
            for variant in self.tried.get(rewrite, [])
            if variant.times_us and not self._is_ruled_out(rewrite, variant.config)
        ]

    def _best_saving_us(self, rewrite: T) -> float:
        """The rewrite's best saving so far. If all its seeds failed, it is 0, since other numbers may yet work."""
        return max((variant.saved_us for variant in self._timed(rewrite)), default=0)

    def _might_gain(self, rewrite: T) -> bool:
        return (
            bool(rewrite.current) or max((variant.speedup for variant in self._timed(rewrite)), default=1) > _FAR_BEHIND
        )

    def _gains(self, rewrite: T) -> bool:
        return any(variant.speedup > SAME_SPEED for variant in self._timed(rewrite))

    def _next(self, rewrite: T) -> list[Config]:
        best = self._best(rewrite)
        centre = (
            best.config if best and (best.saved_us > 0 or not rewrite.current) else rewrite.current or rewrite.seeds[0]
        )
        return [config for config in neighbours(rewrite.search_space, centre) if self._is_new(rewrite, config)]

    def _scattered(self, rewrite: T) -> list[Config]:
        """Configs at random, some steps from the present one. Sizes that only gain together are found this way."""
        if len(rewrite.current) < 2 or math.prod(map(len, rewrite.search_space.values())) <= _SMALL_SPACE:
            return []
        draw, near = random.Random(0), {}
        for name, values in rewrite.search_space.items():
            middle = values.index(rewrite.current[name])
            near[name] = values[max(0, middle - _SCATTER_STEPS) : middle + _SCATTER_STEPS + 1]
        drawn = ({name: draw.choice(values) for name, values in near.items()} for _ in range(16 * _SCATTERED))
        # A later search of the same code draws the same ones, and so has nothing new to time.
        fitting = (config for config in drawn if rewrite.fits_registers(config))
        distinct = {str(config): config for config in fitting if not self._is_ruled_out(rewrite, config)}
        return list(distinct.values())[:_SCATTERED]

    def _is_past_an_end(self, rewrite: T, config: Config) -> bool:
        ends = ((step, self._ends.get((rewrite, step))) for step in _steps(rewrite, config))
        return any(end and (config[name] >= end if is_up else config[name] <= end) for (name, is_up), end in ends)

    def _check(self, rewrite: T) -> None:
        """Finds which numbers are free by checking each step alone, and then checks variants until the best passes."""
        for variant in self._timed(rewrite):
            steps = _steps(rewrite, variant.config)
            if len(steps) == 1 and (rewrite, steps[0]) not in self._ends and variant.speedup > _WORTH_CHECKING:
                self._check_one(variant)
        while (best := self._best(rewrite)) and best.speedup > SAME_SPEED and not best.is_right:
            self._check_one(best)

    def _check_one(self, variant: Variant[T]) -> None:
        variant.is_right = self.passes(variant)
        if not variant.is_right:
            variant.times_us.clear()
        self._note_check(variant)

    def _note_check(self, variant: Variant[T]) -> None:
        if variant.is_right is not None and len(steps := _steps(variant.rewrite, variant.config)) == 1:
            key = variant.rewrite, steps[0]
            self._ends[key] = self._ends.get(key) if variant.is_right else variant.config[steps[0][0]]

    def _best(self, rewrite: T) -> Variant[T] | None:
        return max(self._timed(rewrite), key=lambda variant: variant.saved_us, default=None)

    def _is_new(self, rewrite: T, config: Config) -> bool:
        known = [variant.config for variant in self.tried.get(rewrite, [])]
        if rewrite.current:
            known.append(rewrite.current)
        return config not in known and rewrite.fits_registers(config) and not self._is_ruled_out(rewrite, config)

    def _is_ruled_out(self, rewrite: T, config: Config) -> bool:
        return self.avoid(rewrite, config) or self._is_past_an_end(rewrite, config)

    def _try(self, wanted: list[tuple[T, Config]]) -> None:
        if self.out_of_time():
            return
        variants = []
        for rewrite, config in wanted:
            if self._is_new(rewrite, config):
                variants.append(Variant(rewrite, config))
                self.tried.setdefault(rewrite, []).append(variants[-1])
        with cancel.optional() as allowance:
            if variants:
                self.evaluate(variants)
            for rewrite in dict.fromkeys(rewrite for rewrite, _ in wanted):
                self._check(rewrite)
        for variant in variants:
            # A variant that was timed on only some of the calls would be ranked, and cached, by those alone.
            if allowance.ran_out or variant.was_put_off:
                self.tried[variant.rewrite].remove(variant)
