"""The repository's Python files, and the definitions that their imports lead to."""

import ast
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import TypeVar

from kernelhone import limits
from kernelhone.evidence import Symbol
from kernelhone.kernels.source.module import (
    OversizedFile,
    SourceFile,
    all_statements,
    is_kernel,
    parse,
)
from kernelhone.ledger import Sources

_Item = TypeVar("_Item")
# A line that may bind a name: it has the name after a keyword or a separator, or at its start.
_BINDING = rb"(?:\b(?:def|class|import|as|for)\s+|[,(=;:]\s*)%b\b|^\s*%b\b"
_STAR_IMPORT = re.compile(rb"import\s*\*")


def reachable(roots: Iterable[_Item], next_to: Callable[[_Item], set[_Item]]) -> set[_Item]:
    """The roots, and all that any number of steps by `next_to` lead to."""
    reached = set(pending := list(roots))
    while pending:
        pending += (fresh := next_to(pending.pop()) - reached)
        reached |= fresh
    return reached


class Modules:
    """The files of the base snapshot, with the edited `sources` laid over them."""

    def __init__(self, base: Path, sources: Sources | None = None) -> None:
        self.base = base
        self._sources = sources or {}
        self._parsed: dict[str, SourceFile] = {}
        self._kernels: dict[tuple[str, str], Symbol | None] = {}
        self._texts: Sources = {}
        self._stars: dict[str, set[str]] = {}
        self._suppliers: dict[tuple[str, str], list[str]] = {}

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

    def _text(self, file: str) -> bytes:
        """The file's content for a search, which is empty if it is too large to parse."""
        if file not in self._texts:
            self._texts[file] = self.content(file) if self._size_bytes(file) <= limits.MAX_SOURCE_BYTES else b""
        return self._texts[file]

    @functools.cached_property
    def _with_star_imports(self) -> set[str]:
        return {file for file in self.files if _STAR_IMPORT.search(self._text(file))}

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

    def _starred(self, file: str) -> set[str]:
        """The files from which this one imports `*`."""
        if file not in self._stars:
            stars = self[file].imports.get("*", []) if _STAR_IMPORT.search(self._text(file)) else []
            self._stars[file] = {
                found for level, module, _ in stars if (found := self._module_file(file, level, module))
            }
        return self._stars[file]

    def _star_sources(self, file: str, name: str) -> list[str]:
        """Those of `_starred` that may supply the name. A package may star-import thousands of files."""
        if (file, name) not in self._suppliers:
            word = name.encode()
            binding = re.compile(_BINDING % (re.escape(word), re.escape(word)), re.M)
            self._suppliers[file, name] = [
                target
                for target in self._starred(file)
                if any(
                    word in text and binding.search(text)
                    for text in map(self._text, reachable([target], self._starred))
                )
            ]
        return self._suppliers[file, name]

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
            for starred in self._star_sources(file, name):
                found |= self._resolve(starred, path, seen)
            # A package's `__all__` may name its modules.
            for package in reachable(self._starred(file), self._starred) if rest else ():
                for depth in range(1, len(path) if package.endswith("__init__.py") else 0):
                    if submodule := self._module_file(package, 1, ".".join(path[:depth])):
                        found |= self._resolve(submodule, path[depth:], seen)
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

    def _may_import(self, file: str, name: str) -> set[str]:
        """The files whose text lets them get that name of that file. Parsing a large repository takes minutes."""
        if not name.isidentifier():
            return {file}

        def holding(word: bytes, then: bytes = b"") -> set[str]:
            pattern = re.compile(rb"\b%b%b\b" % (re.escape(word), then))
            return {other for other in self.files if word in (text := self._text(other)) and pattern.search(text)}

        mentioning = holding(name.encode())
        mentioning -= {other for other in mentioning - {file} if _means_only_its_own(self._text(other), name)}
        if mentioning <= {file}:
            return mentioning
        renaming = holding(_module_word(file), rb"\s+as")
        reached, exporters, wanted = {file}, [file], Symbol(file=file, name=name)
        for exporter in exporters:
            # The modules of a package import it as `.`.
            inside, module = exporter.removesuffix("__init__.py"), _module_word(exporter)
            for other in (mentioning | renaming | self._with_star_imports) - reached:
                if not (module in self._text(other) or other.startswith(inside)):
                    continue
                if other in renaming or exporter in self._starred(other):
                    reached.add(other)
                    exporters.append(other)
                elif other in mentioning:
                    reached.add(other)
                    if wanted in self._resolve(other, [name]):
                        exporters.append(other)
        return mentioning & reached


def _means_only_its_own(text: bytes, name: str) -> bool:
    """Whether the file defines a function or class of that name, and has no other way to name one."""
    word = name.encode()
    uses_another = rb"^[^#\n]*(?:\.%b\b|\bimport\b.*\b%b\b|\b%b\s+as\b)|^\s*%b,?\s*$" % (word, word, word, word)
    lines = b"\n".join(line for line in text.splitlines() if word in line)
    return bool(re.search(rb"^(?:def|class) %b\b" % word, lines, re.M)) and not re.search(uses_another, lines, re.M)


def _module_word(file: str) -> bytes:
    """The last part of the dotted name that imports the file."""
    return os.fsencode(PurePosixPath(file.removesuffix("__init__.py")).stem)
