"""Tunes one launch's `num_warps`, `num_stages` and block sizes together, wherever the host code sets them."""

import functools

from kernelhone.errors import require
from kernelhone.evidence import Probe
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.constants.experiments import Statement, find_constants
from kernelhone.kernels.constants.json_tables import edited_table
from kernelhone.kernels.constants.places import OPTIONS, ConfigEntry, Constant
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.gpus import GPUS
from kernelhone.kernels.measure.host_runs import Edit
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, nearest, viable
from kernelhone.kernels.rewrites.constants_change import ConstantsChange
from kernelhone.ledger import Sources

NAME = "launch-options"
_STAGES = [1, 2, 3, 4, 5]
_MIN_DOT_BLOCK, _MAX_DOT_BLOCK = 16, 256
_USUAL_ROW_BLOCK, _MAX_ROW_BLOCK = 1024, 32768
# A row that stays in registers is given this many elements for each thread.
_ROW_ELEMENTS = (16, 32)


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


class LaunchOptions(ConstantsChange):
    name = NAME
    # A tile that is otherwise much better may be worth a few spilled registers.
    spare_spill_bytes = 128

    def __init__(self, site_view: SiteView, statement: Statement, constants: dict[str, Constant]) -> None:
        super().__init__(site_view, statement, constants)
        require(constants, "none of the launch's options can be set")
        self._sides = self.tile_sides(self.launch.scalars)
        self._blocks = [name for name in constants if self.kernel.shapes_tiles(name)]
        self.search_space = {name: sorted({*self._values_of(name), value}) for name, value in self.current.items()}
        seeds = [*self._wide_accesses(), *self._whole_rows(), self._fitted() if self.kernel.has_dot else {}]
        self.seeds = [self.current | seed for seed in seeds if seed] or [self.current]
        for name, value in (entry for seed in self.seeds for entry in seed.items()):
            self.search_space[name] = sorted({*self.search_space[name], value})

    def _values_of(self, name: str) -> list[int]:
        size, kernel = self.current[name], self.kernel
        if name in OPTIONS:
            return self.possible_warps if name == "num_warps" else _STAGES
        if name not in self._blocks:
            return [max(1, size * quarter // 4) for quarter in (1, 2, 8, 16)]
        least = _MIN_DOT_BLOCK if kernel.has_dot else 1
        most = max(_MAX_DOT_BLOCK, 2 * size) if kernel.has_dot else 8 * size
        if self._sides == [name] and not kernel.has_dot:
            most = max(most, _USUAL_ROW_BLOCK)
        # With no mask, the caller's sizes are only known to be multiples of the present block.
        most = min(most, _MAX_ROW_BLOCK) if kernel.masks_its_stores else size
        return [1 << power for power in range(most.bit_length()) if max(least, size // 16) <= 1 << power]

    def _wide_accesses(self) -> list[Config]:
        """Configs that give each thread 16 bytes, the widest access: one by a row's block, and one by the warps."""
        ideals: dict[str, float] = {}
        if len(self._blocks) == len(self._sides) == 1:
            ideals[self._blocks[0]] = self.warp_elements * self.compiled.num_warps
        if "num_warps" in self.current:
            tiles = [size for name, size in self.launch.scalars.items() if name in self._sides]
            ideals["num_warps"] = max([*tiles, self.warp_elements]) / self.warp_elements
        others = {name: [value for value in self.search_space[name] if value != self.current[name]] for name in ideals}
        return [{name: nearest(others[name], ideal)} for name, ideal in ideals.items() if others[name]]

    def _whole_rows(self) -> list[Config]:
        """Configs in which one block holds a row that the kernel walks. Its later passes then need not load it."""
        walked = [name for name in self._blocks if self._sides == [name] and self.kernel.strides_loop(name)]
        if not (walked and self.kernel.masks_its_stores and "num_warps" in self.current) or self.kernel.has_dot:
            return []
        row, warp_size = _power_above(self._span(walked[0]) or 1), self.site_view.device.warp_size
        if not self.current[walked[0]] < row <= _MAX_ROW_BLOCK:
            return []
        warps = (nearest(self.search_space["num_warps"], row / (warp_size * held)) for held in _ROW_ELEMENTS)
        return [{walked[0]: row, "num_warps": count} for count in warps]

    def _fitted(self) -> Config:
        """Block sizes that fit a tall, skinny matmul.

        The search would not get there, as single steps may gain nothing.
        """
        ends = {name: max(_MIN_DOT_BLOCK, _power_above(size)) for name in self._blocks if (size := self._span(name))}
        fitted = {name: end for name, end in ends.items() if end < self.current[name]}
        # The operands' tiles are now smaller, so the loop can take deeper ones.
        deeper = [
            name for name in ends if fitted and self.kernel.strides_loop(name) and ends[name] > self.current[name]
        ]
        return fitted | {name: size for name in deeper if (size := 2 * self.current[name]) in self.search_space[name]}

    @functools.cached_property
    def _flow(self) -> Flow:
        return Flow(self.kernel, self.launch)

    def _span(self, block: str) -> int:
        """The largest bound that a mask puts on the block's indices, or 0."""
        flow = self._flow
        elements = {element for element, size in flow.elements.items() if size == block}
        counters = {loop.counter: 0 for loop in flow.loops}
        limits = [limit for access in flow.accesses for index, limit in access.below if index.free_symbols & elements]
        return max((flow.number(limit.xreplace(counters)) or 0 for limit in limits), default=0)

    def max_shared_bytes(self, config: Config) -> int | None:
        """A value that is set on import takes no guard, so the kernel must go on fitting the smallest GPU."""
        places = self._values(self.changes(config))
        if all(place.anchor or isinstance(place, ConfigEntry) for place in places):
            return None
        return max(self.compiled.shared_bytes, min(gpu.shared_bytes_per_block for gpu in GPUS))

    def evident_seeds(self) -> list[Config]:
        """The seeds that the compiler turns into wider accesses or fewer spills."""
        view, old = self.site_view, self.compiled
        capture, launches = next(
            (name, launches) for name, launches in view.launches.items() if self.is_reached(launches)
        )

        def compiles_better(seed: Config) -> bool:
            result = view.host_runs.compiled(Probe(capture=capture), Edit(self.sample(seed), self.stale))
            same = result.launches[launches.index(self.launch) :][:1]
            if result.fault or not same or not (new := describe(same[0], view.device).compiled):
                return False
            spills = (new.spill_bytes or 0) - (old.spill_bytes or 0)
            return spills < 0 or (spills == 0 and new.vector_bytes > old.vector_bytes)

        return list(filter(compiles_better, self.seeds))

    def needs_a_guard(self, config: Config) -> bool:
        """An autotuner is its own guard, and so is a table with an entry for each size."""
        return not (self._is_a_new_autotune_config(config) or self._in_a_table(config))

    def _is_a_new_autotune_config(self, config: Config) -> bool:
        return all(isinstance(place, ConfigEntry) for place in self._values(self.changes(config)))

    def _in_a_table(self, config: Config) -> Sources:
        view, options = self.site_view, {name: getattr(self.compiled, name) for name in OPTIONS}
        return edited_table(view.code, view.site, self.launch, options, self.changes(config))

    def edit(self, config: Config, guard: Guard) -> Sources:
        return (not guard and self._in_a_table(config)) or super().edit(config, guard)

    def title(self, config: Config) -> str:
        title = super().title(config)
        return f"autotune also {title}" if self._is_a_new_autotune_config(config) else title

    def reasoning(self, config: Config) -> Reasoning:
        changes = self.changes(config)
        blocks = [name for name in changes if name in self._blocks]
        predicted = [self.expects(name, "==", changes[name], of_baseline=False) for name in OPTIONS if name in changes]
        in_grid = [name for name in blocks if not self.kernel.strides_loop(name)]
        if len(in_grid) == 1:
            predicted.append(self.expects("programs", "<" if config[in_grid[0]] > self.current[in_grid[0]] else ">"))
        held = ", ".join(f"{name}={value}" for name, value in self.current.items())
        most_spills = (self.compiled.spill_bytes or 0) + self.spare_spill_bytes
        return Reasoning(
            bad_relation=f"With {held}, the work per thread and the programs per SM do not suit this shape.",
            preconditions=[f"{name} only divides the work: the grid or a loop follows it" for name in blocks]
            or ["The kernel's result does not depend on its number of warps, apart from the order of a reduction"],
            changed_relation=f"Elements to threads and programs: {self.title(config)}.",
            predicted_evidence=predicted or [self.expects("registers", "!=")],
            new_cost="Other registers and shared memory per program; no new launch or buffer.",
            falsifier=self.expects("spill_bytes", ">", most_spills, of_baseline=False),
        )


def find(site_view: SiteView) -> Findings:
    found = find_constants(site_view).of_launches
    return viable(*(functools.partial(LaunchOptions, site_view, *launch) for launch in found.items()))
