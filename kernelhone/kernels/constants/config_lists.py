"""Finds the list in which a file keeps one autotuner's configurations, away from the decorator."""

import ast

from kernelhone.evidence import Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import is_text


def own_list(code: Codebase, file: str, given: ast.expr) -> ast.List | None:
    """The list that `given` names, or that the function which it calls returns, if nothing else reads that."""
    match given:
        case ast.Name(name) | ast.Call(ast.Name(name), [], []):
            symbol, source = Symbol(file=file, name=name), code[file]
        case _:
            return None
    reads = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Name) and node.id == name
        if isinstance(node.ctx, ast.Load)
    ]
    if len(reads) > 1 or any(user.file != file for user in code.users(symbol)):
        return None
    match given, source.symbols.get(name):
        case ast.Name(), [ast.Assign([ast.Name()], ast.List() as listed) | ast.AnnAssign(_, _, ast.List() as listed)]:
            return listed
        case ast.Call(), [ast.FunctionDef(body=[*before, ast.Return(ast.List() as listed)], decorator_list=[])]:
            return listed if all(map(is_text, before)) else None
    return None
