"""`tune(4, 8, 16)` in a draft leaves a number to the tuner. It becomes a literal before any code is run."""

import ast
from dataclasses import dataclass

from kernelhone.errors import DraftError
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.rewrites.change import Config, Tunable
from kernelhone.kernels.source.module import Function, calls, parse, span
from kernelhone.ledger import Sources

MARKER = "tune"
MAX_VALUES = 8


@dataclass
class _Marker:
    file: str
    call: ast.Call
    name: str
    values: list[int]


def _values(file: str, call: ast.Call) -> list[int]:
    try:
        values = [ast.literal_eval(argument) for argument in call.args]
    except ValueError:
        values = []
    if call.keywords or not 0 < len(values) <= MAX_VALUES or any(type(value) is not int for value in values):
        raise DraftError(f"`{ast.unparse(call)}` in {file} must list 1 to {MAX_VALUES} integer literals")
    if call.lineno != call.end_lineno:
        raise DraftError(f"`{ast.unparse(call)}` in {file} must stand on one line")
    return list(dict.fromkeys(values))


def _find(file: str, content: bytes) -> list[_Marker]:
    try:
        source = parse(content)
    except (SyntaxError, ValueError):
        return []
    # A `tune` that the file defines, imports or takes as an argument is its own.
    bound = {getattr(node, "arg", None) or getattr(node, "name", None) for node in ast.walk(source.tree)}
    if MARKER in bound or MARKER in source.symbols:
        return []
    names: dict[ast.AST, str] = {}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.keyword | ast.Assign | ast.AnnAssign) and node.value:
            target = node.arg if isinstance(node, ast.keyword) else ast.unparse(getattr(node, "targets", [node])[0])
            names |= dict.fromkeys(calls(node.value, MARKER), (target or "").partition(":")[0])
    functions = [span(node) for node in ast.walk(source.tree) if isinstance(node, Function)]
    found = sorted(calls(source.tree, MARKER), key=lambda call: (call.lineno, call.col_offset))
    markers = [
        _Marker(file, call, f"{names.get(call, MARKER)} in {source.symbol_at(call.lineno)}", _values(file, call))
        for call in found
        if isinstance(call.func, ast.Name)
    ]
    for marker in markers:
        if not any(marker.call.lineno in lines for lines in functions):
            raise DraftError(f"`{ast.unparse(marker.call)}` in {file} must be inside a function")
    return markers


def _markers(draft: Sources) -> dict[str, _Marker]:
    markers: dict[str, _Marker] = {}
    for marker in (marker for file in sorted(draft) if file.endswith(".py") for marker in _find(file, draft[file])):
        namesakes = sum(other.name == marker.name for other in markers.values())
        markers[f"{marker.name} ({namesakes + 1})" if namesakes else marker.name] = marker
    return markers


def settled(draft: Sources, config: Config | None = None) -> Sources:
    """The draft with each marker replaced by its number in `config`, or else by its first number."""
    lines = {file: content.splitlines(keepends=True) for file, content in draft.items()}
    for name, marker in reversed(_markers(draft).items()):
        line, text = lines[marker.file][marker.call.lineno - 1], ast.unparse(marker.call)
        # Columns count the bytes of UTF-8 after any byte-order mark, and the file may be in another encoding.
        start = line.rindex(MARKER.encode(), 0, marker.call.col_offset + len(MARKER) + 3)
        number = str((config or {}).get(name, marker.values[0])).encode()
        if (end := line.find(b")", start)) < 0 or line.count(b"(", start, end) != 1:
            raise DraftError(f"`{text}` in {marker.file} must list plain integer literals")
        lines[marker.file][marker.call.lineno - 1] = line[:start] + number + line[end + 1 :]
    return {file: b"".join(file_lines) for file, file_lines in lines.items()}


class MarkedParameters(Tunable):
    """A draft's markers as a search space. `site_view` shows the draft with each marker at its first number."""

    # A marker may steer tensor operations alone.
    edits_only_the_host = True

    def __init__(self, site_view: SiteView, draft: Sources) -> None:
        super().__init__(site_view)
        self._draft = draft
        self.search_space = {name: marker.values for name, marker in _markers(draft).items() if len(marker.values) > 1}
        self.current = {name: values[0] for name, values in self.search_space.items()}
        self.seeds = [self.current]

    def edit(self, config: Config, guard: Guard) -> Sources:
        edited = settled(self._draft, config)
        return {file: content for file, content in edited.items() if content != self.site_view.code.content(file)}
