"""Puts the worker's hooks into a workspace's copy of the source. A delivered patch never holds them."""

import ast
import codecs
import importlib.util
import io
import tokenize
from collections import defaultdict

from kernelhone.evidence import Site, StepPoint
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, SourceFile, span
from kernelhone.ledger import Sources
from kernelhone.sandbox.requests import Instrumented

_Insertion = tuple[int, int, str]


def instrumented_sources(code: Codebase, marks: list[StepPoint], sites: list[Site] | None = None) -> Sources:
    """The instrumented files.

    Each timed loop or function calls the `step` hook, and the `site` hook wraps each site's root.
    """
    insertions: dict[str, list[_Insertion]] = defaultdict(list)
    for number, mark in enumerate(marks):
        for body in _bodies(code[mark.symbol.file], mark):
            insertions[mark.symbol.file].append(_before(body[0], f"_kernelhone_step({number})"))
    for site in sites or []:
        for node in code[site.root.file].symbols.get(site.root.name, []) if site.kind != "launch" else []:
            if isinstance(node, Function | ast.ClassDef):
                hook = f"@_kernelhone_site({site.id!a})\n"
                insertions[site.root.file].append((node.lineno, node.col_offset, hook))
    return {file: _insert(code.content(file), found) for file, found in insertions.items()}


def with_sites_recorded(code: Codebase, marks: list[StepPoint], sites: list[Site], patch: Sources) -> Instrumented:
    """The files for a run that records the sites' calls. `patch` holds the files in which `code` is not the base."""
    launch_sites = [site.id for site in sites if site.kind == "launch"]
    sources = patch | instrumented_sources(code, marks, sites)
    return Instrumented(sources, [site.id for site in sites], launch_sites, patch)


def _bodies(source: SourceFile, mark: StepPoint) -> list[list[ast.stmt]]:
    if mark.loop is not None:
        return [loop.body for loop in source.loops(mark.symbol.name)[mark.loop : mark.loop + 1]]
    return [node.body for node in source.symbols.get(mark.symbol.name, []) if isinstance(node, Function)]


def _before(statement: ast.stmt, call: str) -> _Insertion:
    compound = hasattr(statement, "body") or isinstance(statement, ast.Match)
    return span(statement).start, statement.col_offset, call + ("\n" if compound else "; ")


def _insert(content: bytes, insertions: list[_Insertion]) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    # Columns count the bytes of UTF-8, whatever the file's own encoding.
    lines = [line.encode() for line in importlib.util.decode_source(content.removeprefix(codecs.BOM_UTF8)).split("\n")]
    for line, column, text in sorted(insertions, reverse=True):
        head, tail = lines[line - 1][:column], lines[line - 1][column:]
        lines[line - 1] = head + text.encode() + (head if text.endswith("\n") else b"") + tail
    return b"\n".join(lines).decode().encode(encoding)
