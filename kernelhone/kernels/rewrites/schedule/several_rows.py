"""Gives the work of several adjacent programs to one, as a new first axis of its tiles."""

import ast
import functools

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import PROGRAMS
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.body_rewrite import MAX_ELEMENTS, BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, nearest, viable
from kernelhone.kernels.rewrites.schedule.several_passes import has_small_iterations
from kernelhone.kernels.source.ast_builders import assignment
from kernelhone.kernels.source.module import calls
from kernelhone.kernels.transforms.vectorize import Vectorizer

NAME = "several-rows"
_SMALL_TILE = 2048
_MIN_WAVES = 4


class SeveralRows(BodyRewrite):
    """If adjacent programs read adjacent addresses, this also swaps the axes, so that the accesses are coalesced."""

    name, suffix, purpose = NAME, "rows", "with several rows to a program"
    has_neutral_count = reorders_sums = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance, axis: int) -> None:
        super().__init__(site_view, instance)
        flow, self._axis, self._id = self.flow, axis, PROGRAMS[axis]
        require(flow.rank <= 1 and not self.call_site.kernel.has_dot, "the tiles already have two axes")
        scalar = [loop for loop in flow.innermost if not any(flow.shapes_in(loop.node.body))]
        require(
            not any(has_small_iterations(flow, loop) for loop in scalar), "a scalar loop should be vectorized first"
        )
        self._count = self.call_site.grid_sizes[axis]
        is_autotuned_axis = self.call_site.grid_parameter and f"{self.call_site.grid_parameter}[" in self._count
        require(not is_autotuned_axis, "the grid's axis depends on a tuned block")
        tiled = (
            flow.number(flow.slope(index, self._id) or "0") for access in flow.accesses for index, _ in access.below
        )
        larger_block_would_do = any(tiled) and flow.rank and not flow.loops and not flow.reduces
        require(not larger_block_would_do, "a larger block would do the same")
        self._swaps_axes = any(
            access.address.shape
            and not flow.contiguous_elements(access)
            and flow.number(flow.slope(access.offset, self._id) or "0") == 1
            for access in flow.accesses
        )
        is_small = flow.widest <= _SMALL_TILE and self.launch.programs >= _MIN_WAVES * site_view.device.sm_count
        require(self.launch.grid[axis] > 1 and (is_small or self._swaps_axes), "the programs are large or few")
        self._width, self.keeps_bits = flow.widest, not flow.reduces
        counts = [1 << power for power in range(1, 11) if self._width << power <= MAX_ELEMENTS]
        require(counts, "two rows would not fit")
        ideal = max(16 if self._swaps_axes else 2, 4 * self.warp_elements / self._width)
        self.search_space, self.seeds = {"rows": counts}, [{"rows": nearest(counts, ideal)}]
        self.vary_warps(self.elements(self.seeds[0]) / (2 if self._width > 4 * self.warp_elements else 1))
        self.keep_blocks_small()

    def is_as_fast_with_a_count_of_one(self) -> bool:
        """In a loop, a narrow tile with a second axis can get a layout in which every thread loads all of it."""
        return not self.flow.loops and super().is_as_fast_with_a_count_of_one()

    @property
    def key(self) -> str:
        return f"axis {self._axis}: {super().key}"

    def elements(self, config: Config) -> float:
        return self._width * config["rows"]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        total = patch.parameter("n_programs", self._count, is_constant=False)
        count, on_host = self.count("ROWS", config["rows"], patch)
        patch.regrid({self._axis: patch.ceil_div(self._count, on_host)})
        rows = patch.name("programs" if "rows" in self.flow.kernel.variables else "rows")
        in_range = patch.name("row_exists")
        vectorizer = Vectorizer(self.flow, patch, self._id, count, self.flow.rank)
        for call in calls(self.flow.kernel.body, "program_id", "num_programs"):
            if self.flow.axis_of(call) == self._axis:
                vectorizer.replacements[call] = rows if self.flow[call].sources else total
        return [
            assignment(rows, f"{self.language}program_id({self._axis}) * {count} + {vectorizer.elements}"),
            assignment(in_range, f"{rows} < {total}"),
            *vectorizer.block(self.body, in_range),
        ]

    def title(self, config: Config) -> str:
        return f"{config['rows']} rows to a program{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        strided = "Adjacent addresses belong to different programs, so a warp uses a fraction of each line."
        small = f"A program holds only {self._width} elements: few loads are in flight, and its start-up cost shows."
        return Reasoning(
            bad_relation=strided if self._swaps_axes else small,
            preconditions=["No program reads what another writes", "Each reduction stays inside its own row"],
            changed_relation=f"Ownership: a program does the work of {config['rows']}, side by side.",
            predicted_evidence=[self.expects("programs", "<")],
            new_cost=f"Tiles of {self.elements(config):.0f} elements.",
            falsifier=self.expects("programs", ">="),
        )


def find(site_view: SiteView) -> Findings:
    counts = [(instance, len(getattr(instance.call_site.grid, "elts", []))) for instance in site_view.instances]
    axes = [(instance, axis) for instance, count in counts for axis in range(min(count, len(PROGRAMS)))]
    return viable(*(functools.partial(SeveralRows, site_view, *target) for target in axes))
