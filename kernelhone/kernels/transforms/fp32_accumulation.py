"""Accumulates sums of 16-bit floats in fp32, since reordering them in 16 bits could make the rounding error larger."""

import ast

from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.source.ast_builders import changed, expression, operand, replaced
from kernelhone.kernels.source.module import calls, last_name, stores


def with_wide_sums(flow: Flow) -> tuple[list[ast.stmt], list[str]]:
    """The body with its 16-bit sums taken in fp32, and the tensor arguments whose dtype those sums had."""
    kinds: dict[str, str] = {}
    sums: dict[ast.AST, str] = {}
    bases: dict[str, None] = {}
    for statement in (statement for statement in flow.known if not isinstance(statement, ast.If | ast.For)):
        for node in calls(statement, "sum"):
            call = flow.operands(node)
            has_own_dtype = any(keyword.arg == "dtype" for keyword in call.keywords)
            if call.args and not has_own_dtype and (base := _narrow(flow, call.args[0], kinds)):
                wide = expression(f"{operand(call.args[0])}.to({flow.kernel.language}float32)")
                sums[node] = f"{ast.unparse(changed(call, args=[wide, *call.args[1:]]))}.to({base}.dtype.element_ty)"
                bases[base] = None
        if isinstance(statement, ast.Assign):
            kinds |= dict.fromkeys(stores(statement), _narrow(flow, statement.value, kinds))
        elif isinstance(statement, ast.AugAssign):
            kinds[ast.unparse(statement.target)] = _narrow(
                flow, ast.BinOp(statement.target, statement.op, statement.value), kinds
            )
    return replaced(flow.kernel.node.body, sums), list(bases)


def starts_in_fp32(block: list[ast.stmt], total: str) -> bool:
    """Whether the block's last assignment to the variable visibly gives it the type fp32."""
    match next((statement for statement in reversed(block) if total in stores(statement)), None):
        case ast.Assign(_, ast.Call(ast.Attribute(_, "trans"), [ast.Name(turned)])) as statement:
            return starts_in_fp32(block[: block.index(statement)], turned)
        case ast.Assign(_, value):
            return _is_fp32(value)
    return False


def _is_fp32(value: ast.expr) -> bool:
    match value:
        case ast.Constant(float()) | ast.Call(ast.Name("float")):
            return True
        case ast.UnaryOp(ast.USub(), inner):
            return _is_fp32(inner)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _is_fp32(left) and _is_fp32(right)
        case ast.Call(ast.Attribute(_, "zeros" | "full")):
            return "float32" in ast.unparse(value)
    return False


def _narrow(flow: Flow, node: ast.expr, kinds: dict[str, str]) -> str:
    """The tensor argument whose 16-bit float dtype the expression visibly has, or ""."""
    match node:
        case ast.Name(name):
            return kinds.get(name, "")
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
            parts = [left, right]
        case ast.Call(args=[_, *parts]) if last_name(node) == "where":
            pass
        case _:
            load = flow.access(node)
            return load.base if load and flow.item_bytes(load) == 2 and flow.launch.tensors[load.base].is_float else ""
    found = [_narrow(flow, part, kinds) for part in parts if not isinstance(part, ast.Constant)]
    is_one_type = all(found) and len({flow.launch.tensors[base].dtype for base in found}) == 1
    return found[0] if is_one_type else ""
