"""The base class of rewrites that replace a kernel's body.

Under a guard, the new body is a copy with its own launch, unless the launch can make it do what the old one does.
"""

import ast
from abc import abstractmethod
from collections.abc import Sequence

from kernelhone.errors import require
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite
from kernelhone.kernels.rewrites.change import Config
from kernelhone.kernels.source.ast_builders import operand, walk
from kernelhone.kernels.source.module import calls, is_text
from kernelhone.kernels.transforms.dead_code import without_dead_code
from kernelhone.kernels.transforms.fp32_accumulation import with_wide_sums

# CUDA's limit on grid axes 1 and 2.
MAX_PROGRAMS = 65535
# The largest tile that a rewrite may build by stacking the kernel's own tiles.
MAX_ELEMENTS = 16384


def _branches(body: Sequence[ast.AST]) -> int:
    return sum(isinstance(node, ast.If | ast.IfExp) for node in walk(body))


class BodyRewrite(Rewrite):
    """A rewrite that starts from the kernel as this launch compiles it.

    Its guard admits only launches that compile the same branches.
    """

    # The end of the docstring that is written into the kernel's copy.
    purpose: str
    # Whether the new body, given a count of 1, does just what the old one does.
    has_neutral_count = False
    # Whether it can leave the kernel's flags open where `applies_to` says so, and so serve every caller.
    keeps_flags_open = False
    reorders_sums = False
    # Whether the new body leaves each tile's shape alone, so that the kernel may transpose them.
    keeps_shapes = False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        self._flow, flags = instance.as_compiled
        if flags and self.keeps_flags_open:
            self._flow, flags = instance.with_fewest_flags(lambda flow: flow.is_understood and self.applies_to(flow))
        self.require_flags(flags)
        if self.reorders_sums and self._flow.is_understood:
            self._widen_sums()
        self._blocks: dict[str, int] = {}
        call_site = self.call_site
        written, self.body = call_site.kernel.body, self.flow.kernel.node.body
        is_lowered = call_site.whole_kernel is not call_site.kernel or bool(calls(written, "make_block_ptr"))
        # The new body would lose the author's helpers, block pointers or branches.
        self._drops_code = is_lowered or _branches(self.body) < _branches([written])
        # A `while` loop becomes a `for` loop, which the compiler may unroll.
        compiles_alike = not (self._drops_code or any(isinstance(node, ast.While) for node in ast.walk(written)))
        # A kernel needs no copy if, outside the guard, it can run with a count of 1 as fast as before.
        is_neutral = compiles_alike and self.is_as_fast_with_a_count_of_one() and not call_site.may_run_others
        is_own = (call_site.has_new_kernel or is_neutral) and not call_site.other_users
        needs_no_new_condition = {*self.conditions} <= self.call_site.established
        self.has_own_launch = not (self.has_neutral_count and is_own and needs_no_new_condition)
        is_readable = self.flow.is_followed if self.keeps_shapes else self.flow.is_understood
        require(is_readable, "the kernel uses what the analysis cannot follow")

    @property
    def flow(self) -> Flow:
        return self._flow

    def is_as_fast_with_a_count_of_one(self) -> bool:
        """Stacking tiles turns branches into masks, which run both arms. Other code compiles as it did."""
        return not (self.flow.kernel.helpers or _branches(self.body))

    def applies_to(self, flow: Flow) -> bool:
        """Whether the rewrite is valid with more of the kernel's branches left in, so that it can be made in place."""
        return False

    def _widen_sums(self) -> None:
        body, bases = with_wide_sums(self._flow)
        if bases:
            self._flow = Flow(self._flow.kernel.with_body(body), self.launch)
        for base in bases:
            self.keep_within_fp32(base)

    def keep_within_fp32(self, tensor: str) -> None:
        """Makes the guard test that fp32 can hold the tensor's values."""
        given = operand(self.host_argument(tensor))
        self.conditions += [f"{given}.is_floating_point()", f"{given}.element_size() <= 4"]

    def anchor(self) -> ast.stmt:
        return self.call_site.statement

    def changed_variables(self) -> set[str]:
        return set()

    def needs_a_copy(self, guard: Guard) -> bool:
        drops_the_authors_code = self._drops_code and not self.call_site.has_new_kernel
        return self.has_own_launch and bool(guard or self.call_site.other_users or drops_the_authors_code)

    def keep_blocks_small(self) -> None:
        """Bounds the computed block sizes in the guard. A stack of much wider tiles would take minutes to compile."""
        for name, size in self.launch.scalars.items():
            given = self.call_site.arguments.get(name)
            is_computed = given and not isinstance(self.call_site.value(given), ast.Constant)
            if is_computed and self.call_site.whole_kernel.shapes_tiles(name):
                self._blocks[operand(self.host_argument(name))] = 2 * size
        if self.has_own_launch:
            self.conditions += [f"{block} <= {most}" for block, most in self._blocks.items()]

    def count(self, name: str, value: int, patch: PatchBuilder) -> tuple[str, str]:
        """Adds a constexpr that counts rows or iterations. Returns its name in the kernel, and its code on the host."""
        code = str(value)
        if not self.has_own_launch and (patch.guard or self._blocks):
            shares = [f"max(1, {value * most} // {block})" for block, most in self._blocks.items()]
            fitting = f"min({', '.join([code, *shares])})" if shares else code
            code = patch.host_name(name.lower())
            patch.call_site.insert_before(self.call_site.statement, f"{code} = {patch.guard.choose(fitting, '1')}")
        return patch.parameter(name, code), code

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        node = self.call_site.kernel.node
        patch.reserve(self.flow.kernel.variables)
        docstring = [statement for statement in node.body[:1] if is_text(statement)]
        body = without_dead_code(self.rewritten(config, patch))
        if patch.is_copy:
            patch.kernel.replace_body(node, body, f"`{node.name}`, {self.purpose}.")
        else:
            patch.kernel.replace_body(node, docstring + body, "")

    @abstractmethod
    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        """Returns the kernel's new body, and makes the edits to its launch."""
