"""Proves that an edit to a kernel lies wholly behind new constants, so that callers who pass none see no change."""

import ast
import operator
from typing import Any

from kernelhone.kernels.source.ast_builders import changed, rebuilt
from kernelhone.kernels.source.module import Function, last_name, parameters, stores

# The options that do nothing when they are given these values.
_UNSET = {"sem": None, "num_stages": None, "loop_unroll_factor": None, "eviction_policy": ""}
_COMPARISONS = {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le}


def _without_leading_constants(test: ast.BoolOp) -> ast.expr:
    first, *rest = test.values
    if not isinstance(first, ast.Constant):
        return test
    if bool(first.value) == isinstance(test.op, ast.Or):
        return first
    return _without_leading_constants(changed(test, values=rest)) if rest[1:] else rest[0]


def _is_unset(keyword: ast.keyword) -> bool:
    return isinstance(keyword.value, ast.Constant) and (keyword.arg, keyword.value.value) in _UNSET.items()


def _folded(body: list[ast.stmt], given: list[str], switches: dict[str, ast.Constant]) -> list[str]:
    """The syntax of the body without what the switches turn off. `given` names the kernel's parameters."""

    def fold(_: ast.AST, node: ast.AST) -> Any:
        match node:
            case ast.Name(name) if name in switches:
                return switches[name]
            case ast.If(ast.Constant(value), taken, other) | ast.IfExp(ast.Constant(value), taken, other):
                return taken if value else other
            case ast.UnaryOp(ast.Not(), ast.Constant(value)):
                return ast.Constant(not value)
            case ast.BoolOp():
                return _without_leading_constants(node)
            case ast.Compare(ast.Constant(int() as left), [sign], [ast.Constant(int() as right)]):
                return ast.Constant(_COMPARISONS[type(sign)](left, right)) if type(sign) in _COMPARISONS else node
            case ast.Assign([ast.Name(name)], value) if name in given and ast.unparse(value) == f"{name} // 1 * 1":
                return []
            case ast.Call(function, _, keywords):
                kept = [keyword for keyword in keywords if not _is_unset(keyword)]
                is_plain_range = last_name(function) == "range" and not kept
                return changed(node, func=ast.Name("range", ast.Load()) if is_plain_range else function, keywords=kept)
        return node

    return [ast.dump(statement) for statement in rebuilt(body, fold)]


def is_unchanged_by_default(old: ast.AST | None, new: ast.AST | None) -> bool:
    """Whether the new kernel is the old one with more constants, and is the same while those keep their defaults."""
    if not (isinstance(old, Function) and isinstance(new, Function)):
        return False
    if (count := len(new.args.args) - len(old.args.args)) <= 0 or len(new.args.defaults) < count:
        return False
    added = dict(zip(new.args.args[-count:], new.args.defaults[-count:], strict=True))
    switches = {
        parameter.arg: default
        for parameter, default in added.items()
        if isinstance(default, ast.Constant) and "constexpr" in ast.dump(parameter)
    }
    shortened = changed(new.args, args=new.args.args[:-count], defaults=new.args.defaults[:-count])
    heads = [ast.dump(changed(old, body=[])), ast.dump(changed(new, args=shortened, body=[]))]
    if len(switches) < count or heads[0] != heads[1] or any(switches.keys() & stores(part) for part in new.body):
        return False
    return _folded(old.body, parameters(old), {}) == _folded(new.body, parameters(old), switches)
