"""Finds the site that each traced launch belongs to."""

import ast
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

from kernelhone.errors import InputError
from kernelhone.evidence import Line, Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, LoopNode, calls, is_kernel, parameters
from kernelhone.sandbox.protocol import Trace, TracedFusion, TracedLaunch
from kernelhone.sandbox.repo.against import is_test_file

_MAX_EAGER_SITES = 6
# Of all that fusion could save, an eager site must have this share.
_MIN_EAGER_SHARE = 0.02
Kind = Literal["function", "autograd", "launch"]


class SiteRoot(NamedTuple):
    symbol: Symbol
    kind: Kind
    # How many frames of the launch's stack lie outside the site.
    depth: int
    # Why the site is only a launch, if it is.
    caveat: str = ""


def _returns_a_value(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def find_named(code: Codebase, traces: list[Trace], flag: str, text: str) -> Symbol:
    """The function, or for `--site` the `autograd.Function` too, that `[FILE:]NAME` stands for."""
    file, _, name = text.rpartition(":")
    files = {module for trace in traces if trace.interpreter for module in trace.interpreter.modules}
    files |= {frame.file for trace in traces for launch in trace.launches for frame in launch.stack}
    found = [
        Symbol(file=path, name=symbol)
        for path in sorted(files)
        for symbol in code[path].symbols
        if file in ("", path)
        and f".{symbol}".endswith(f".{name}")
        and (
            isinstance(code[path].definition(symbol), Function)
            or (flag == "--site" and code[path].is_autograd_function(symbol))
        )
    ]
    found = [symbol for symbol in found if str(symbol) == text] or found
    if not found:
        raise InputError(f"{flag} {text}: no file of the repository that the workload loads defines that function")
    if len(found) > 1:
        raise InputError(f"{flag} {text} is ambiguous", f"Name one of: {', '.join(map(str, found[:8]))}.")
    return found[0]


class SiteFinder:
    """Groups launches into sites.

    A site's root is the outermost caller that is `edited` or `named`, if there is one. `demoted` holds the sites that
    could not be captured, each with the reason.
    """

    def __init__(
        self,
        code: Codebase,
        drivers: list[str],
        edited: set[Symbol],
        named: Collection[Symbol] = (),
        fusions: Collection[TracedFusion] = (),
    ) -> None:
        self._fusions = fusions
        self._code, self._drivers, self._edited, self.named = code, drivers, edited | set(named), named
        self.demoted: dict[Symbol, str] = {}

    def sites(self, launches: list[TracedLaunch]) -> list[Site]:
        found: dict[Symbol, Site] = {}
        inside: dict[Symbol, set[Symbol]] = defaultdict(set)
        for launch in launches:
            root, kind, _, caveat = self.root_of(launch)
            inside[root] |= self._inside(launch) - {root}
            site = found.setdefault(
                root, Site(root=root, kind=kind, kernels=[], parameters=self._parameters(root, kind), launches=0)
            )
            site.launches += launch.count
            site.caveat = caveat
            if launch.kernel not in site.kernels:
                site.kernels.append(launch.kernel)
        callers = {*self.callers(launches)}
        for root, called in inside.items():
            if called := {symbol for symbol in called - callers if not self._in_driver(symbol.file)}:
                found[root].indirect = sorted(called - self._code.reach([root]), key=str)
        for root in self.without_launches(launches):
            parameters = self._parameters(root, "function")
            found[root] = Site(root=root, kind="function", kernels=[], parameters=parameters, launches=0)
        for fusion, (root, kind, _, _) in self.eager_roots():
            site = Site(root=root, kind=kind, kernels=[], parameters=self._parameters(root, kind), launches=0)
            found.setdefault(root, site).fusible_bytes += fusion.saved_bytes
        return list(found.values())

    def _eager_options(self, fusion: TracedFusion) -> list[SiteRoot]:
        """The functions around those operations that can be replayed, outermost first. A training step cannot."""
        options = []
        for depth, frame in enumerate(fusion.stack):
            symbol = Symbol(file=frame.file, name=self._code[frame.file].symbol_at(frame.line))
            root = self._root(frame, symbol)
            if root and root[0] not in self.demoted and not symbol.name.endswith("__init__"):
                node = self._code[frame.file].symbols[symbol.name][-1]
                if not calls(node, "backward") and (frame.file not in self._drivers or _returns_a_value(node)):
                    options.append(SiteRoot(*root, depth))
        return options

    def eager_roots(self) -> list[tuple[TracedFusion, SiteRoot]]:
        """Each fusion with its site. Sites are the functions that could save most, and none runs inside another."""
        options = [(fusion, found) for fusion in self._fusions if (found := self._eager_options(fusion))]
        savings, around = Counter[Symbol](), defaultdict[Symbol, set[Symbol]](set)
        for fusion, found in options:
            savings[found[-1].symbol] += fusion.saved_bytes
            for position, option in enumerate(found):
                around[option.symbol] |= {outer.symbol for outer in found[:position]}
        edited = [root for root in around if self._edited and self._code.reach([root]) & self._edited]
        wanted = [root for root in around if root in self._edited]
        wanted += [
            root
            for root, saved in savings.most_common()
            if root in edited or saved > _MIN_EAGER_SHARE * savings.total()
        ]
        chosen: list[Symbol] = []
        for root in wanted:
            is_apart = not any(other == root or other in around[root] or root in around[other] for other in chosen)
            if is_apart and (root in edited or len(chosen) < _MAX_EAGER_SITES):
                chosen.append(root)
        return [(fusion, option) for fusion, found in options for option in found if option.symbol in chosen]

    def eager_options(self) -> list[Symbol]:
        """Every function that could become an eager site."""
        return [option.symbol for fusion in self._fusions for option in self._eager_options(fusion)]

    def demote_around(self, stack: list[Line], why: str) -> None:
        """Rules out as a site every function on the stack."""
        for frame in stack:
            if root := self._root(frame, Symbol(file=frame.file, name=self._code[frame.file].symbol_at(frame.line))):
                self.demoted[root[0]] = why

    def without_launches(self, launches: list[TracedLaunch]) -> list[Symbol]:
        """The named functions that run only PyTorch's operations so far."""
        if not self.named:
            return []
        ran = {
            symbol
            for launch in launches
            for symbol in (launch.kernel, self.root_of(launch).symbol, *self._inside(launch))
        }
        reached = self._code.reach(ran)
        callers = self.callers(launches)
        return [
            symbol
            for symbol in self.named
            if symbol not in reached
            and symbol not in callers
            and symbol not in self.demoted
            and isinstance(node := self._code[symbol.file].definition(symbol.name), Function)
            and not is_kernel(node)
        ]

    def callers(self, launches: list[TracedLaunch]) -> list[Symbol]:
        """The symbols that stand on a launch's stack outside its site."""
        frames = {frame for launch in launches for frame in launch.stack[: self.root_of(launch).depth]}
        return sorted(
            {Symbol(file=frame.file, name=self._code[frame.file].symbol_at(frame.line)) for frame in frames}, key=str
        )

    def roots(self, launch: TracedLaunch) -> list[Symbol]:
        """Every function or class that could become this launch's site."""
        return [option.symbol for option in self._options(launch.stack)]

    def root_of(self, launch: TracedLaunch) -> SiteRoot:
        """The root of the site that the launch belongs to."""
        options = self._options(launch.stack)
        for option in options:
            if option.symbol not in self.demoted:
                return option
        caveat = "it is launched by the workload's driver or a closure"
        if options:
            innermost = options[-1].symbol
            caveat = f"`{innermost.name}` cannot be replayed: {self.demoted[innermost]}"
        return SiteRoot(launch.kernel, "launch", len(launch.stack), caveat)

    def _inside(self, launch: TracedLaunch) -> set[Symbol]:
        """The functions that ran between the launch's site and the launch."""
        return {option.symbol for option in self._options(launch.stack[self.root_of(launch).depth :])}

    def _options(self, stack: list[Line]) -> list[SiteRoot]:
        """The possible roots on a stack, the preferred one first."""
        symbols = [Symbol(file=frame.file, name=self._code[frame.file].symbol_at(frame.line)) for frame in stack]
        roots = [self._root(frame, symbol) for frame, symbol in zip(stack, symbols, strict=True)]
        options = [SiteRoot(*root, depth) for depth, root in enumerate(roots) if root]
        autograd = [option for option in options if option.kind == "autograd"][-1:]
        # A launch in a nested function belongs to the function around it, if that is still running.
        launcher = [option for option in options if symbols[option.depth] == symbols[-1]][-1:]
        default = autograd + [option for option in launcher if option not in autograd]
        outer = [option for option in options if not default or option.depth < default[0].depth]
        edited = [option for option in outer if symbols[option.depth] in self._edited]
        return [option for option in edited if self._is_operation(option.symbol, option.kind)][:1] + default

    def _root(self, frame: Line, symbol: Symbol) -> tuple[Symbol, Kind] | None:
        source = self._code[frame.file]
        owner = symbol.name.rpartition(".")[0]
        if owner and source.is_autograd_function(owner):
            return Symbol(file=frame.file, name=owner), "autograd"
        function = source.function_at(frame.line)
        if function is None or function not in source.symbols.get(symbol.name, []):
            return None
        takes_nothing = not any(isinstance(node, ast.arg) for node in ast.walk(function.args))
        is_driver = self._in_driver(frame.file) and (function.name == "main" or function.name.startswith("test"))
        return None if takes_nothing or is_driver else (symbol, "function")

    def _in_driver(self, file: str) -> bool:
        return file in self._drivers or is_test_file(file)

    def _is_operation(self, root: Symbol, kind: Kind) -> bool:
        """Whether the root is an operation, and not part of the driver.

        In the driver's file, only a function that returns a value and has no loop counts as one.
        """
        if kind == "autograd" or not self._in_driver(root.file):
            return True
        function = self._code[root.file].symbols[root.name][-1]
        repeats = any(isinstance(node, LoopNode | ast.comprehension | ast.Lambda) for node in ast.walk(function))
        return not repeats and _returns_a_value(function)

    def _parameters(self, root: Symbol, kind: Kind) -> list[str]:
        source = self._code[root.file]
        function = source.definition(f"{root.name}.forward" if kind == "autograd" else root.name)
        names = parameters(function) if isinstance(function, Function) else []
        return names[1:] if kind == "autograd" and f"{root.name}.setup_context" not in source.symbols else names
