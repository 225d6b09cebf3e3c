"""The repository's Python files together: what a symbol uses, and what uses it."""

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelhone.evidence import Symbol
from kernelhone.kernels.source.imports import Modules, reachable
from kernelhone.kernels.source.module import (
    Function,
    is_kernel,
    stores,
)
from kernelhone.ledger import Sources, digests_of


class _Mentions(NamedTuple):
    """The dotted names that one definition reads, the names that are its own, and the imports inside it."""

    paths: set[tuple[str, ...]]
    local: set[str]
    imports: list[ast.ImportFrom]


class Codebase(Modules):
    def __init__(self, base: Path, sources: Sources | None = None) -> None:
        super().__init__(base, sources)
        self._uses: dict[Symbol, set[Symbol]] = {}

    def uses(self, symbol: Symbol) -> set[Symbol]:
        if symbol not in self._uses:
            nodes = self[symbol.file].symbols.get(symbol.name, [])
            self._uses[symbol] = {used for node in nodes for used in self._used_in(symbol, _mentions(node))} - {symbol}
        return self._uses[symbol]

    def _used_in(self, symbol: Symbol, mentions: _Mentions) -> Iterator[Symbol]:
        source, owner = self[symbol.file], symbol.name.rpartition(".")[0]
        for path in mentions.paths:
            if owner and path[0] in ("self", "cls") and path[1:] and f"{owner}.{path[1]}" in source.symbols:
                yield Symbol(file=symbol.file, name=f"{owner}.{path[1]}")
            elif path[0] not in mentions.local:
                yield from self._resolve(symbol.file, list(path))
        for statement in mentions.imports:
            if target := self._module_file(symbol.file, statement.level, statement.module or ""):
                for alias in statement.names:
                    yield from self._resolve(target, [alias.name])

    def reach(self, roots: Iterable[Symbol]) -> set[Symbol]:
        """The roots, their methods, and all that they use."""
        return reachable(self._with_members(roots), self.uses)

    def _with_members(self, roots: Iterable[Symbol]) -> Iterator[Symbol]:
        for root in roots:
            yield from (Symbol(file=root.file, name=name) for name in [root.name, *self[root.file].members(root.name)])

    def reach_short_of_decorators(self, roots: Iterable[Symbol]) -> set[Symbol]:
        """As `reach`, but it ends at the decorators of host code, behind which half a framework may lie."""
        decorators: set[Symbol] = set()

        def next_to(symbol: Symbol) -> set[Symbol]:
            node = self[symbol.file].definition(symbol.name)
            if not node or is_kernel(node):
                return self.uses(symbol)
            paths = {tuple(path) for decorator in node.decorator_list for path in _dotted_names(decorator)}
            decorators.update(own := set(self._used_in(symbol, _Mentions(paths, set(), []))))
            return self.uses(symbol) - own

        return reachable(self._with_members(roots), next_to) | decorators

    def compiled_into(self, launched: Iterable[Symbol]) -> set[Symbol]:
        """The symbols that hold the launched kernels, and all that those use."""
        kernels = ((kernel.file, self[kernel.file].kernel(kernel.name)) for kernel in launched)
        return self.reach(Symbol(file=file, name=self[file].symbol_at(node.lineno)) for file, node in kernels if node)

    def _may_name(self, file: str, symbol: Symbol) -> Iterator[Symbol]:
        """The file's symbols that hold a part of that one's name, or a name under which the file imports it."""
        source, words = self[file], set(symbol.name.split("."))
        words |= {alias for alias, targets in source.imports.items() if any(name in words for *_, name in targets)}
        for name, nodes in source.symbols.items():
            for mentions in map(_mentions, nodes):
                imported = (alias.name for statement in mentions.imports for alias in statement.names)
                if not words.isdisjoint(itertools.chain(*mentions.paths, imported)):
                    yield Symbol(file=file, name=name)

    def users(self, symbol: Symbol, in_its_file: bool = False) -> set[Symbol]:
        """The symbols that use this one directly."""
        if symbol.name not in self[symbol.file].symbols:
            return set()
        mentioning = {symbol.file} if in_its_file else self._may_import(symbol.file, symbol.name.partition(".")[0])
        found = {user for file in mentioning for user in self._may_name(file, symbol) if symbol in self.uses(user)}
        owner, _, method = symbol.name.rpartition(".")
        if not owner or method.startswith("__"):
            return found
        # Naming a class reaches all its methods, but only code that names the method calls it.
        return {user for user in found if f"attr={method!r}" in "".join(self[user.file].fingerprints[user.name])}

    def footprint(self, roots: Iterable[Symbol], edited: Iterable[str] = ()) -> dict[str, str]:
        """The SHA-256 of the files that these sites reach, and of those that use their kernels."""
        reached = self.reach(roots)
        kernels = [symbol for symbol in reached if any(map(is_kernel, self[symbol.file].symbols.get(symbol.name, [])))]
        files = {symbol.file for symbol in reached.union(*map(self.users, kernels))} | set(edited)
        return digests_of({file: self.content(file) for file in sorted(files)})


@functools.lru_cache(maxsize=4096)
def _mentions(node: ast.AST) -> _Mentions:
    parts: list[ast.AST] = [node]
    if isinstance(node, ast.ClassDef):
        parts = [
            *node.bases,
            *node.decorator_list,
            *(member for member in node.body if not isinstance(member, Function)),
        ]
    imports = [inner for inner in ast.walk(node) if isinstance(inner, ast.ImportFrom) and inner is not node]
    return _Mentions({tuple(path) for part in parts for path in _dotted_names(part)}, _local_names(node), imports)


def _local_names(node: ast.AST) -> set[str]:
    if not isinstance(node, Function):
        return set()
    shared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
    arguments = {inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)}
    # In `def f(BLOCK=BLOCK)`, the default is the module's.
    outside = {path[0] for part in [node.args, *node.decorator_list] for path in _dotted_names(part)}
    return (arguments | set().union(*map(stores, node.body))) - shared - outside


def _dotted_names(node: ast.AST) -> Iterable[list[str]]:
    path: list[str] = []
    while isinstance(node, ast.Attribute):
        path, node = [node.attr, *path], node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield [node.id, *path]
    for child in ast.iter_child_nodes(node):
        yield from _dotted_names(child)
