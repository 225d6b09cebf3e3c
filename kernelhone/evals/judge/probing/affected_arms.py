"""Decides whether an edit can affect an arm whose own code it leaves alone, and whether a call can reach that arm."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable

from kernelhone.evidence import Site
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, is_launch, last_name, loads, parameters, stores

# No probe changes an argument's class or the installed versions, and probes have only the usual dtypes.
_BEYOND_PROBES = re.compile(
    r"isinstance|hasattr|getattr|version|dtype|element_ty|is_compiling|autocast|is_cuda|capability", re.IGNORECASE
)


def _parts(function: ast.AST) -> list[ast.AST]:
    """The simple statements of a function, and the headers of its loops as assignments."""
    parts: list[ast.AST] = []
    for node in ast.walk(function):
        if isinstance(node, ast.For):
            # What a loop computes depends on its range.
            parts.append(ast.Tuple([node.iter, *(ast.Name(name, ast.Store()) for name in sorted(stores(node)))]))
        elif isinstance(node, ast.stmt) and not hasattr(node, "body"):
            parts.append(node)
    return parts


def changed_names(before: Iterable[ast.AST], after: Function) -> set[str]:
    """The function's variables whose values the edit may change."""
    old, new = [part for node in before for part in _parts(node)], _parts(after)
    old_dumps, new_dumps = set(map(ast.dump, old)), set(map(ast.dump, new))
    edited = [part for part in [*old, *new] if (ast.dump(part) in old_dumps) != (ast.dump(part) in new_dumps)]
    changed = set().union(*map(stores, edited))
    while more := set().union(*(stores(part) for part in new if loads(part) & changed)) - changed:
        changed |= more
    return changed


class ArgumentFlow:
    """Follows names through a site's code, from the test of an arm back to the site's arguments."""

    def __init__(self, code: Codebase, sites: list[Site]) -> None:
        self._arguments = {name for site in sites for name in site.parameters} - {"self", "cls"}
        self._arguments |= {
            name.rpartition(".")[2] for site in sites for capture in site.captures for name in capture.options
        }
        self._sources = defaultdict[str, set[str]](set)
        reached = code.reach(entry for site in sites for entry in site.entries)
        nodes = [node for symbol in reached for node in code[symbol.file].symbols.get(symbol.name, [])]
        self._functions = {node.name: node for node in nodes if isinstance(node, Function)}
        for node in (inner for outer in nodes for inner in ast.walk(outer)):
            for name, value in self._bindings(node):
                self._sources[name] |= self._names(value)

    def _bindings(self, node: ast.AST) -> Iterable[tuple[str, ast.AST]]:
        if isinstance(node, ast.Assign):
            return [(name, node.value) for target in node.targets for name in {*stores(target), last_name(target)}]
        if isinstance(node, ast.keyword) and node.arg:
            return [(node.arg, node.value)]
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return [(str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
        if isinstance(node, ast.Call):
            callee = self._functions.get(last_name(node.func.value if is_launch(node) else node))  # type: ignore[attr-defined]
            return zip(parameters(callee), node.args, strict=False) if callee else []
        return []

    def depends_on_arguments(self, condition: str) -> bool:
        """Whether some call of the site could change the outcome of this test."""
        names = self._names(ast.parse(condition))
        while more := {source for name in names for source in self._sources[name]} - names:
            names |= more
        return not self._arguments.isdisjoint(names)

    def _names(self, node: ast.AST) -> set[str]:
        """The variables, attributes and keys that an expression reads, unless it asks what no probe can change."""
        called = [self._functions[name] for name in loads(node) & self._functions.keys()]
        predicates = [function for function in called if not any(map(is_launch, ast.walk(function)))]
        if any(_BEYOND_PROBES.search(ast.unparse(part)) for part in [node, *predicates]):
            return set()
        found = loads(node) | {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}
        keys = (inner.slice for inner in ast.walk(node) if isinstance(inner, ast.Subscript))
        return found | {str(key.value) for key in keys if isinstance(key, ast.Constant)}
