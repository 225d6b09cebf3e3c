"""Turns a formula back into code, for the host or for the kernel."""

import ast
from collections.abc import Callable

import sympy

from kernelhone.errors import DeclinedError
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import PROGRAMS, Access
from kernelhone.kernels.source.ast_builders import assigned, assignment, exposed, expression, operand, walk
from kernelhone.kernels.source.module import loads

_SIGNS = {"FloorDiv": "//", "Mod": "%"}


def printed(flow: Flow, formula: sympy.Expr, name_of: Callable[[sympy.Symbol], str], cdiv: str = "") -> str:
    """The formula as code.

    `name_of` gives the code for a symbol, or nothing. `cdiv` is that function's name, if any.
    """

    def factor(part: sympy.Expr) -> str:
        if part.is_Integer:
            return str(part)
        if part.is_Pow and part.exp > 0:
            return " * ".join([factor(part.base)] * int(part.exp))
        if part.is_Symbol and (code := name_of(part)):
            return operand(code)
        kind, given = flow.terms.get(part, ("", ()))
        if len(given) == 2 and kind in (*_SIGNS, "cdiv"):
            left, right = (operand(printed(flow, value.formula, name_of, cdiv)) for value in given)
            if kind == "cdiv" and cdiv:
                return f"{cdiv}({left}, {right})"
            return f"(({left} + {right} - 1) // {right})" if kind == "cdiv" else f"({left} {_SIGNS[kind]} {right})"
        raise DeclinedError(f"`{part}` cannot be written there")

    code = ""
    for term in sorted(sympy.expand(formula).as_ordered_terms(), key=lambda term: term.could_extract_minus_sign()):
        sign, size = ("-", -term) if term.could_extract_minus_sign() else ("+", term)
        code += f" {sign} {' * '.join(map(factor, size.as_ordered_factors()))}"
    return ast.unparse(expression(code.removeprefix(" + ").strip()))


def in_kernel(flow: Flow, formula: sympy.Expr, at: ast.stmt, more: dict[sympy.Symbol, str]) -> str:
    """The formula as kernel code, in the variables that keep one value and exist before the statement `at`."""
    body = flow.kernel.node.body
    names = {parameter: parameter.name for parameter in map(sympy.Symbol, flow.kernel.parameters)}
    names |= {program: f"{flow.kernel.language}program_id({axis})" for axis, program in enumerate(PROGRAMS)}
    stored = [node for node in walk(body) if isinstance(node, ast.Name) and _is_store(node)]
    for name in sorted(assigned(body) & flow.known[at]):
        writes = [target for target in stored if target.id == name]
        values = {flow[target].formula if target in flow.values else None for target in writes}
        if name in flow.kernel.parameters:
            keeps_its_value = len(writes) == 1 and values == {sympy.Symbol(name)} and _is_bound(body, name)
            if not keeps_its_value:
                del names[sympy.Symbol(name)]
        elif len(writes) == 1 and (value := values.pop()) is not None and value.is_Symbol and not flow[writes[0]].shape:
            names[value] = name
    return printed(flow, formula, lambda symbol: (names | more).get(symbol, ""), f"{flow.kernel.language}cdiv")


def at_access(flow: Flow, formula: sympy.Expr, access: Access, more: dict[sympy.Symbol, str] | None = None) -> str:
    """The formula as code just before the access, where its element indices and loop variables exist."""
    names = dict(more or {})
    for element, size in flow.elements.items():
        later_axes = len(element.name) - len(element.name.rstrip("'"))
        names[element] = f"{flow.kernel.language}arange(0, {size})"
        if later_axes:
            names[element] += f"[:{', None' * later_axes}]"
    for loop in flow.loops_around(access):
        target = sympy.Symbol(f"<target of {loop.counter}>")
        names[target] = ast.unparse(loop.node.target)
        formula = formula.xreplace({loop.counter: (target - loop.start.formula) / loop.step.formula})
    return in_kernel(flow, formula, flow.statement_of(access), names)


class ScalarCode:
    """Writes scalar formulas before the statement `at`, as briefly as the kernel's variables allow.

    It uses those of `variables` from which `source` is computed, since they are the author's names for the parts.
    """

    def __init__(self, flow: Flow, at: ast.stmt, source: ast.AST, variables: set[str]) -> None:
        self._flow, body, language = flow, flow.kernel.node.body, flow.kernel.language
        wanted = _feeding(flow.kernel.inputs, loads(source))
        # A variable that only some branches assign is sure to exist only if `source` reads it.
        usable = wanted - (exposed(_before(body, at), wanted) - {*flow.kernel.parameters} - loads(source))
        usable = (usable | {*flow.kernel.parameters}) & variables
        scalars = {name: value.formula for name, value in flow.scopes[at].items() if name in usable and not value.shape}
        self._names = {program: f"{language}program_id({axis})" for axis, program in enumerate(PROGRAMS)}
        self._names |= {formula: name for name, formula in reversed(scalars.items()) if formula.is_Symbol}
        self._compound = {
            sympy.Symbol(f"<variable {name}>"): (name, formula)
            for name, formula in scalars.items()
            if formula.is_Add or formula.is_Mul
        }
        self._names |= {symbol: name for symbol, (name, _) in self._compound.items()}

    def of(self, formula: sympy.Expr) -> str:
        return self._printed(self._shortest(formula))

    def is_negative(self, formula: sympy.Expr) -> str:
        """The code of `formula < 0`, with its subtracted terms moved to the other side."""
        constant, rest = self._shortest(formula).as_coeff_Add()
        larger = -sympy.Add(*(term for term in sympy.Add.make_args(rest) if term.could_extract_minus_sign()))
        sign, constant = (">=", constant + 1) if constant < 0 else (">", constant)
        return f"{self._printed(larger - constant)} {sign} {self._printed(rest + larger)}"

    def _printed(self, formula: sympy.Expr) -> str:
        def name_of(symbol: sympy.Symbol) -> str:
            kind, given = self._flow.terms.get(symbol, ("", ()))
            if symbol in self._names or kind not in ("FloorDiv", "cdiv") or len(given) != 2:
                return self._names.get(symbol, "")
            left, right = (self.of(value.formula) for value in given)
            is_ceiling = kind == "cdiv"
            return (
                f"{self._flow.kernel.language}cdiv({left}, {right})"
                if is_ceiling
                else f"{operand(left)} // {operand(right)}"
            )

        return printed(self._flow, formula, name_of)

    def _shortest(self, formula: sympy.Expr) -> sympy.Expr:
        """The formula, with variables in place of the sums and products that they hold."""

        def cost(option: sympy.Expr) -> tuple[int, int]:
            summands = sympy.Add.make_args(option)
            return len(option.free_symbols - self._names.keys()), sum(len(part.free_symbols) + 1 for part in summands)

        formula = sympy.expand(formula)
        options = [formula]
        for symbol, (_, value) in self._compound.items():
            for pivot in (part for part in sympy.Add.make_args(value) if part.free_symbols):
                ratios = (summand / pivot for summand in sympy.Add.make_args(formula))
                count = sympy.Add(*(ratio for ratio in ratios if sympy.denom(ratio) == 1))
                options.append(sympy.expand(formula + count * (symbol - value)))
        best = min(options, key=cost)
        return formula if best == formula else self._shortest(best)


def _feeding(inputs: dict[str, set[str]], names: set[str]) -> set[str]:
    """The names, and all those from which they are computed."""
    found = names.union(*(inputs.get(name, ()) for name in names))
    return names if found == names else _feeding(inputs, found)


def _before(block: list[ast.stmt], at: ast.stmt) -> list[ast.stmt]:
    """The statements that have run when `at` is reached, with an assignment for each loop variable."""
    for position, statement in enumerate(block):
        if statement is at:
            return block[:position]
        if isinstance(statement, ast.If | ast.For) and at in ast.walk(statement):
            bound = [assignment(ast.unparse(statement.target), "0")] if isinstance(statement, ast.For) else []
            arm = statement.body if at in walk(statement.body) else statement.orelse
            return [*block[:position], *bound, *_before(arm, at)]
    return block


def _is_store(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _is_bound(body: list[ast.stmt], name: str) -> bool:
    """Whether only `=` assigns the name. The analysis gives the target of `+=` the value that it had before."""
    return not any(isinstance(node, ast.AugAssign) and name in assigned([node.target]) for node in walk(body))
