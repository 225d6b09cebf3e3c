"""Loads a matmul's tiles through tensor descriptors, so that Hopper's TMA unit copies them in place of the threads."""

import ast
from dataclasses import dataclass

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.analysis.printing import at_access
from kernelhone.kernels.launch.patch_builder import NOT_COMPILING, PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import at_each_instance
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import argument, operand, replaced

NAME = "tensor-descriptors"
_HOPPER = 9
_MAX_SIDE = 256
# A matrix, each of its rows and each tile's first element must all be aligned to this.
_ALIGNMENT_BYTES = 16


@dataclass
class _Tile:
    """`corner` and `sides` are in memory order, the contiguous axis last."""

    load: Access
    tensor: str
    corner: list[str]
    sides: list[str]
    is_transposed: bool


class TensorDescriptors(BodyRewrite):
    """The descriptors are made on the host.

    Making them in a kernel needs a global allocator, which a patch must not set.
    """

    name, suffix, purpose = NAME, "described", "with its tiles loaded through tensor descriptors"

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        require(self.call_site.kernel.has_dot, "the kernel has no matmul")
        require((site_view.device.generation or _HOPPER) >= _HOPPER, "the GPU is older than Hopper")
        self.conditions.append(NOT_COMPILING)
        self._tiles = [
            self._tile(access)
            for loop in self.flow.innermost
            for access in self.flow.inside(loop)
            if not access.writes and len(access.address.shape) == 2
        ]
        require(self._tiles, "no loop loads tiles")
        self.vary_warps()
        self.vary_stages()

    def _tile(self, load: Access) -> _Tile:
        flow, other = self.flow, argument(load.call, 2, "other")
        require(load.base and len(self.launch.tensors[load.base].shape) == 2, "a tile is not from a matrix")
        require(
            flow.only_bounds(load.mask) and ast.unparse(other or ast.Constant(0)) in ("0", "0.0"),
            "a tile is not padded with zeros",
        )
        fast = flow.contiguous_elements(load)
        elements = [*(load.offset.free_symbols & flow.elements.keys() - {fast}), fast]
        steps = [flow.slope(load.offset, element) for element in elements] if fast and len(elements) == 2 else []
        if not steps or steps[0] is None or not steps[0].is_Symbol or steps[1] is None:
            raise DeclinedError("a tile's rows are not a stride apart")
        # A stride may be a size too, and then also multiplies the programs' ids.
        indices = [load.offset.coeff(steps[0])]
        indices.append(sympy.expand((load.offset - indices[0] * steps[0]) / steps[1]))
        blocks = {sympy.Symbol(name) for name in self.call_site.kernel.constexprs}
        corner = [sympy.expand(index - element) for index, element in zip(indices, elements, strict=True)]
        terms = [term for part in corner for term in part.as_ordered_terms() if term != 0]
        require(
            all(term.is_polynomial() and term.free_symbols & blocks for term in terms), "a tile's corner is unclear"
        )
        given = operand(self.host_argument(load.base))
        tensor = given if self.launch.tensors[load.base].strides[1] == 1 else f"{given}.T"
        sides = [self.host_size(flow.elements[element]) for element in elements]
        require(
            all(16 <= (flow.number(flow.elements[element]) or 0) <= _MAX_SIDE for element in elements),
            "a tile's side is too small or too large",
        )
        self._require_layout(given, tensor, steps, sides)
        self._require_aligned_start(load.base, corner[1], flow.elements[elements[1]])
        for index, limit in sorted(load.below, key=str):
            axis = int(index.has(fast))
            self.conditions.append(f"{tensor}.shape[{axis}] == {self.on_host(indices[axis] - index + limit)}")
        codes = [at_access(flow, formula, load) for formula in corner]
        return _Tile(load, tensor, codes, sides, is_transposed=fast is not None and fast.name.endswith("'"))

    def _require_layout(self, given: str, tensor: str, steps: list[sympy.Expr], sides: list[str]) -> None:
        self.conditions += [
            # `triton_op` traces with subclasses that have no address, and not every torch calls that compiling.
            f"type({given}) in (torch.Tensor, torch.nn.Parameter)",
            f"{given}.dim() == 2",
            f"{given}.numel() > 0",
            f"{tensor}.stride() == ({self.on_host(steps[0])}, 1)",
            *([f"{self.on_host(steps[1])} == 1"] if steps[1] != 1 else []),
            f"({tensor}.stride(0) * {given}.element_size() | {given}.data_ptr()) % {_ALIGNMENT_BYTES} == 0",
            *(f"16 <= {side} <= {_MAX_SIDE}" for side in sides if not side.isdigit()),
        ]

    def _require_aligned_start(self, base: str, column: sympy.Expr, width: str) -> None:
        """Requires an aligned first column.

        Each term of it is a multiple of its constant factors, so those are tested.
        """
        constants = [sympy.Symbol(name) for name in self.call_site.kernel.constexprs]
        for term in column.as_ordered_terms():
            step = sympy.Abs(term.as_coeff_Mul()[0]) * sympy.Mul(
                *(factor for factor in term.as_ordered_factors() if factor.free_symbols & {*constants})
            )
            # A tile's width is a power of two, and at least 16.
            if step == 0 or step.has(sympy.Symbol(width)):
                continue
            elements = self.flow.number(step)
            is_aligned = elements is not None and not elements * self.launch.tensors[base].item_bytes % _ALIGNMENT_BYTES
            require(is_aligned, f"a tile does not start at a multiple of {_ALIGNMENT_BYTES} bytes")
            step_bytes = f"{operand(self.on_host(step))} * {operand(self.host_argument(base))}.element_size()"
            self.conditions.append(f"{step_bytes} % {_ALIGNMENT_BYTES} == 0")

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        patch.launch.insert_before(
            self.call_site.statement, "from triton.tools.tensor_descriptor import TensorDescriptor"
        )
        loads = {}
        for tile in self._tiles:
            made = f"TensorDescriptor.from_tensor({tile.tensor}, [{', '.join(tile.sides)}])"
            name = patch.parameter(f"{tile.load.base.removesuffix('_ptr')}_tiles", made, is_constant=False)
            load = f"{name}.load([{', '.join(tile.corner)}])"
            loads[tile.load.call] = f"{load}.T" if tile.is_transposed else load
        return replaced(self.body, loads)

    def title(self, config: Config) -> str:
        return f"load tiles through tensor descriptors{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Threads spend registers and instructions on each tile's addresses and masks.",
            preconditions=["Each tile is a box of a matrix with aligned rows, and zeros beyond its edge"],
            changed_relation="Ownership: the TMA unit copies a whole tile at one thread's request.",
            predicted_evidence=[self.expects("async_copies", "<")],
            new_cost="Some microseconds of host time for each descriptor, in a second kernel.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, TensorDescriptors)
