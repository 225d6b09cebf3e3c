"""Checks that `torch.compile(fullgraph=True)` still traces every site that it traced before."""

import ast

from kernelhone import cancel
from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evidence import Probe, Site, Symbol
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, is_kernel
from kernelhone.ledger import CUT_SHORT
from kernelhone.records import GateResult

SUBJECT = "whether torch.compile still traces it"
_TRACING_S = 20
_REMEDY = (
    "Keep the old code while tracing: test `not torch.compiler.is_compiling()` first, and in a `triton_op` also that "
    "each tensor's type is `torch.Tensor` or `torch.nn.Parameter`"
)


def _seen_by_dynamo(code: Codebase, symbol: Symbol) -> list[str]:
    """The syntax of a symbol that Dynamo traces, which is everything but a kernel's body."""
    parts: list[ast.AST] = []
    for node in code[symbol.file].symbols.get(symbol.name, []):
        parts += [node.args, *node.decorator_list] if isinstance(node, Function) and is_kernel(node) else [node]
    return [ast.dump(part) for part in parts]


def _new_break(case: GateInput, site: Site) -> str:
    """Describes a graph break that the candidate has and the baseline does not. Returns "" if there is none."""
    for capture in representatives(case, site):
        call = call_of(site, Probe(capture=capture.id))
        # torch.compile makes a size symbolic once it has seen it change.
        for dynamic in (False, True):
            if cause := case.candidate_version.compiler.graph_break(call, dynamic):
                if case.workers.baseline.compiler.graph_break(call, dynamic):
                    break
                mode = "fullgraph=True, dynamic=True" if dynamic else "fullgraph=True"
                return f"`torch.compile({mode})` traces `{site.root.name}` without it, and with it fails: {cause}"
    return ""


def rule(case: GateInput) -> GateResult | None:
    if all(
        _seen_by_dynamo(case.before, symbol) == _seen_by_dynamo(case.after, symbol) for symbol in case.candidate.symbols
    ):
        return None
    case.left_to_check[:] = [SUBJECT]
    if not case.may_skip_checks:
        return _check_sites(case)
    with cancel.optional(_TRACING_S):
        return _check_sites(case)
    case.candidate.unchecked.append(f"{SUBJECT}: {CUT_SHORT}")
    return None


def _check_sites(case: GateInput) -> GateResult | None:
    for site in (site for site in case.sites if site.kind != "launch"):
        try:
            if found := _new_break(case, site):
                return GateResult(verdict="rejected", gate="correctness", reason=f"{found}. {_REMEDY}")
        except SandboxError as error:
            case.candidate.unchecked.append(f"`{site.root.name}` under torch.compile: {error}")
    return None
