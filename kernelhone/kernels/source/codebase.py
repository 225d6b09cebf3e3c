"""The repository's Python files together: what a symbol uses, and what uses it."""

import ast
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from kernelhone import limits
from kernelhone.evidence import Symbol
from kernelhone.kernels.source.module import (
    Function,
    OversizedFile,
    SourceFile,
    all_statements,
    is_kernel,
    parse,
    stores,
)
from kernelhone.ledger import Sources, digests_of

_Item = TypeVar("_Item")


def reachable(roots: Iterable[_Item], next_to: Callable[[_Item], set[_Item]]) -> set[_Item]:
    """The roots, and all that any number of steps by `next_to` lead to."""
    reached = set(pending := list(roots))
    while pending:
        pending += (fresh := next_to(pending.pop()) - reached)
        reached |= fresh
    return reached


class _Mentions(NamedTuple):
    """The dotted names that one definition reads, the names that are its own, and the imports inside it."""

    paths: set[tuple[str, ...]]
    local: set[str]
    imports: list[ast.ImportFrom]


class Codebase:
    """The files of the base snapshot, with the edited `sources` laid over them."""

    def __init__(self, base: Path, sources: Sources | None = None) -> None:
        self.base = base
        self._sources = sources or {}
        self._parsed: dict[str, SourceFile] = {}
        self._kernels: dict[tuple[str, str], Symbol | None] = {}
        self._uses: dict[Symbol, set[Symbol]] = {}

    def content(self, file: str) -> bytes:
        if file in self._sources:
            return self._sources[file]
        return (self.base / file).read_bytes() if (self.base / file).is_file() else b""

    def _size_bytes(self, file: str) -> int:
        if file in self._sources:
            return len(self._sources[file])
        return (self.base / file).stat().st_size if (self.base / file).is_file() else 0

    def holds(self, file: str) -> bool:
        """Whether the path is, or could become, a file of the base, and passes through no link."""
        path = self.base.resolve() / file
        on_the_way = [parent for parent in path.parents if parent.is_relative_to(self.base.resolve())]
        return path.resolve() == path and bool(on_the_way) and not (path.is_dir() or any(map(Path.is_file, on_the_way)))

    def __getitem__(self, file: str) -> SourceFile:
        """The parsed file. One that does not parse, or is past a limit, has no symbols."""
        if file not in self._parsed:
            try:
                limits.check_size(self._size_bytes(file), limits.MAX_SOURCE_BYTES)
                self._parsed[file] = parse(self.content(file))
            except limits.LimitError as error:
                self._parsed[file] = OversizedFile(file, error)
            except (SyntaxError, ValueError):
                self._parsed[file] = parse(b"")
        return self._parsed[file]

    @functools.cached_property
    def files(self) -> set[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.base) for name in names)
        found = [path.relative_to(self.base).as_posix() for path in paths if not path.is_symlink()]
        return {file for file in [*found, *self._sources] if file.endswith(".py")}

    @functools.cached_property
    def _contents(self) -> Sources:
        return {file: self.content(file) for file in self.files if self._size_bytes(file) <= limits.MAX_SOURCE_BYTES}

    @functools.cached_property
    def _with_star_imports(self) -> set[str]:
        return {file for file, content in self._contents.items() if re.search(rb"import\s*\*", content)}

    @functools.cached_property
    def _modules(self) -> dict[str, list[str]]:
        """The files by every dotted name that could import them, since any folder may be on the path."""
        modules: dict[str, list[str]] = {}
        for file in sorted(self.files, key=len):
            parts = PurePosixPath(file.removesuffix(".py").removesuffix("/__init__")).parts
            for start in range(len(parts)):
                modules.setdefault(".".join(parts[start:]), []).append(file)
        return modules

    def _module_file(self, importer: str, level: int, module: str) -> str | None:
        folders = PurePosixPath(importer).parts[:-1]
        nearby = "/".join([*folders[: len(folders) - max(0, level - 1)], *filter(None, module.split("."))])
        sibling = next(
            (file for file in (f"{nearby}.py", f"{nearby}/__init__.py".lstrip("/")) if file in self.files), None
        )
        if level or (sibling and "/".join([*folders, "__init__.py"]) not in self.files):
            return sibling
        for file in self._modules.get(module, []):
            above = file.removesuffix(".py").removesuffix("/__init__")[: -len(module)]
            if not above or f"{above}__init__.py" not in self.files:
                return file
        return None

    def imported(self, file: str) -> set[str]:
        """The repository's files that this file imports, at its top or anywhere else."""
        modules: list[tuple[int, str]] = []
        try:
            tree = limits.parse_statements(self.content(file))
        except (SyntaxError, ValueError):
            return set()
        for node in all_statements(tree):
            if isinstance(node, ast.Import):
                modules += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
        dotted = [(level, module.split(".")) for level, module in modules]
        # A relative import also runs its own package, whose dotted name is empty.
        steps = {
            (level, ".".join(parts[:end]))
            for level, parts in dotted
            for end in range(0 if level else 1, len(parts) + 1)
        }
        return {found for level, module in steps if (found := self._module_file(file, level, module))}

    def _resolve(self, file: str, path: list[str], seen: frozenset[tuple[str, str]] = frozenset()) -> set[Symbol]:
        """The symbols that a dotted name passes through, following imports."""
        source, (name, *rest) = self[file], path
        if (file, name) in seen:
            return set()
        seen |= {(file, name)}
        found = set()
        if name in source.symbols:
            found = {Symbol(file=file, name=member) for member in [name, *source.members(name)]}
        targets = [
            (level, module, [attribute, *rest] if attribute else rest)
            for level, module, attribute in source.imports.get(name, [])
        ]
        if name not in source.symbols:
            targets += [(level, module, path) for level, module, _ in source.imports.get("*", [])]
        for level, module, inside in targets:
            for depth in range(len(inside)):
                if target := self._module_file(file, level, ".".join(filter(None, [module, *inside[:depth]]))):
                    found |= self._resolve(target, inside[depth:], seen)
        return found

    def kernel_named(self, file: str, dotted: str) -> Symbol | None:
        """The Triton function that the name stands for in that file."""
        if (file, dotted) not in self._kernels:
            found = self._resolve(file, dotted.split("."))
            kernels = (symbol for symbol in found if is_kernel(self[symbol.file].definition(symbol.name)))
            self._kernels[file, dotted] = min(kernels, key=str, default=None)
        return self._kernels[file, dotted]

    def meaning(self, file: str, name: str) -> set[str]:
        """The definitions, or the modules and their members, that the name may stand for in that file."""
        found = set()
        for symbol in self._resolve(file, [name]):
            imports = self[symbol.file].imports.get(symbol.name, [])
            if len(imports) < len(self[symbol.file].symbols[symbol.name]):
                found.add(str(symbol))
            for level, module, attribute in imports:
                source = self._module_file(symbol.file, level, module)
                if not (source and attribute and self._resolve(source, [attribute])):
                    found.add(".".join(filter(None, [source or (symbol.file if level else ""), module, attribute])))
        return found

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
        members = (
            Symbol(file=root.file, name=name)
            for root in roots
            for name in [root.name, *self[root.file].members(root.name)]
        )
        return reachable(members, self.uses)

    def compiled_into(self, launched: Iterable[Symbol]) -> set[Symbol]:
        """The symbols that hold the launched kernels, and all that those use."""
        kernels = ((kernel.file, self[kernel.file].kernel(kernel.name)) for kernel in launched)
        return self.reach(Symbol(file=file, name=self[file].symbol_at(node.lineno)) for file, node in kernels if node)

    def _may_import(self, file: str, name: str) -> set[str]:
        """The files whose text lets them get that name of that file. Parsing a large repository takes minutes."""
        if not name.isidentifier():
            return {file}

        def holding(word: bytes, then: bytes = b"") -> set[str]:
            pattern = re.compile(rb"\b%b%b\b" % (re.escape(word), then))
            return {other for other, content in self._contents.items() if word in content and pattern.search(content)}

        mentioning, renaming = holding(name.encode()), holding(_module_word(file), rb"\s+as")
        reached, exporters, wanted = {file}, [file], Symbol(file=file, name=name)
        for exporter in exporters:
            # The modules of a package import it as `.`.
            inside, module = exporter.removesuffix("__init__.py"), _module_word(exporter)
            for other in (mentioning | renaming | self._with_star_imports) - reached:
                if module in self._contents[other] or other.startswith(inside):
                    reached.add(other)
                    if other in renaming or wanted in self._resolve(other, [name]):
                        exporters.append(other)
        return mentioning & reached

    def users(self, symbol: Symbol) -> set[Symbol]:
        """The symbols that use this one directly."""
        mentioning = self._may_import(symbol.file, symbol.name.partition(".")[0])
        symbols = (Symbol(file=file, name=name) for file in mentioning for name in self[file].symbols)
        found = {user for user in symbols if symbol in self.uses(user)}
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


def _module_word(file: str) -> bytes:
    """The last part of the dotted name that imports the file."""
    return os.fsencode(PurePosixPath(file.removesuffix("__init__.py")).stem)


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
