"""Turns a host loop that launches a kernel on each slice of its tensors into one more axis of the grid."""

import ast

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import other_uses
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import expression, operand, statements
from kernelhone.kernels.source.module import loads

NAME = "batched-launches"
# The grid would take 65535, but the judge must run the old loop on both sides of the bound.
_MOST_ITERATIONS = 256


class BatchedLaunches(BodyRewrite):
    name, suffix, purpose, is_evident = NAME, "batched", "for all slices in one launch", True

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        call_site = self.call_site
        match call_site.path[-2:-1]:
            case [ast.For(ast.Name(index), ast.Call(ast.Name("range"), [count]), [_], []) as loop] if (
                loop.body == call_site.path[-1:]
            ):
                self._loop, self._count = loop, operand(count)
            case _:
                raise DeclinedError("the launch is not all that a loop over a range does")
        self._axis = len(call_site.grid_sizes)
        require(
            self._axis < 3 and index not in loads(expression(", ".join(call_site.grid_sizes))),
            "the grid has no free axis, or depends on the loop's index",
        )
        require(
            call_site.can_repeat(count) and not other_uses(call_site, index, loop), "the loop's index is used again"
        )
        self._sliced: dict[str, str] = {}
        for name, given in call_site.arguments.items():
            match given:
                case ast.Subscript(ast.Name(whole), ast.Name(at)) if at == index and name in self.launch.tensors:
                    require(self.launch.beside.get(whole), f"`{whole}` is not a tensor")
                    self._sliced[name] = whole
                case _:
                    require(
                        index not in loads(given) and call_site.can_repeat(given), f"`{name}` varies in another way"
                    )
        targets = written(self.flow) or {""}
        shared = {
            variable
            for name in self.launch.tensors.keys() - self._sliced.keys()
            for variable in loads(call_site.arguments[name])
        }
        are_independent = targets <= self._sliced.keys() and not shared & {self._sliced[target] for target in targets}
        require(are_independent, "an iteration may touch what another writes")
        self._launches = sum(
            map(call_site.covers, next(launches for launches in site_view.launches.values() if self.launch in launches))
        )
        self.conditions += [f"0 < {self._count} <= {_MOST_ITERATIONS}"]
        self.conditions += [f"{self._count} <= len({whole})" for whole in dict.fromkeys(self._sliced.values())]
        # Slices that overlap would be written in another order.
        self.conditions += [f"{self._sliced[target]}.is_contiguous()" for target in sorted(targets)]

    def anchor(self) -> ast.stmt:
        return self._loop

    def needs_a_copy(self, guard: Guard) -> bool:
        return True

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        patch.statement = self._loop
        patch.launch.unnest(self._loop)
        patch.regrid({self._axis: self._count})
        number = patch.name("batch")
        lines = [f"{number} = {self.language}program_id({self._axis}).to({self.language}int64)"]
        for name, whole in self._sliced.items():
            patch.give(name, whole)
            stride = patch.parameter(
                f"{name.removesuffix('_ptr')}_batch_stride", f"{whole}.stride(0)", is_constant=False
            )
            lines.append(f"{name} += {number} * {stride}")
        return statements("\n".join(lines)) + self.body

    def title(self, config: Config) -> str:
        return "one launch for the whole loop"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"{self._launches} launches of {self.launch.programs} programs each run one after another.",
            preconditions=["Each iteration writes only its own slices, and reads no other iteration's"],
            changed_relation="Ownership: the loop's index becomes an axis of the grid.",
            predicted_evidence=[self.expects("launches", "<")],
            new_cost="A stride for each sliced tensor, in a second kernel.",
            falsifier=self.expects("launches", ">="),
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, BatchedLaunches)
