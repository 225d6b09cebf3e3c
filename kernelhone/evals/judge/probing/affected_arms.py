"""Decides whether an edit can affect an arm whose own code it leaves alone, and whether a call can reach that arm."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelhone.evidence import Site
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.imports import reachable
from kernelhone.kernels.source.module import Function, is_launch, last_name, loads, parameters, stores

# No probe changes an argument's class or the installed versions, and probes have only the usual dtypes.
_BEYOND_PROBES = re.compile(
    r"isinstance|hasattr|getattr|version|dtype|element_ty|is_compiling|autocast|is_cuda|capability", re.IGNORECASE
)
# How tests come out, by their syntax.
Outcomes = dict[str, bool]


def _parts(node: ast.AST, outcomes: Outcomes) -> Iterator[ast.AST]:
    """The simple statements that can run under those outcomes, and the headers of loops as assignments."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and (outcome := outcomes.get(ast.dump(node.test))) is not None:
        children = [*(node.body if outcome else node.orelse)]
    if isinstance(node, ast.For):
        # What a loop computes depends on its range.
        yield ast.Tuple([node.iter, *(ast.Name(name, ast.Store()) for name in sorted(stores(node)))])
    elif isinstance(node, ast.stmt) and not hasattr(node, "body"):
        yield node
    for child in (child for child in children if not isinstance(child, ast.expr)):
        yield from _parts(child, outcomes)


def _outcomes_around(function: Function, inner: ast.AST) -> Outcomes:
    """The tests around a node that come out alike throughout a call, since they read only unchanged parameters."""
    steady = {*parameters(function)} - stores(ast.Module(function.body, []))
    return {
        ast.dump(node.test): outcome
        for node in ast.walk(function)
        if isinstance(node, ast.If) and loads(node.test) <= steady and _is_plain(node.test)
        for outcome, arm in ((True, node.body), (False, node.orelse))
        if inner in walk(arm)
    }


def _is_plain(test: ast.expr) -> bool:
    return not any(isinstance(node, ast.Call | ast.Attribute | ast.Subscript) for node in ast.walk(test))


def changed_names(before: Iterable[ast.AST], after: Function, arm: ast.AST) -> set[str]:
    """The function's variables whose values the edit may change, in a call that runs that arm."""
    outcomes = _outcomes_around(after, arm)
    old, new = [part for node in before for part in _parts(node, outcomes)], list(_parts(after, outcomes))
    old_dumps, new_dumps = set(map(ast.dump, old)), set(map(ast.dump, new))
    edited = [part for part in [*old, *new] if (ast.dump(part) in old_dumps) != (ast.dump(part) in new_dumps)]
    changed = set().union(*map(stores, edited))
    while more := set().union(*(stores(part) for part in new if loads(part) & changed)) - changed:
        changed |= more
    return changed


def _passed(call: ast.Call, names: list[str]) -> list[tuple[str, ast.AST]]:
    """What the call passes by position. From an unpacked argument on, any of them may go to any parameter."""
    plain = list(itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args))
    rest, by_keyword = ast.Tuple(call.args[len(plain) :]), {keyword.arg for keyword in call.keywords}
    later = [(name, rest) for name in names[len(plain) :] if name not in by_keyword]
    return [*zip(names, plain, strict=False), *later]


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
            return _passed(node, parameters(callee)) if callee else []
        return []

    def sources(self, code: str) -> set[str]:
        """The names in the expression, and all those from which they are computed."""
        return reachable(self._names(ast.parse(code)), self._sources.__getitem__)

    def depends_on_arguments(self, code: str) -> bool:
        """Whether some call of the site could change the value of this expression."""
        return not self._arguments.isdisjoint(self.sources(code))

    def _names(self, node: ast.AST) -> set[str]:
        """The variables, attributes and keys that an expression reads, unless it asks what no probe can change."""
        called = [self._functions[name] for name in loads(node) & self._functions.keys()]
        predicates = [function for function in called if not any(map(is_launch, ast.walk(function)))]
        if any(_BEYOND_PROBES.search(ast.unparse(part)) for part in [node, *predicates]):
            return set()
        found = loads(node) | {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}
        keys = (inner.slice for inner in ast.walk(node) if isinstance(inner, ast.Subscript))
        return found | {str(key.value) for key in keys if isinstance(key, ast.Constant)}
