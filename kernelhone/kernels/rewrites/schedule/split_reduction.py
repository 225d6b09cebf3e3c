"""Divides a long sum among many programs, and adds their partial sums in a second launch.

The sums may be those of an online softmax, which for decode attention is known as split-KV.
"""

import ast
import math

import numpy as np

from kernelhone.errors import require
from kernelhone.kernels.analysis.online_softmax import OnlineSoftmax, online_softmax
from kernelhone.kernels.analysis.sampling import Samples
from kernelhone.kernels.launch.captured_indices import captured_vectors
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, nearest
from kernelhone.kernels.source.ast_builders import assignment, changed, expression, operand, statements, times, walk
from kernelhone.kernels.source.module import loads
from kernelhone.kernels.transforms.fp32_accumulation import starts_in_fp32
from kernelhone.kernels.transforms.shared_loop import share_of

NAME = "split-reduction"
_MIN_ITERATIONS = 8
_SPLITS = [2, 4, 8, 16, 32, 64, 128, 256, 512]
# A share with nothing but masked scores would make NaN of a maximum of -inf. A power of two is scaled exactly.
_LOWEST = "-(2.0**100)"


class SplitReduction(BodyRewrite):
    """Both launches run one kernel. No atomics are used, so results are the same from run to run."""

    name, suffix, purpose, keeps_bits = NAME, "split", "in two launches: partial sums, then their total", False
    keeps_shapes = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        flow, self._axis, sms = self.flow, len(self.call_site.grid_sizes), site_view.device.sm_count
        require(self.launch.programs < 2 * sms, "the grid already fills the GPU")
        require(self._axis < 3 and not self.call_site.is_autotuned, "the grid has no free axis, or is autotuned")
        outer = [(loop, online_softmax(flow, loop)) for loop in flow.loops if loop.node in self.body]
        sums = [(loop, softmax) for loop, softmax in outer if loop.totals or softmax]
        require(sums, "no outer loop accumulates a plain sum or an online softmax")
        self._loop, self._softmax = sums[0]
        only_adds = self._softmax or self._loop.only_adds
        require(only_adds and self._loop.ascends, "the loop carries more than sums, or counts downwards")
        self._position = self.body.index(self._loop.node)
        totals = [self._softmax.peak, *self._softmax.sums] if self._softmax else list(self._loop.totals)
        early = set(walk(self.body[: self._position + 1]))
        require(
            not any(access.writes and access.call in early for access in flow.accesses),
            "the kernel stores before its sum is complete",
        )
        require(
            all(starts_in_fp32(self.body[: self._position], total) for total in totals),
            "a sum is not known to be in fp32",
        )
        self._iterations = flow.iterations(self._loop) or (self._most_iterations() if self._softmax else 0)
        require(self._iterations >= _MIN_ITERATIONS, "the loop is short")
        self._shapes = {name: self._loop.rebound[name][0].shape for name in totals}
        require(all(len(shape) <= 2 for shape in self._shapes.values()), "a sum has more than two axes")
        counts = [splits for splits in _SPLITS if 2 * splits <= self._iterations]
        self.search_space = {"splits": counts}
        self.seeds = [{"splits": nearest(counts, 4 * sms / self.launch.programs)}]
        self.vary_warps()

    def _most_iterations(self) -> int:
        """An estimate of the greatest trip count, where the loop's bounds differ between programs."""
        capture = next(name for name, launches in self.site_view.launches.items() if self.launch in launches)
        tensors = (self.launch.tensors.get(source.name) for source in self._loop.stop.sources)
        lengths = [vector for like in tensors if like for vector in captured_vectors(self.site_view, capture, like)]
        longest = max((int(vector.max(initial=0)) for vector in lengths), default=0)
        return int(np.max(Samples(self.flow, longest).trip_counts(self._loop)))

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        language, buffer, phase = self.language, patch.host_name("partials"), patch.host_name("is_total")
        pointer = patch.parameter("partials_ptr", buffer, is_constant=False)
        splits, is_total = patch.parameter("SPLITS", str(config["splits"])), patch.parameter("IS_TOTAL", phase)
        self._launch_twice(config["splits"], buffer, phase, patch)
        program = f"{language}program_id(0)"
        if self._axis == 2:
            program += f" + {language}program_id(1) * {language}num_programs(0)"
        split = patch.name("split")
        size = " + ".join(" * ".join(map(operand, shape)) or "1" for shape in self._shapes.values())
        first = statements(f"{split} = {language}program_id({self._axis})")
        sums = self._softmax.sums if self._softmax else self._shapes
        first += statements("\n".join(f"{name} = {language}zeros_like({name})" for name in sums))
        first += share_of(self._loop, split, splits)
        before, second = list[ast.stmt](), list[ast.stmt]()

        def named(wanted: str, code: str) -> str:
            """With several variables the addresses are long, so their parts get names."""
            if len(self._shapes) == 1:
                return code
            before.append(assignment(name := patch.name(wanted), code))
            return name

        size = named("split_stride", size)
        before.extend(statements(f"{pointer} += {times(times(program, splits), size)}"))
        slots, start = {}, ""
        for name, shape in self._shapes.items():
            slots[name] = named(f"{name}_ptrs", f"{pointer}{start}{self._elements(shape)}")
            first += statements(f"{language}store({slots[name]} + {times(split, size)}, {name})")
            start += f" + {' * '.join(map(operand, shape)) or 1}"
        header = f"for {split}_read in {language}range({splits}, loop_unroll_factor=4)"
        partials = {name: f"{language}load({slot} + {times(f'{split}_read', size)})" for name, slot in slots.items()}
        if self._softmax:
            before += statements(f"{self._softmax.peak} = {language}maximum({self._softmax.peak}, {_LOWEST})")
            second += self._merged(self._softmax, header, partials, patch)
        else:
            for name, shape in self._shapes.items():
                every = f"{language}load({slots[name]} + {times(f'{language}arange(0, {splits})', size)})"
                second += statements(
                    f"{header}: {name} += {partials[name]}" if shape else f"{name} += {language}sum({every})"
                )
        (branch,) = statements(f"if not {is_total}: pass")
        return [
            *self.body[: self._position],
            *before,
            changed(branch, body=first, orelse=second + self.body[self._position + 1 :]),
        ]

    def _merged(
        self, softmax: OnlineSoftmax, header: str, partials: dict[str, str], patch: PatchBuilder
    ) -> list[ast.stmt]:
        """The loop that rescales each share's sums to their common maximum, and adds them."""
        language, peak = self.language, softmax.peak
        part, both, old_weight, weight = map(patch.name, (f"{peak}_split", f"{peak}_both", "old_weight", "weight"))
        lines = [f"{part} = {partials[peak]}", f"{both} = {language}maximum({peak}, {part})"]
        for name, value in ((old_weight, peak), (weight, part)):
            lines.append(f"{name} = {language}{softmax.exponential}({times(f'{value} - {both}', softmax.scale)})")
        for name in softmax.sums:
            index = "[:, None]" if 0 < len(self._shapes[peak]) < len(self._shapes[name]) else ""
            lines.append(f"{name} = {name} * {old_weight}{index} + {partials[name]} * {weight}{index}")
        code = "\n    ".join([f"{header}:", *lines, f"{peak} = {both}"])
        return statements(f"{code}\n{peak} = {language}where({peak} > {_LOWEST}, {peak}, -float('inf'))")

    def _elements(self, shape: tuple[str, ...]) -> str:
        ranges = [f"{self.language}arange(0, {side})" for side in shape]
        if len(shape) == 2:
            return f" + {ranges[0]}[:, None] * {operand(shape[1])} + {ranges[1]}[None, :]"
        return "".join(f" + {indices}" for indices in ranges)

    def _launch_twice(self, splits: int, buffer: str, phase: str, patch: PatchBuilder) -> None:
        def on_host(size: str) -> str:
            return operand(self.host_size(size))

        sizes = map(expression, self.call_site.grid_sizes)
        require(not any(self.call_site.grid_parameter in loads(size) for size in sizes), "the grid is a function")
        size = " + ".join(" * ".join(map(on_host, shape)) or "1" for shape in self._shapes.values())
        count = times(" * ".join([*map(operand, self.call_site.grid_sizes), str(splits)]), size)
        device = f"{operand(self.host_argument(next(iter(self.launch.tensors))))}.device"
        patch.import_torch()
        patch.launch.insert_before(
            self.call_site.statement, f"{buffer} = torch.empty({count}, dtype=torch.float32, device={device})"
        )
        patch.regrid({self._axis: f"1 if {phase} else {splits}"})
        patch.launch.nest(self.call_site.statement, f"for {phase} in (False, True)")

    def title(self, config: Config) -> str:
        return f"split the sum {config['splits']} ways{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        elements = sum(math.prod(self.flow.number(size) or 1 for size in shape) for shape in self._shapes.values())
        size = 4 * elements * self.launch.programs * config["splits"]
        return Reasoning(
            bad_relation=(
                f"{self.launch.programs} programs run {self._iterations} iterations each, while most of "
                f"{self.site_view.device.sm_count} SMs have little or nothing to do."
            ),
            preconditions=["The loop only adds or rescales sums, in fp32, and nothing is written before it ends"],
            changed_relation=f"Ownership: {config['splits']} programs share each sum.",
            predicted_evidence=[self.expects("launches", ">"), self.expects("programs", ">")],
            new_cost=f"A second launch, and {size} bytes of partial sums.",
            falsifier=self.expects("programs", "<="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, SplitReduction)
