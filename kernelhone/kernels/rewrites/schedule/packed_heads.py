"""Gives the query heads that share their keys and values to one program, which multiplies them in one `dot`."""

import ast
import functools

import sympy

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import PROGRAMS
from kernelhone.kernels.analysis.head_groups import HeadGroup, head_groups, quotients
from kernelhone.kernels.analysis.printing import printed
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.source.ast_builders import (
    assignment,
    expression,
    fresh,
    operand,
    replaced,
    statements,
    times,
    walk,
)
from kernelhone.kernels.source.module import calls, loads
from kernelhone.kernels.transforms.vector_products import ProductVectorizer, vector_products

NAME = "packed-heads"
# A matmul on the tensor cores has this many rows, and sums at least as many products.
_MIN_SIDE = 16
_MAX_HEADS = 64


class PackedHeads(BodyRewrite):
    name, suffix, purpose, keeps_bits = NAME, "grouped", "with a group of query heads to a program", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance, group: HeadGroup) -> None:
        super().__init__(site_view, instance)
        self._group, self._heads = group, self.flow.number(group.size) or 0
        self._rows = max(_MIN_SIDE, 1 << (self._heads - 1).bit_length())
        require(self._rows <= _MAX_HEADS, "the group has too many heads")
        self._first, self._member = (fresh(name, self.flow.kernel.variables) for name in ("first_head", "in_group"))
        self._multiples: set[sympy.Expr] = set()
        self._by_member = self._flow_by_member()
        self._require_only_products()
        size, programs = operand(self.on_host(group.size)), operand(self.call_site.grid_sizes[group.axis])
        require(self.call_site.grid_parameter not in loads(expression(programs)), "the grid follows a tuned block")
        programs_in_group = operand(times(size, self.on_host(group.stride)))
        multiples = sorted(operand(self.on_host(multiple)) for multiple in self._multiples - {group.size})
        self.conditions += [f"1 < {size} <= {self._rows}", *(f"{multiple} % {size} == 0" for multiple in multiples)]
        self.conditions.append(f"{programs} % {programs_in_group} == 0")
        self.vary_warps()
        if "num_warps" in self.search_space:
            self.search_space["num_warps"], self.seeds = [2, 4, 8], [{"num_warps": 4}]

    def _in_kernel(self, formula: sympy.Expr) -> str:
        """The kernel's code for a formula in its parameters, as it is written before the body has changed any."""
        kernel = self.flow.kernel
        unchanged = set(kernel.parameters) - kernel.assigned
        return operand(printed(self.flow, formula, lambda symbol: symbol.name if symbol.name in unchanged else ""))

    def _flow_by_member(self) -> Flow:
        """The dataflow of the kernel as the group's first head and a member's place in the group would write it."""
        flow, group, new = self.flow, self._group, dict[ast.AST, str]()
        for node, whole, by in quotients(flow):
            if (moduli := group.moduli(flow, whole.formula)) is not None and group.divides(flow, by.formula):
                self._multiples |= {by.formula, *moduli}
                new[node] = (
                    " % ".join([self._first, *map(self._in_kernel, moduli)]) + f" // {self._in_kernel(by.formula)}"
                )
            elif group.is_head_count(flow, flow[node].formula):
                new[node] = f"{self._first} + {self._member}"
        for call in calls(flow.kernel.body, "program_id"):
            if group.is_head_count(flow, flow[call].formula):
                new[call] = f"{self._first} + {self._member}"
        require(not calls(flow.kernel.body, "num_programs"), "the kernel asks for the size of its grid")
        kernel = flow.kernel.with_parameters([self._first, self._member]).with_body(replaced(self.body, new))
        by_member = Flow(kernel, self.launch)
        require(group.only_picks_a_part(by_member, flow.number(group.stride)), "the program's number has other uses")
        return by_member

    def _require_only_products(self) -> None:
        flow, member = self._by_member, sympy.Symbol(self._member)
        products = vector_products(flow, member)
        require(products, "no sum multiplies a head's vector by a 16-bit matrix that its group shares")
        inside = set(walk(products))
        matrices = (node for node, value in flow.values.items() if member in value.sources and len(value.shape) > 1)
        require(all(node in inside for node in matrices), "each head has a matrix of its own")
        sides = sorted({flow[product.vector].shape[0] for product in products.values()})
        require(all((flow.number(side) or 0) >= _MIN_SIDE for side in sides), "a tile is too small for a matmul")
        bases = sorted({product.load.base for product in products.values()})
        require(len({self.launch.tensors[base].dtype for base in bases}) == 1, "the matrices' dtypes differ")
        self._base = bases[0]
        vectors = {
            load.base for product in products.values() if (load := flow.narrow_load(flow[product.vector].formula))
        }
        alike = [
            base for base in sorted(vectors) if self.launch.tensors[base].dtype == self.launch.tensors[bases[0]].dtype
        ]
        first, *others = (operand(self.host_argument(base)) for base in bases + alike)
        self.conditions += [f"{first}.element_size() == 2", *(f"{other}.dtype == {first}.dtype" for other in others)]
        given = (side for side in sides if side in self.call_site.arguments)
        computed = [
            side for side in given if not isinstance(self.call_site.value(self.call_site.arguments[side]), ast.Constant)
        ]
        self.conditions += [f"{operand(self.host_argument(side))} >= {_MIN_SIDE}" for side in computed]

    @property
    def key(self) -> str:
        return f"groups of {self._heads}: {super().key}"

    @property
    def _counts_in_64_bits(self) -> bool:
        """Whether the author widens an index that comes from the program's number, so that addresses cannot wrap."""
        casts = [cast for cast in calls(self.flow.kernel.body, "to") if "int64" in ast.unparse(cast)]
        indices = [self.flow[cast] for cast in casts if cast in self.flow.values and not self.flow[cast].is_loaded]
        return any(PROGRAMS[self._group.axis] in index.sources for index in indices)

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        group, language = self._group, self.language
        patch.reserve({self._first, self._member})
        patch.regrid(
            {group.axis: f"{operand(self.call_site.grid_sizes[group.axis])} // {operand(self.on_host(group.size))}"}
        )
        count, _ = self.count("BLOCK_HEADS", self._rows, patch)
        is_a_head, narrow, size = patch.name("is_a_head"), patch.name("narrow_dtype"), self._in_kernel(group.size)
        vectorizer = ProductVectorizer(self._by_member, patch, sympy.Symbol(self._member), count, narrow)
        program = f"{language}program_id({group.axis})" + (f".to({language}int64)" if self._counts_in_64_bits else "")
        groups_before = program if group.stride == 1 else f"{program} // {self._in_kernel(group.stride)}"
        return [
            *statements(f"{narrow}: {language}constexpr = {self._base}.dtype.element_ty"),
            assignment(self._first, f"{groups_before} * {size}"),
            assignment(self._member, vectorizer.elements),
            assignment(is_a_head, f"{self._member} < {size}"),
            *vectorizer.block(self._by_member.kernel.node.body, is_a_head),
        ]

    def title(self, config: Config) -> str:
        return f"{self._heads} query heads in one matmul{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"{self._heads} programs load the same keys and values, and use no tensor cores.",
            preconditions=["The heads of a group differ only in their vectors", "The shared tiles are 16-bit floats"],
            changed_relation=f"Ownership: a program does the work of {self._heads} heads, as the rows of a matmul.",
            predicted_evidence=[self.expects("programs", "<"), self.expects("matrix_instructions", ">")],
            new_cost=f"The matmul has {self._rows} rows, and there are fewer programs to fill the GPU.",
            falsifier=self.expects("programs", ">="),
        )


def find(site_view: SiteView) -> Findings:
    targets = [(instance, group) for instance in site_view.instances for group in head_groups(instance.as_compiled[0])]
    found = viable(*(functools.partial(PackedHeads, site_view, *target) for target in targets))
    return found if targets else Findings(declined=["no program divides a head's number by the size of a group"])
