"""Gives a launch's argument a new value under a guard, in as few lines as the host code allows."""

import ast
from collections import defaultdict

from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.source.ast_builders import expression, is_written
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import calls, loads, parameters

TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_LONGEST_INLINE_GUARD = 80


def grid_mentions(call_site: CallSite, given: ast.expr) -> list[ast.expr]:
    """The places where the grid divides by the same expression that the launch passes."""
    parts: list[ast.AST] = [call_site.subscript, *call_site.feeding(call_site.subscript)]
    if isinstance(given, ast.Constant):
        parts = _own_axes(call_site, given, parts)
        found = [call.args[-1] for part in parts for call in calls(part, "cdiv") if call.args]
    else:
        found = [node for part in parts for node in ast.walk(part) if isinstance(getattr(node, "ctx", None), ast.Load)]  # type: ignore[misc]
    return [node for node in found if ast.dump(node) == ast.dump(given)]


def _own_axes(call_site: CallSite, given: ast.Constant, whole: list[ast.AST]) -> list[ast.AST]:
    """The parts of the grid that follow this block.

    Where two blocks are given the same number, an axis is known to follow one only if it cannot follow the other.
    """
    kernel = call_site.whole_kernel
    alike = {name: value for name, value in call_site.arguments.items() if ast.dump(value) == ast.dump(given)}
    blocks = [name for name, value in alike.items() if value is given or kernel.shapes_tiles(name)]
    if len(blocks) < 2:
        return whole
    sizes = [
        size
        for axis, size in enumerate(call_site.grid.elts if call_site.grid else [])
        if [alike[name] for name in blocks if kernel.offsets_programs(name, axis)] == [given]
    ]
    return [part for size in sizes for part in (size, *call_site.feeding(size))]


def anchor(call_site: CallSite, names: list[str]) -> ast.stmt:
    """The earliest statement at which a guard would be tested, if these arguments were all overridden."""
    anchors = [call_site.statement]
    for given in filter(None, map(call_site.arguments.get, names)):
        if isinstance(given, ast.Name) and call_site.owns(given.id):
            anchors += filter(None, [call_site.first_use(given.id)])
        else:
            nodes = [node for node in [given, *grid_mentions(call_site, given)] if is_written(node)]
            anchors += [call_site.written_in[node] for node in nodes]
    return min(anchors, key=call_site.path.index)


def merged(mapping: str, entries: dict[str, str]) -> str:
    """The code of a dictionary that holds `mapping`, if that is not empty, and then the entries."""
    parts = [f"{name!r}: {value}" for name, value in entries.items()]
    if mapping:
        parts.insert(0, f"**{mapping}")
    return f"{{{', '.join(parts)}}}"


class Overrides:
    """Collects the new values of one launch's arguments. `finish` writes those that share a statement."""

    def __init__(self, call_site: CallSite, edits: Edits, guard: Guard) -> None:
        self._call_site, self._edits, self._guard = call_site, edits, guard
        self._assignments: dict[ast.stmt, list[str]] = defaultdict(list)
        self._options: dict[str, str] = {}

    def set(self, name: str, new: str, needs_name: bool = False, default: str = "") -> str:
        """Overrides an argument.

        `{old}` in `new` stands for its present value. If `needs_name` is set, the result is the name of a variable that
        holds the new value.
        """
        call_site, edits = self._call_site, self._edits
        given = call_site.arguments.get(name)
        may_be_in_kwargs = name in (*TRITON_DEFAULTS, *call_site.kernel.parameters) and call_site.opaque_kwargs
        if given is None and (may_be_in_kwargs or call_site.may_run_others):
            # No call takes an argument twice, and another kernel may not take this one at all.
            self._options[name] = new
            return ""
        if given is None:
            edits.add_argument(call_site.call, name, self._chosen(name, new, default or self._default(name)))
            return ""
        mentions = grid_mentions(call_site, given)
        if isinstance(given, ast.IfExp) and self._is_guard(given.test) and not (needs_name or mentions):
            edits.replace(given.body, new.format(old=edits.operand(given.body)))
            return ""
        value = new.format(old=edits.operand(given))
        if isinstance(given, ast.Name):
            if not self._guard and "{old}" not in new and (written := self._sole_value(given)):
                edits.replace(written, value)
                return given.id
            if call_site.owns(given.id) and (mentions or needs_name or self._guard):
                self.assign(given.id, f"= {value}")
                return given.id
        if not (needs_name or mentions) and isinstance(given, ast.Name | ast.Constant):
            edits.replace(given, self._chosen(name, value, edits.operand(given)))
            return ""
        chosen = self._guard.choose(value, edits.operand(given))
        is_short_enough_to_repeat = isinstance(given, ast.Constant) and not self._guard
        if not needs_name and (not mentions or is_short_enough_to_repeat):
            for node in [given, *mentions]:
                edits.replace(node, chosen)
            return ""
        variable = self.new_variable(name)
        edits.insert_before(anchor(call_site, [name]), f"{variable} = {chosen}")
        for node in [given, *mentions]:
            edits.replace(node, variable)
        return variable

    def _chosen(self, name: str, new: str, old: str) -> str:
        """Code that chooses `new` under the guard. A long guard goes before the launch, where it can be wrapped."""
        if len(str(self._guard)) <= _LONGEST_INLINE_GUARD:
            return self._guard.choose(new, old)
        variable = self.new_variable(name)
        self._edits.insert_before(self._call_site.statement, f"{variable} = {old}")
        self._assignments[self._call_site.statement].append(f"{variable} = {new}")
        return variable

    def assign(self, variable: str, operation: str) -> None:
        """Changes a variable, under the guard, just before it is first read."""
        first = self._call_site.first_use(variable)
        assert first
        self._assignments[first].append(f"{variable} {operation}")

    def finish(self) -> None:
        if self._options and self._call_site.opaque_kwargs:
            old = self._edits.operand(mapping := self._call_site.opaque_kwargs[-1])
            chosen = self._guard.choose(merged(old, self._options), old)
            self._edits.replace(mapping, f"({chosen})" if self._guard else chosen)
        elif self._options:
            self._edits.add_argument(
                self._call_site.call, None, f"({self._guard.choose(merged('', self._options), '{}')})"
            )
        for statement, lines in self._assignments.items():
            guarded = [f"if {self._guard}:", *(f"    {line}" for line in lines)]
            self._edits.insert_before(statement, "\n".join(guarded if self._guard else lines))

    def _is_guard(self, test: ast.expr) -> bool:
        """Whether the test is this guard, as when an earlier change stands under the same one."""
        return bool(self._guard) and ast.unparse(test) == ast.unparse(expression(str(self._guard)))

    def _default(self, name: str) -> str:
        given = self._call_site.kernel.node.args
        defaults = dict(
            zip((parameter.arg for parameter in reversed(given.args)), reversed(given.defaults), strict=False)
        )
        return ast.unparse(defaults[name]) if name in defaults else str(TRITON_DEFAULTS.get(name, 1))

    def _sole_value(self, given: ast.Name) -> ast.expr | None:
        """The value that is assigned to a variable or constant on which only this launch depends."""
        call_site = self._call_site
        if call_site.owns(given.id) and isinstance(value := call_site.value(given), ast.expr) and value is not given:
            return value
        if not call_site.definition(given.id) and not call_site.is_parameter(given.id):
            source = call_site.code[call_site.file]
            readers = [node for node in ast.walk(source.tree) if isinstance(node, ast.Name) and node.id == given.id]
            ours = [given, *grid_mentions(call_site, given)]
            bindings = source.symbols.get(given.id, [])
            if len(bindings) == 1 and all(node in ours or isinstance(node.ctx, ast.Store) for node in readers):
                literal = getattr(bindings[0], "value", None)
                return literal if isinstance(literal, ast.Constant) else None
        return None

    def new_variable(self, parameter: str) -> str:
        function = self._call_site.function
        taken = {*loads(function), *parameters(function), *self._call_site.code[self._call_site.file].symbols}
        names = (parameter, parameter.lower(), f"tuned_{parameter.lower()}")
        return next((name for name in names if name not in taken), f"{names[-1]}_{self._call_site.call.lineno}")
