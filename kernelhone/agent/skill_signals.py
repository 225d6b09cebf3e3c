"""Reduces a site's evidence to the signals that trigger skills."""

import ast

from kernelhone.evidence import Profile
from kernelhone.kernels.analysis.inline_helpers import with_helpers_inlined
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.analysis.operations import MATMULS
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.source.ast_builders import argument, assigned, bindings, exposed
from kernelhone.kernels.source.module import calls, last_name, stores
from kernelhone.records import Candidate
from kernelhone.skills.triggers import Signals

_EXPONENTIALS = frozenset(["exp", "exp2", "fast_expf", "sigmoid", "softmax"])


def read_signals(site_view: SiteView, profile: Profile, policy: str, candidates: list[Candidate]) -> Signals:
    """Reads the signals. Where the site makes several launches, each signal takes its worst value among them."""
    site = site_view.site
    launches = [launch for per_call in site_view.launches.values() for launch in per_call]
    builds = [launch.compiled for launch in launches if launch.compiled]
    kernels = {
        symbol: with_helpers_inlined(kernel)
        for symbol in {launch.kernel for launch in launches}
        if (kernel := Kernel.find(site_view.code, symbol))
    }
    blocks = [
        size
        for launch in launches
        for name, size in launch.scalars.items()
        if launch.kernel in kernels and kernels[launch.kernel].shapes_tiles(name)
    ]
    counted = [build for build in builds if build.counts_are_complete and build.moved_bytes]
    return Signals(
        measured=profile.device.can_time,
        limit=site.limit,
        share=site.share,
        roof_fraction=site.roof_fraction,
        occupancy=min((build.occupancy for build in builds), default=None),
        registers=max((build.registers for build in builds if build.registers is not None), default=None),
        spill_bytes=max((build.spill_bytes for build in builds if build.spill_bytes is not None), default=None),
        vector_bytes=min((build.vector_bytes for build in builds), default=None),
        widest_block=max(blocks, default=0),
        excess_lanes=max((1 - build.moved_bytes / build.requested_bytes for build in counted), default=0),
        launches_per_call=max(map(len, site_view.launches.values()), default=0),
        has_dot=any(kernel.has_dot for kernel in kernels.values()),
        has_reduction=any(kernel.crosses_elements for kernel in kernels.values()),
        has_loop=any(kernel.loops for kernel in kernels.values()),
        has_atomics=any(kernel.has_atomics for kernel in kernels.values()),
        has_attention=any(map(has_attention, kernels.values())),
        carries_state=any(map(carries_state, kernels.values())),
        has_indexed_stores=any(map(has_indexed_stores, kernels.values())),
        is_eager=not site.kernels,
        low_precision=any(
            tensor.is_float and tensor.item_bytes < 4 for capture in site.captures for tensor in capture.tensors
        ),
        autotuned=any(kernel.autotune for kernel in kernels.values()),
        recompiles=bool(site_view.site.recompiles),
        host_bound=profile.host_bound,
        uses_graphs=profile.uses_graphs,
        uses_torch_compile=profile.uses_torch_compile,
        policy=policy,
        candidates=len(candidates),
        wrong_candidates=sum(candidate.correct is False for candidate in candidates),
    )


def has_attention(kernel: Kernel) -> bool:
    """Whether the exponential of one matrix product is an operand of another."""

    def is_exponential(call: ast.Call) -> bool:
        helper = kernel.helper(call.func)
        return bool(_EXPONENTIALS & (helper.operations if helper else {last_name(call)}))

    def weighs_by_scores(function: Kernel) -> bool:
        origins = _Origins(function.body)
        operands = [operand for call in calls(function.body) for operand in _product_operands(call)]
        exponents = [value for call in origins.calls(operands) if is_exponential(call) for value in call.args]
        return any(map(_product_operands, origins.calls(exponents)))

    return any(map(weighs_by_scores, [kernel, *kernel.helpers.values()]))


def carries_state(kernel: Kernel) -> bool:
    """Whether the kernel scans, or a loop stores values that depend on what its earlier iterations loaded."""
    for loop in kernel.loops:
        origins = _Origins(loop)
        values = [value for call in calls(loop, "store") if (value := argument(call, 1, "value"))]
        stored = {node.id for node in origins.nodes(values) if isinstance(node, ast.Name)}
        # A variable that one branch sets and another reads looks carried too, but has no first value outside the loop.
        outside = set(ast.walk(kernel.counted)) - set(ast.walk(loop))
        carried = exposed(loop.body) & stores(loop) & assigned(node for node in outside if isinstance(node, ast.Name))
        if any(origins.has_load(ast.Name(name)) for name in carried & stored):
            return True
    return "associative_scan" in kernel.operations


def has_indexed_stores(kernel: Kernel) -> bool:
    """Whether the address of a store or an atomic depends on loaded data."""
    origins = _Origins(kernel.body)
    writes = [call for call in calls(kernel.body) if last_name(call).startswith(("store", "atomic_"))]
    return any(origins.has_load(address) for call in writes if (address := argument(call, 0, "pointer")))


def _product_operands(call: ast.Call) -> list[ast.expr]:
    """The two sides of a matrix product, written as a `dot` or as the sum of a product. Other calls have none."""
    match last_name(call), call.args:
        case name, operands if name in MATMULS:
            return operands[:2]
        case "sum", [ast.BinOp(left, ast.Mult(), right), *_]:
            return [left, right]
    return []


class _Origins:
    """What the values in a piece of code are computed from, whatever the order of its statements.

    This is enough to choose advice, and unlike `Flow` it follows any kernel. A load's address is no part of its value.
    """

    def __init__(self, code: ast.AST) -> None:
        self._values: dict[str, list[ast.expr]] = {}
        for node in ast.walk(code):
            pairs = bindings(node)
            if isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value:
                pairs = [(node.target, node.value)]
            for target, value in pairs:
                for name in stores(target):
                    self._values.setdefault(name, []).append(value)

    def nodes(self, expressions: list[ast.expr]) -> set[ast.AST]:
        found, pending = set[ast.AST](), list[ast.AST](expressions)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                if isinstance(node, ast.Name):
                    pending += self._values.get(node.id, [])
                elif last_name(node) != "load":
                    pending += ast.iter_child_nodes(node)
        return found

    def calls(self, expressions: list[ast.expr]) -> list[ast.Call]:
        return [node for node in self.nodes(expressions) if isinstance(node, ast.Call)]

    def has_load(self, expression: ast.expr) -> bool:
        return any(last_name(call) == "load" for call in self.calls([expression]))
