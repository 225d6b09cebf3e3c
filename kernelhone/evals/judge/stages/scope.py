"""Gate 1: the diff must parse, and may edit only what a captured site reaches.

It may never edit the workload's driver, its tests or a reference.
"""

import ast
import re
from pathlib import PurePosixPath

from kernelhone import limits
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.analysis.switches import is_unchanged_by_default
from kernelhone.kernels.profiling import tables
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.imports import reachable
from kernelhone.kernels.source.module import MODULE, Function, is_kernel, is_launch, parse
from kernelhone.records import GateResult
from kernelhone.sandbox.repo.against import is_test_file

_DOCUMENTS = (".md", ".rst")
_KEYS_SHOWN = 8


def edited_symbols(before: Codebase, after: Codebase, files: list[str]) -> set[Symbol]:
    """The symbols of those files whose code differs. Comments and formatting do not count."""
    return {
        Symbol(file=file, name=name)
        for file in files
        if file.endswith(".py")
        for name in before[file].symbols.keys() | after[file].symbols.keys()
        if before[file].fingerprints.get(name) != after[file].fingerprints.get(name)
    }


def _nodes(case: GateInput, symbol: Symbol) -> list[ast.AST]:
    return [node for code in (case.before, case.after) for node in code[symbol.file].symbols.get(symbol.name, [])]


def _is_kernel(case: GateInput, symbol: Symbol) -> bool:
    return any(map(is_kernel, _nodes(case, symbol)))


def _reach(case: GateInput, roots: list[Symbol]) -> set[Symbol]:
    return case.before.reach(roots) | case.after.reach(roots)


def _entries(sites: list[Site]) -> list[Symbol]:
    return [entry for site in sites for entry in site.entries]


def _in_driver(case: GateInput, symbol: Symbol) -> bool:
    return symbol in case.profile.callers or symbol.file in case.profile.drivers or is_test_file(symbol.file)


def _is_harmless(case: GateInput, symbol: Symbol) -> bool:
    """Whether the edit only adds a definition or import that displaces nothing, or removes an unused import."""
    if symbol.name in case.before[symbol.file].symbols:
        removed_import = (
            symbol.name in case.before[symbol.file].imports and symbol.name not in case.after[symbol.file].symbols
        )
        return removed_import and not case.before.users(symbol)
    # A new method, or a new name for a builtin, changes what existing code means.
    defines = all(
        isinstance(node, Function | ast.ClassDef | ast.Import | ast.ImportFrom) for node in _nodes(case, symbol)
    )
    return defines and symbol.name != "*" and not any(_in_driver(case, user) for user in case.after.users(symbol))


def table_readers(case: GateInput) -> dict[str, list[Symbol]]:
    """The edited data files that only sites read, each with the code that reads it."""
    found: dict[str, list[Symbol]] = {}
    for site in case.profile.sites:
        for file in site.tables.keys() & case.edited.keys() - set(case.profile.shared_tables):
            found.setdefault(file, []).extend(site.tables[file])
    return found


def _is_new_table(case: GateInput, file: str) -> bool:
    """Whether the patch adds the table, and its Python code names the table or the table's folder."""
    path = PurePosixPath(file)
    if path.suffix not in tables.PARSERS or case.before.content(file) or file in case.profile.shared_tables:
        return False
    names = [name.encode() for name in (path.name, path.parent.name) if name]
    return any(
        case.after.content(source).count(name) > case.before.content(source).count(name)
        for source in case.edited
        if source.endswith(".py")
        for name in names
    )


def changed_entries(case: GateInput) -> dict[str, list[str]]:
    """For each edited table, the keys that lead to what changed. The list is empty if the table cannot be parsed."""
    return {
        file: tables.changed_keys(file, case.before.content(file), content)
        for file, content in case.edited.items()
        if not file.endswith((".py", *_DOCUMENTS))
    }


def changed_sizes(case: GateInput) -> list[int]:
    """The integers in the keys of changed entries. A call with such a size is likely to select the entry."""
    keys = [key for found in changed_entries(case).values() for key in found]
    return sorted({int(number) for key in keys for number in re.findall(r"(?<![A-Za-z\d])\d{1,9}(?!\d)", key)} - {0})


def rule(case: GateInput) -> GateResult | None:
    candidate = case.candidate

    def refuse(reason: str) -> GateResult:
        return GateResult(verdict="rejected", gate="scope", reason=reason)

    readers = table_readers(case)
    for file, content in case.edited.items():
        if not (file.endswith((".py", *_DOCUMENTS)) or file in readers or _is_new_table(case, file)):
            return refuse(f"it changes {file}, which is not Python source and may steer the workload")
        try:
            if file.endswith(".py"):
                parse(content)
        except limits.LimitError as error:
            return refuse(f"{file} cannot be analysed: {error}")
        except (SyntaxError, ValueError) as error:
            return refuse(f"{file} no longer parses: {error}")
    edited = edited_symbols(case.before, case.after, list(case.edited))
    # To change a table is to change the code that reads it.
    edited |= {reader for found in readers.values() for reader in found}
    candidate.symbols = sorted(edited, key=str)
    if candidate.site and (strayed := _outside_own_site(case, case.profile.site(candidate.site))):
        return refuse(strayed)
    captured = [site for site in case.profile.sites if site.captures]
    sites = [site for site in captured if _reach(case, site.entries) & edited]
    sites = sites or [site for site in captured if any(symbol.file in case.edited for symbol in site.symbols)]
    candidate.checked_sites = [site.id for site in sites]
    reached = _reach(case, _entries(sites))
    for symbol in candidate.symbols:
        is_in_scope = (
            case.covered_elsewhere
            or symbol in reached
            or _is_harmless(case, symbol)
            or _is_unreached_triton(case, symbol)
        )
        if not is_in_scope:
            caveats = "".join(f" ({site.caveat})" for site in case.profile.sites[:1] if site.kind == "launch")
            what = f"code at the top of {symbol.file}" if symbol.name == MODULE else f"`{symbol.name}` in {symbol.file}"
            if _in_driver(case, symbol):
                kind = "is a driver, a test or a reference"
            else:
                kind = "runs outside the calls that are replayed" if "." in symbol.name else "no replayed call uses"
            return refuse(f"it edits {what}, which {kind}, and is no part of a site{caveats}")
    for symbol, user in _outside_users(case):
        if _in_driver(case, user) and not any(_is_kernel(case, used) for used in _reach(case, [symbol])):
            return refuse(f"it edits `{symbol.name}`, which `{user.name}` in {user.file} also depends on")
    for file, keys in changed_entries(case).items():
        named = f" ({', '.join(keys[:_KEYS_SHOWN])}{', …' if keys[_KEYS_SHOWN:] else ''})" if keys else ""
        candidate.unchecked.append(f"any changed entry of {file}{named} that no call or probe selects")
    # Tests judge a change by themselves, even where none of their calls can be replayed.
    if not sites and case.timed:
        reason = unchecked(case, set()) or "it changes no code that the workload reaches"
        return GateResult(verdict="inconclusive", gate="scope", reason=reason)
    return None


def _outside_own_site(case: GateInput, site: Site) -> str:
    """Names an edit outside the one site that a proposer was given. A user's diff has no such limit."""
    reached = _reach(case, site.symbols)
    files = {symbol.file for symbol in reached} | site.tables.keys()
    outside = [file for file in case.edited if file not in files and not _is_new_table(case, file)] + [
        f"`{symbol.name}` in {symbol.file}"
        for symbol in case.candidate.symbols
        if symbol not in reached and not _is_harmless(case, symbol)
    ]
    return f"it edits {outside[0]}, which is no part of the site `{site.root.name}`" if outside else ""


def _is_unreached_triton(case: GateInput, symbol: Symbol) -> bool:
    """Whether the symbol is a kernel or its host code. Those are in scope even if the workload never runs them."""
    if _is_kernel(case, symbol):
        return True
    return not _in_driver(case, symbol) and any(_is_kernel(case, used) for used in _reach(case, [symbol]))


def _without_mere_holders(case: GateInput, users: set[Symbol]) -> set[Symbol]:
    """A kernel's users, but with the code that launches through a table or an alias in place of that."""

    def is_code(symbol: Symbol) -> bool:
        return symbol.name == MODULE or any(isinstance(node, Function) for node in _nodes(case, symbol))

    def launches(symbol: Symbol) -> bool:
        return _is_kernel(case, symbol) or any(map(is_launch, walk(_nodes(case, symbol))))

    holders = {user for user in users if not (is_code(user) or launches(user))}
    through = reachable(holders, lambda symbol: set() if is_code(symbol) else case.after.users(symbol))
    return users - holders | set(filter(launches, through))


def _outside_users(case: GateInput) -> list[tuple[Symbol, Symbol]]:
    """Pairs each edited symbol of a site with the code outside every checked site that also uses it."""
    edited, reached = set(case.candidate.symbols), _reach(case, _entries(case.sites))
    # A root is checked as a whole, so whoever calls it is safe.
    roots = {site.root for site in case.sites if site.kind != "launch"}
    roots |= {Symbol(file=root.file, name=name) for root in roots for name in case.after[root.file].members(root.name)}
    launched_by_driver = {site.root for site in case.sites if site.kind == "launch"}
    found = []
    for symbol in sorted(edited & reached - roots, key=str):
        # A new import matters to other files only if it hides a name that this one passed on.
        is_new_import = symbol.name in case.after[symbol.file].imports and not case.before.meaning(
            symbol.file, symbol.name
        )
        users = case.before.users(symbol) | case.after.users(symbol, in_its_file=is_new_import)
        definitions = (code[symbol.file].definition(symbol.name) for code in (case.before, case.after))
        if _is_kernel(case, symbol) and is_unchanged_by_default(*definitions):
            users &= edited
        elif _is_kernel(case, symbol):
            users = _without_mere_holders(case, users - reached - edited) | users & (reached | edited)
        launcher = any(is_launch(child) for node in _nodes(case, symbol) for child in ast.walk(node))
        # The callers of a launcher are safe too, unless one of them was edited along with it.
        if not launcher or users & edited:
            users -= set(case.profile.callers) if symbol in launched_by_driver else set()
            found += [(symbol, user) for user in sorted(users - reached, key=str)]
    return found


def unlaunched(case: GateInput, launched: set[Symbol]) -> list[Symbol]:
    """The sites' Triton functions that the candidate changes, and that are no part of the launched kernels."""
    others = case.after.reach(_entries(case.sites)) - case.after.compiled_into(launched)
    edited = set(case.candidate.symbols)
    return [
        symbol for symbol in sorted(others, key=str) if _is_kernel(case, symbol) and case.after.reach([symbol]) & edited
    ]


def unchecked(case: GateInput, launched: set[Symbol]) -> str:
    """Names a change that no replay exercised, or returns "". `launched` are the kernels that the replays ran."""
    edited, reached = set(case.candidate.symbols), _reach(case, _entries(case.sites))
    for site in case.profile.sites:
        is_uncaptured = not site.captures and site.caveat
        if case.timed and is_uncaptured and _reach(case, site.entries) & edited:
            return f"`{site.root.name}` is affected, and {site.caveat}"
    if case.covered_elsewhere:
        return ""
    for symbol in sorted(edited - reached, key=str):
        if not _is_harmless(case, symbol):
            return f"the workload never reaches `{symbol.name}` in {symbol.file}"
    for symbol, user in _outside_users(case):
        return f"`{user.name}` in {user.file} also uses `{symbol.name}`, and the workload never runs it"
    for symbol in unlaunched(case, launched):
        return f"no replay launched `{symbol.name}`, which it changes"
    for site in case.sites:
        restored = {
            Symbol(file=site.root.file, name=name) for capture in site.captures for name in capture.restored_globals
        }
        if overwritten := sorted(restored & edited, key=str):
            return f"replays restore the workload's own `{overwritten[0].name}`, so the edit to it is never run"
        if site.kind == "launch" and _decorators(case.before, site.root) != _decorators(case.after, site.root):
            return f"`{site.root.name}` is replayed below its decorators, which it changes ({site.caveat})"
    return ""


def _decorators(code: Codebase, kernel: Symbol) -> list[str]:
    node = code[kernel.file].kernel(kernel.name)
    return [ast.dump(decorator) for decorator in node.decorator_list] if node else []
