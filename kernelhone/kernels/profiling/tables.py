"""Finds the data files that a site reads, such as tables of configurations, and what a patch changes in one."""

import ast
import json
import tomllib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

import yaml

from kernelhone.evidence import Line, Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import MODULE, parameters, span, stores
from kernelhone.sandbox.protocol import Trace

PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}
_MAX_KEY_DEPTH = 4


def _reads(traces: list[Trace]) -> dict[tuple[Line, ...], set[str]]:
    """The files that each stack read or looked for."""
    found: dict[tuple[Line, ...], set[str]] = {}
    for trace in traces:
        for file, stacks in trace.reads.items():
            for stack in stacks:
                found.setdefault(tuple(stack), set()).add(file)
    return found


def tables_of(site: Site, code: Codebase, traces: list[Trace], drivers: list[str]) -> dict[str, list[Symbol]]:
    """The files that the site was seen to read or look for, each with the site's code that did so."""
    found: dict[str, set[Symbol]] = {}
    for stack, files in _reads(traces).items():
        if readers := _readers(code, site, stack, drivers):
            for file in files:
                found.setdefault(file, set()).update(readers)
    return {file: sorted(readers, key=str) for file, readers in sorted(found.items())}


def shared_tables(sites: list[Site], code: Codebase, traces: list[Trace], drivers: list[str]) -> list[str]:
    """Of the files that code outside every site read or looked for, the sites' tables and those that could be added."""
    owners = [site for site in sites if site.tables]
    outside = {
        file
        for stack, files in _reads(traces).items()
        if not any(_readers(code, site, stack, drivers) for site in owners)
        for file in files
    }
    absent = {file for file in outside if PurePosixPath(file).suffix in PARSERS and not (code.base / file).exists()}
    return sorted(absent | {file for site in owners for file in outside & site.tables.keys()})


def _readers(code: Codebase, site: Site, stack: tuple[Line, ...], drivers: list[str]) -> list[Symbol]:
    """The site's code on whose behalf a stack reads a file, if there is any."""
    reached = code.reach(site.entries)
    files = {symbol.file for symbol in reached}
    for frame in (frame for frame in reversed(stack) if frame.file in files):
        source = code[frame.file]
        symbol, function = Symbol(file=frame.file, name=source.symbol_at(frame.line)), source.function_at(frame.line)
        if symbol.name == MODULE:
            return _users_of_statement(code, frame, reached, drivers)
        if symbol.name in source.imports:
            return []
        # A plain function with parameters, such as `load_json(path)`, reads on behalf of whoever calls it.
        serves_its_caller = function and parameters(function) and not function.decorator_list
        if symbol in reached and (symbol in site.entries or not serves_its_caller):
            return [symbol]
    return []


def _users_of_statement(code: Codebase, frame: Line, reached: set[Symbol], drivers: list[str]) -> list[Symbol]:
    """The site's code that uses what a top-level statement such as `with open(…)` sets, unless a driver does too."""
    source = code[frame.file]
    statement = next((node for node in source.symbols.get(MODULE, []) if frame.line in span(node)), None)
    if not isinstance(statement, ast.With | ast.For):
        return []
    names = {name for inner in statement.body for name in stores(inner) | _filled(inner)}
    users = [
        Symbol(file=file, name=name)
        for file in sorted({frame.file, *drivers, *(symbol.file for symbol in reached)})
        for name, nodes in code[file].symbols.items()
        if any(node is not statement and names & _used(node) for node in nodes)
    ]
    steers = any(user.file in drivers and user not in reached for user in users)
    return [] if steers else [user for user in users if user in reached]


def _filled(statement: ast.AST) -> set[str]:
    """The names whose objects a statement fills, as `TABLE[key] = …` and `TABLE.update(…)` do."""
    calls = [node.value for node in ast.walk(statement) if isinstance(node, ast.Expr)]
    owners = [call.func.value for call in calls if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)]
    owners += [
        node.value for node in ast.walk(statement) if isinstance(node, ast.Subscript) and type(node.ctx) is ast.Store
    ]
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _used(node: ast.AST) -> set[str]:
    found = [child for child in ast.walk(node) if isinstance(getattr(child, "ctx", None), ast.Load)]
    return {getattr(child, "id", None) or getattr(child, "attr", "") for child in found}


def changed_keys(file: str, before: bytes, after: bytes) -> list[str]:
    """The paths of keys to the entries that differ, such as `float16/512`. A table that cannot be parsed has none."""
    if not (parse := PARSERS.get(PurePosixPath(file).suffix)):
        return []
    try:
        old, new = (parse(content.decode()) if content else {} for content in (before, after))
        return list(dict.fromkeys("/".join(path) for path in _differences(old, new, ()) if path))
    except (ValueError, RecursionError, yaml.YAMLError):
        return []


def _differences(old: object, new: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if old == new:
        return
    old, new = (side if isinstance(side, dict) else {} for side in (old, new))
    holds_entries = any(isinstance(value, dict) for value in (*old.values(), *new.values()))
    if len(path) >= _MAX_KEY_DEPTH or (path and not holds_entries):
        yield path
        return
    for key in old | new:
        yield from _differences(old.get(key), new.get(key), (*path, str(key)))
