"""Spells out the `*x.stride()` and `*x.shape` of a launch, so that each parameter has its own code."""

import ast
from typing import TypeGuard

from kernelhone.evidence import Launch, TensorSpec
from kernelhone.kernels.trees import statements


def positional(call: ast.Call, parameters: list[str], launch: Launch) -> list[ast.expr] | None:
    """None if something else is unpacked. What is spelled out here stands on no line, and cannot be edited."""
    found: list[ast.expr] = []
    for given in call.args:
        if not isinstance(given, ast.Starred):
            found.append(given)
            continue
        passed = [*zip(parameters, found, strict=False), *((each.arg or "", each.value) for each in call.keywords)]
        tensors = launch.beside | {ast.unparse(code): launch.tensors.get(name) for name, code in passed}
        entries = _entries(given.value, tensors)
        values = [launch.scalars.get(name) for name in parameters[len(found) :]]
        if entries is None or len(entries) > len(values):
            return None
        if any(ours not in (None, theirs) for (_, ours), theirs in zip(entries, values, strict=False)):
            return None
        found += [each.value for code, _ in entries for each in statements(code) if isinstance(each, ast.Expr)]
    return found


def _entries(node: ast.expr, tensors: dict[str, TensorSpec | None]) -> list[tuple[str, int | None]] | None:
    """The code of each, and its value in this launch where that is known."""
    match node:
        case ast.IfExp(_, body, orelse):
            # As in `x.stride() if x is not None else (0, 0)`.
            counts = {len(each.elts) for each in (body, orelse) if _is_spelled_out(each)}
            if len(counts) == 1:
                return [(f"({ast.unparse(node)})[{place}]", None) for place in range(counts.pop())]
        case ast.Subscript(whole, ast.Slice(lower, upper, None)) if entries := _entries(whole, tensors):
            try:
                start, stop = (ast.literal_eval(each) if each else None for each in (lower, upper))
            except ValueError:
                return None
            return entries[start:stop]
        case ast.Call(ast.Attribute(owner, "stride"), [], []) if spec := tensors.get(ast.unparse(owner)):
            return [(f"{ast.unparse(node.func)}({axis})", each) for axis, each in enumerate(spec.strides)]
        case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), [], []):
            if spec := tensors.get(ast.unparse(owner)):
                return [(f"{ast.unparse(node)}[{axis}]", each) for axis, each in enumerate(spec.shape)]
    return None


def _is_spelled_out(node: ast.expr) -> TypeGuard[ast.Tuple | ast.List]:
    return isinstance(node, ast.Tuple | ast.List) and not any(isinstance(each, ast.Starred) for each in node.elts)
