"""Resizes a persistent grid, and with it the partial buffers, from one program per SM to several."""

import ast
import re

from kernelhone.errors import DeclinedError, require
from kernelhone.evidence import Launch, Symbol
from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import assigned, bindings, walk
from kernelhone.kernels.source.module import calls, last_name

NAME = "programs-per-sm"
_SM_COUNT = re.compile(r"multi_?processor_count")


def _is_persistent(call_site: CallSite) -> bool:
    kernel = call_site.kernel
    shares_a_loop = any(kernel.depends(loop.iter, *calls(kernel.body, "program_id")) for loop in kernel.loops)
    # Programs that wait for each other must all be resident at once.
    return shares_a_loop and not kernel.may_wait


def _counts(call_site: CallSite) -> list[ast.expr]:
    """The expressions in which the host function reads the SM count: from the device, a helper or a constant."""
    function = Symbol(file=call_site.file, name=call_site.code[call_site.file].symbol_at(call_site.call.lineno))
    helpers = {
        symbol.name
        for symbol in call_site.code.uses(function)
        for node in call_site.code[symbol.file].symbols[symbol.name]
        if not isinstance(node, ast.ImportFrom) and _SM_COUNT.search(ast.dump(node))
    }
    body = call_site.function.body
    variables = assigned(body)

    def is_count(node: ast.AST) -> bool:
        key = node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None
        name = str(key or last_name(node))
        is_variable = isinstance(node, ast.Name) and name in variables
        return not is_variable and (name in helpers or bool(_SM_COUNT.search(name)))

    found = [node for node in walk(body) if isinstance(node, ast.expr) and is_count(node)]
    outermost = [
        count for count in found if not any(count is not other and count in ast.walk(other) for other in found)
    ]
    return [count for count in outermost if not _is_taken_apart(count, body)]


def _is_taken_apart(value: ast.expr, body: list[ast.stmt]) -> bool:
    """Whether the host reads a part of the value. A helper may return the SM count among other properties."""
    wholes = {ast.unparse(node.value) for node in walk(body) if isinstance(node, ast.Subscript | ast.Attribute)}
    names = [name for node in walk(body) for name, given in bindings(node) if given is value]
    return any(isinstance(node, ast.Tuple) or ast.unparse(node) in wholes for node in [value, *names])


def _variable(call_site: CallSite, counts: list[ast.expr]) -> str | None:
    """The variable that holds the SM count and sizes the grid. Buffers that it sizes will grow with it."""
    for statement in call_site.feeding(call_site.subscript):
        for node in ast.walk(statement):
            match node:
                # `min(SM count, tiles)` is not the SM count, and a multiple of it could exceed the tiles.
                case ast.Assign([ast.Name(name)], value) if {*counts} & {*ast.walk(value)} and not calls(value, "min"):
                    if call_site.definition(name) is statement and call_site.first_use(name):
                        return name
    return None


def _first_reader(call_site: CallSite, counts: list[ast.expr]) -> ast.stmt | None:
    """The first statement that reads the SM count, if the grid depends on the count and every read can be scaled."""
    if not {*counts} & {*walk([call_site.subscript, *call_site.feeding(call_site.subscript)])}:
        return None
    holders = [call_site.written_in.get(count) for count in counts]
    are_plain = all(isinstance(holder, ast.Assign) or holder is call_site.statement for holder in holders)
    return min(filter(None, holders), key=call_site.path.index) if are_plain else None


class ProgramsPerSm(Rewrite):
    """Multiplies the `variable` that holds the SM count. If there is none, it multiplies every read of the count."""

    name, is_evident = NAME, True

    def __init__(self, site_view: SiteView, instances: list[LaunchInstance], variable: str | None) -> None:
        super().__init__(site_view, instances[0])
        self.instances, self._variable, self._counts = instances, variable, _counts(self.call_site)
        self.search_space = {"programs_per_sm": [2, 3, 4, 6, 8, 12, 16]}
        self.seeds = [{"programs_per_sm": min(4, max(2, self.compiled.resident_programs))}]
        if len(instances) == 1:
            self.vary_warps()

    @property
    def key(self) -> str:
        return f"{NAME} in {self.call_site.function.name}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        for call_site in (instance.call_site for instance in self.instances):
            for launch in filter(call_site.covers, launches):
                first = (
                    call_site.first_use(self._variable) if self._variable else _first_reader(call_site, self._counts)
                )
                return call_site.guard_terms(launch, first or call_site.statement, {self._variable or ""})
        return None

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        factor, why = config["programs_per_sm"], "  # several programs per SM hide load latency"
        if self._variable:
            patch.overrides.assign(self._variable, f"*= {factor}{why}")
            return
        first, name = _first_reader(self.call_site, self._counts), patch.host_name("programs_per_sm")
        assert first
        patch.call_site.insert_before(first, f"{name} = {patch.guard.choose(str(factor), '1')}{why}")
        for count in self._counts:
            patch.call_site.replace(count, self._scaled(count, f"{name} * {patch.call_site.text(count)}"))

    def _scaled(self, count: ast.expr, product: str) -> str:
        operators = (node for node in walk(self.call_site.function.body) if isinstance(node, ast.BinOp | ast.UnaryOp))
        return f"({product})" if any(count in ast.iter_child_nodes(operator) for operator in operators) else product

    def title(self, config: Config) -> str:
        return f"{config['programs_per_sm']} programs per SM{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        factor, count = config["programs_per_sm"], self._variable or ast.unparse(self._counts[0])
        return Reasoning(
            bad_relation=(
                f"The grid is `{count}`, the SM count, though {self.compiled.resident_programs} programs fit "
                "on an SM. Each waits for its own loads, row after row, and no other warp can cover the wait."
            ),
            preconditions=[
                f"Each program's share of the loop, and every partial buffer, is sized from `{count}`",
                "No program waits for another",
            ],
            changed_relation=f"Work to slots: {factor} times the programs, each with 1/{factor} of the loop.",
            predicted_evidence=[self.expects("programs", ">"), self.expects("warps_in_flight", ">")],
            new_cost=f"{factor} times the bytes in partial buffers, and in the reduction that follows.",
            falsifier=self.expects("warps_in_flight", "<="),
        )


def _variable_to_scale(site_view: SiteView, instance: LaunchInstance) -> str | None:
    """Checks the preconditions for one launch. Returns None if the SM count is read without a variable."""
    call_site, slots = instance.call_site, instance.compiled.resident_programs * site_view.device.sm_count
    require(instance.launch.programs < slots, "the grid already fills the GPU")
    require(_is_persistent(call_site), "the kernel is not persistent, or its programs wait for each other")
    counts = _counts(call_site)
    variable = _variable(call_site, counts)
    require(variable or _first_reader(call_site, counts), "the grid does not follow an SM count that can be scaled")
    return variable


def find(site_view: SiteView) -> Findings:
    """Launches that share one SM count, such as those in the two arms of an `if`, make one rewrite."""
    sharing: dict[tuple[ast.AST, str | None], list[LaunchInstance]] = {}
    found = Findings()
    for instance in site_view.instances:
        try:
            variable = _variable_to_scale(site_view, instance)
        except DeclinedError as error:
            found.declined.append(str(error))
        else:
            sharing.setdefault((instance.call_site.function, variable), []).append(instance)
    found.extend(ProgramsPerSm(site_view, instances, variable) for (_, variable), instances in sharing.items())
    return found
