"""Specializes a kernel as one launch compiles it, and finds the host's test for launches that compile the same."""

import ast
import re
from collections.abc import Collection
from typing import Any

from kernelhone.evidence import Launch
from kernelhone.kernels.analysis.block_pointers import with_plain_pointers
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.heuristics import set_by_heuristics
from kernelhone.kernels.source.ast_builders import argument, assigned, changed, conjuncts, rebuilt, substituted, walk
from kernelhone.kernels.source.module import calls, is_text, last_name, loads

_EVALUABLE = (
    *(ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Load),
    *(ast.cmpop, ast.boolop, ast.unaryop, ast.operator),
)
_TYPE = re.compile(r"d?type|(b?float|u?int)\d\w*")
_OPPOSITES: dict[type, type[ast.cmpop]] = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is}


def _known(launch: Launch) -> dict[str, Any]:
    return launch.scalars | launch.constants | dict.fromkeys(launch.tensors, ...)


def _decide_statically(test: ast.expr, kernel: Kernel, known: dict[str, Any]) -> tuple[ast.expr, bool] | None:
    """The part of the test by which the compiler decides it, and the outcome."""
    names = loads(test)
    compared_by_identity = {
        ast.unparse(node.left) for node in ast.walk(test) if isinstance(node, ast.Compare) and _is_identity(node)
    }
    is_compile_time = (
        names & set(kernel.parameters) <= {*kernel.constexprs, *compared_by_identity} and not names & kernel.assigned
    )
    if is_compile_time and names <= known.keys() and all(isinstance(node, _EVALUABLE) for node in ast.walk(test)):
        try:
            return test, bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"__builtins__": {}}, known))
        except (TypeError, ValueError, ArithmeticError):
            return None
    if not isinstance(test, ast.BoolOp):
        return None
    for operand in test.values:
        if (found := _decide_statically(operand, kernel, known)) and found[1] == isinstance(test.op, ast.Or):
            return found
        # A call may have effects, so no later operand can stand for the test.
        if calls(operand):
            break
    return None


def _is_on_a_type(test: ast.expr) -> bool:
    given = set(walk([passed for call in calls(test) for passed in [*call.args, *call.keywords]]))
    return any(isinstance(node, ast.Attribute) and _TYPE.fullmatch(node.attr) for node in set(ast.walk(test)) - given)


def left_out(kernel: Kernel, launch: Launch) -> set[ast.AST]:
    """The nodes of the branches that the launch does not compile, or may not, as they depend on a dtype."""
    known, arms = _known(launch), list[ast.AST]()
    for node in (node for node in ast.walk(kernel.body) if isinstance(node, ast.If | ast.IfExp)):
        if found := _decide_statically(node.test, kernel, known):
            arm = node.orelse if found[1] else node.body
            arms += arm if isinstance(arm, list) else [arm]
        elif _is_on_a_type(node.test):
            arms.append(node)
    return set(walk(arms))


def specialized(call_site: CallSite, launch: Launch, undecided: Collection[str] = ()) -> tuple[Kernel, list[str]]:
    """The kernel with its helpers inlined, plain pointers and its static branches decided, and the conditions."""
    kernel, arguments = call_site.kernel, call_site.arguments | set_by_heuristics(call_site)
    conditions: list[ast.expr] = []
    # The host cannot test what an autotuner or an opaque `**kwargs` sets, or a heuristic that it cannot repeat.
    has_hidden_arguments = len(kernel.node.decorator_list) > 1 or call_site.is_autotuned or call_site.opaque_kwargs
    hidden = set(kernel.parameters) - arguments.keys() if has_hidden_arguments else set()
    known = {name: value for name, value in _known(launch).items() if name not in {*hidden, *undecided}}

    def decide(test: ast.expr) -> bool | None:
        if not (found := _decide_statically(test, kernel, known)):
            return None
        part, outcome = found
        given = {name: _given(arguments.get(name), known[name], conditions) for name in sorted(loads(part))}
        conditions.extend(_claims(substituted(part, given), outcome))
        return outcome

    def choose(old: ast.AST, new: ast.AST) -> Any:
        outcome = decide(old.test) if isinstance(old, ast.IfExp) else None
        return new if outcome is None else getattr(new, "body" if outcome else "orelse")

    def prune(block: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in (statement for statement in block if not is_text(statement)):
            if isinstance(statement, ast.If) and (outcome := decide(statement.test)) is not None:
                kept += prune(statement.body if outcome else statement.orelse)
            elif isinstance(statement, ast.If | ast.For):
                body = prune(statement.body) or [ast.Pass(lineno=0)]
                kept.append(changed(statement, body=body, orelse=prune(statement.orelse)))
            else:
                kept += _normalized(rebuilt(statement, choose))
        return kept

    return with_plain_pointers(kernel.with_body(prune(call_site.whole_kernel.counted.body))), _shortest(conditions)


def _is_identity(node: ast.Compare) -> bool:
    return isinstance(node.ops[0], ast.Is | ast.IsNot)


def _given(given: ast.expr | None, value: Any, conditions: list[ast.expr]) -> str:
    """The host's code for a parameter's value. The test of a conditional expression is added to `conditions`."""
    match given:
        case None:
            return repr(value)
        case ast.IfExp(test, ast.Constant(True), ast.Constant(False)):
            return ast.unparse(test)
        case ast.IfExp(test, chosen, ast.Constant(other)):
            conditions += _claims(test, other != value)
            return ast.unparse(chosen) if other != value else repr(other)
    return ast.unparse(given)


def _normalized(statement: ast.stmt) -> list[ast.stmt]:
    """The statement with one name to an assignment, no type hint, and accumulations as `+=`, `|=` or `^=`."""
    match statement:
        case ast.AnnAssign(target, annotation, ast.expr() as value) if "constexpr" not in ast.dump(annotation):
            return _normalized(ast.Assign([target], value, lineno=statement.lineno))
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) as whole) if len(targets) == len(values):
            if not assigned(targets) & loads(whole):
                pairs = zip(targets, values, strict=True)
                return [changed(statement, targets=[target], value=value) for target, value in pairs]
        case ast.Assign([ast.Name(name) as target], ast.BinOp(ast.Name(first), sign, value)) if first == name:
            if isinstance(sign, ast.Add | ast.BitOr | ast.BitXor):
                return [ast.AugAssign(target, sign, value, lineno=statement.lineno)]
        case ast.Assign([ast.Name(name) as target], ast.Call() as call) if last_name(call) == "dot":
            if isinstance(total := argument(call, 2, "acc"), ast.Name) and total.id == name and len(call.args) <= 3:
                others = [keyword for keyword in call.keywords if keyword.arg != "acc"]
                matmul = changed(call, args=call.args[:2], keywords=others)
                return [ast.AugAssign(target, ast.Add(), matmul, lineno=statement.lineno)]
    return [statement]


def _claims(test: ast.expr, holds: bool) -> list[ast.expr]:
    """The simplest conditions that together say that the test holds, or that it fails."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return _claims(inner, not holds)
        case ast.BoolOp(joint, values) if isinstance(joint, ast.And) == holds:
            return [claim for operand in values for claim in _claims(operand, holds)]
        case ast.Compare(_, [sign], _) if not holds and type(sign) in _OPPOSITES:
            return [changed(test, ops=[_OPPOSITES[type(sign)]()])]
    return conjuncts(test) if holds else [ast.UnaryOp(ast.Not(), test)]


def _shortest(conditions: list[ast.expr]) -> list[str]:
    """The conditions as code, without those that are always true, repeated, or implied by an equality."""
    compared = [
        condition
        for condition in conditions
        if isinstance(condition, ast.Compare) and not loads(condition.comparators[0])
    ]
    equal = {ast.unparse(comparison.left) for comparison in compared if isinstance(comparison.ops[0], ast.Eq)}
    implied = [
        comparison
        for comparison in compared
        if isinstance(comparison.ops[0], ast.NotEq) and ast.unparse(comparison.left) in equal
    ]
    kept = (
        condition
        for condition in conditions
        if loads(condition) - {"True", "False", "None"} and condition not in implied
    )
    return list(
        dict.fromkeys(
            f"({ast.unparse(condition)})" if _is_loose(condition) else ast.unparse(condition) for condition in kept
        )
    )


def _is_loose(node: ast.expr) -> bool:
    return isinstance(node, ast.BoolOp | ast.IfExp)
