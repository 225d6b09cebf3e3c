"""Starts the programs with the longest loops first, where the captured lengths leave a few running alone at the end."""

import ast
import functools
import itertools
import math

import numpy as np

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.analysis.trip_counts import LengthLoad, entries, finish, iterations
from kernelhone.kernels.launch.captured_indices import Vector, captured_vectors
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.source.ast_builders import expression, operand, replaced, statements
from kernelhone.kernels.source.module import calls, loads

NAME = "longest-first"
_MIN_GAIN = 1.1
# With more waves, the last programs take too small a share of the time to pay for a sort.
_MOST_WAVES = 64


class LongestFirst(BodyRewrite):
    """Each call sorts its own lengths, and any order of programs is correct. The capture only shows whether it pays."""

    name, suffix, purpose = NAME, "sorted", "with its longest programs first"

    def __init__(self, site_view: SiteView, instance: LaunchInstance, loop: Loop) -> None:
        super().__init__(site_view, instance)
        flow, self._loop, kernel = self.flow, loop, self.call_site.kernel
        self._loads = entries(flow, loop.stop.formula - loop.start.formula)
        read = sorted(set(self._loads.values()))
        require(len(read) in (1, 2) and len({entry.axis for entry in read}) == 1, "no loaded length bounds the loop")
        is_unordered = (
            all(flow.is_discarded(access) for access in flow.accesses if access.is_atomic) and not kernel.may_wait
        )
        require(is_unordered, "the programs may depend on their order")
        self.keeps_bits, self._axis, sizes = not kernel.has_atomics, read[0].axis, self.call_site.grid_sizes
        require(self._axis < len(sizes), "the grid has no such axis")
        self._count = operand(sizes[self._axis])
        is_plain = self.call_site.grid_parameter not in loads(expression(self._count))
        require(
            is_plain and self.call_site.can_repeat(expression(self._count)),
            "the host cannot read the number of programs",
        )
        self._slots = self.compiled.resident_programs * site_view.device.sm_count
        require(self.launch.programs > self._slots, "all programs start in one wave")
        require(self.launch.programs <= _MOST_WAVES * self._slots, "the programs run in too many waves")
        # A length is one entry, or two entries' difference. Of several ways to read a capture, the worst counts.
        options = [(min(self._gains(key), default=0.0), key) for key in itertools.permutations(read)]
        self._gain, self._key = max(options)
        require(self._gain, "the captured lengths cannot be read")
        require(self._gain >= _MIN_GAIN, "sorting the captured lengths would gain too little")
        for entry in {entry.vector: entry for entry in read}.values():
            vector, end = operand(self.host_argument(entry.vector)), self._end(entry)
            self.conditions += [f"{vector}.dim() == 1", f"{vector}.numel() >= {end}"]

    def _end(self, entry: LengthLoad) -> str:
        return f"{self._count} + {entry.shift}" if entry.shift else self._count

    def _gains(self, key: tuple[LengthLoad, ...]) -> list[float]:
        capture = next(name for name, launches in self.site_view.launches.items() if self.launch in launches)
        names = sorted({entry.vector for entry in key})
        options = [captured_vectors(self.site_view, capture, self.launch.tensors[name]) for name in names]
        # Different arguments are taken to be different tensors.
        readings = [
            reading
            for reading in itertools.product(*options)
            if len({vector.tobytes() for vector in reading}) == len(reading)
        ]
        return [self._gain_with(key, dict(zip(names, reading, strict=True))) for reading in readings]

    def _gain_with(self, key: tuple[LengthLoad, ...], vectors: dict[str, Vector]) -> float:
        """The estimated speed-up from sorting.

        An iteration takes one unit of time, and so does the rest of a program.
        """
        grid, count = self.launch.grid, self.launch.grid[self._axis]
        values = {entry: vectors[entry.vector][entry.shift : entry.shift + count] for entry in key}
        require(all(len(vector) == count for vector in values.values()), "some programs have no entry")
        costs = 1 + iterations(self.flow, self._loop, {name: values[entry] for name, entry in self._loads.items()})
        order = np.argsort(-functools.reduce(np.subtract, (values[entry] for entry in key)), kind="stable")
        now = np.tile(np.repeat(costs, math.prod(grid[: self._axis])), math.prod(grid[self._axis + 1 :]))
        new = np.repeat(costs[order], self.launch.programs // count)
        return finish(now.tolist(), self._slots) / finish(new.tolist(), self._slots)

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        order = patch.host_name("order")
        parts = [
            f"{operand(self.host_argument(entry.vector))}[{entry.shift or ''}:{self._end(entry)}]"
            for entry in self._key
        ]
        patch.launch.insert_before(
            self.call_site.statement, f"{order} = {operand(' - '.join(parts))}.argsort(descending=True)"
        )
        ids, lines = self._program_ids(patch.parameter("order_ptr", order, is_constant=False), patch)
        named = {
            call: ids[axis]
            for call in calls(self.flow.kernel.body, "program_id")
            if (axis := self.flow.axis_of(call)) in ids
        }
        return statements("\n".join(lines)) + replaced(self.body, named)

    def _program_ids(self, pointer: str, patch: PatchBuilder) -> tuple[dict[int | None, str], list[str]]:
        """The new program ids, and the lines that compute them.

        A GPU starts programs with axis 0 running fastest, so the sorted axis must become the slowest.
        """
        language, axes = self.language, range(len(self.call_site.grid_sizes))
        ids: dict[int | None, str] = {}
        lines, rank = [], f"{language}program_id({self._axis})"
        if self._axis != axes[-1]:
            rank, flat = patch.name("rank"), f"{language}program_id({axes[-1]}).to({language}int64)"
            for axis in axes[-2::-1]:
                flat = f"{operand(flat)} * {language}num_programs({axis}) + {language}program_id({axis})"
            lines.append(f"{rank} = {flat}")
            for axis in (axis for axis in axes if axis != self._axis):
                ids[axis], size = patch.name(f"program_{axis}"), f"{language}num_programs({axis})"
                lines += [f"{ids[axis]} = ({rank} % {size}).to({language}int32)", f"{rank} //= {size}"]
        ids[self._axis] = patch.name(f"program_{self._axis}")
        # The bound always holds. Without it, the check for overflow would take the id for an arbitrary index.
        loaded = f"{language}minimum({language}load({pointer} + {rank}), {language}num_programs({self._axis}) - 1)"
        return ids, [*lines, f"{ids[self._axis]} = {loaded}.to({language}int32)"]

    def title(self, config: Config) -> str:
        return "start the longest programs first"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=(
                f"{self.launch.programs} programs share {self._slots} slots, and long ones start late. Counted in "
                f"iterations over the captured lengths, that takes {self._gain:.2f} times as long as in sorted order."
            ),
            preconditions=["No program waits for another, or reads the result of an atomic"],
            changed_relation="Order: programs take their work in order of decreasing length.",
            predicted_evidence=[self.expects("cycles", "<")],
            new_cost=f"A sort of {self.launch.grid[self._axis]} lengths in each call, and a load in each program.",
        )


def find(site_view: SiteView) -> Findings:
    loops = [(instance, loop) for instance in site_view.instances for loop in instance.as_compiled[0].loops]
    found = viable(*(functools.partial(LongestFirst, site_view, *loop) for loop in loops))
    # Only the first loop that fits in each launch is kept.
    return Findings({rewrite.key: rewrite for rewrite in reversed(found)}.values(), found.declined)
