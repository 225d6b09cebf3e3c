"""The places from which one launch may get its block sizes and options, apart from the variables of host code."""

import ast
import functools
from collections.abc import Iterator

from kernelhone.evidence import Symbol
from kernelhone.kernels.analysis.inline_helpers import with_helpers_inlined
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.constants.in_functions import DIVIDES_WORK
from kernelhone.kernels.constants.places import (
    Anchor,
    Autotuner,
    Bypass,
    ConfigEntry,
    Expression,
    Keyword,
    Place,
    earliest,
    is_settled,
)
from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.overrides import TRITON_DEFAULTS
from kernelhone.kernels.launch.patch_builder import NOT_COMPILING
from kernelhone.kernels.source.ast_builders import argument, walk
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import calls, is_kernel, is_launch, last_name, loads, span
from kernelhone.sandbox.protocol import CompiledLaunch

_MAX_LITERALS = 6


class LaunchPlaces:
    """One launch of a dry run, whose kernel and calling function are in the repository."""

    def __init__(self, code: Codebase, launch: CompiledLaunch, kernel: Kernel) -> None:
        assert launch.caller
        self._code, self.launch, self._written, self.kernel = code, launch, kernel, with_helpers_inlined(kernel)
        self.file, line = launch.caller.file, launch.caller.line
        self.function = code[self.file].function_at(line)
        around = [call for call in calls(self.function) if line in span(call)] if self.function else []
        self._call = max(around, key=lambda call: (is_launch(call), last_name(call) == "run"), default=None)

    @functools.cached_property
    def tunable(self) -> dict[str, int]:
        """The options, and the constexprs that may only divide up the work, with their values."""
        kernel, values = self.kernel, TRITON_DEFAULTS | self.launch.options
        found = {"num_warps": values["num_warps"]}
        if kernel.has_dot and any(isinstance(node, ast.For | ast.While) for node in ast.walk(kernel.body)):
            found["num_stages"] = values["num_stages"]
        for name in kernel.constexprs:
            size = self.launch.scalars.get(name, 0)
            if kernel.shapes_tiles(name):
                is_tunable = size.bit_count() == 1 and (self.is_walked(name) or kernel.offsets_programs(name))
            else:
                is_tunable = size > 0 and bool(DIVIDES_WORK.search(name)) and name not in self._flags
            if is_tunable:
                found[name] = size
        return found

    @functools.cached_property
    def _flags(self) -> set[str]:
        tests = (node.test for node in ast.walk(self.kernel.body) if isinstance(node, ast.If | ast.IfExp))
        return {test.id for test in tests if isinstance(test, ast.Name)}

    def is_walked(self, name: str) -> bool:
        """Whether the kernel may cover all its work with any value of this constexpr, on the same grid."""
        kernel = self.kernel
        counts_tiles = any(name in loads(call.args[-1]) for call in calls(kernel.body, "cdiv") if call.args)
        has_loop = any(isinstance(node, ast.For | ast.While) for node in ast.walk(kernel.body))
        return not kernel.shapes_tiles(name) or kernel.strides_loop(name) or (counts_tiles and has_loop)

    @functools.cached_property
    def _arguments(self) -> dict[str, ast.expr]:
        if not self._call:
            return {}
        spelled_out = []
        for given in self._call.args:
            if isinstance(given, ast.Starred):
                break
            spelled_out.append(given)
        by_name = {keyword.arg: keyword.value for keyword in self._call.keywords if keyword.arg}
        return dict(zip(self.kernel.parameters, spelled_out, strict=False)) | by_name

    @property
    def passed(self) -> set[str]:
        """The variables that are passed as they are for tunable parameters."""
        given = (self._arguments.get(name) for name in self.tunable)
        return {value.id for value in given if isinstance(value, ast.Name)}

    @functools.cached_property
    def conditions(self) -> tuple[str, ...]:
        """What a guard must test where the same statement may launch another kernel."""
        call_site = CallSite.find(self._code, self.launch)
        return (NOT_COMPILING, call_site.identity) if call_site and call_site.may_run_others else ()

    def is_chosen_by(self, statement: ast.stmt) -> bool:
        """Whether it is known at that statement of the launching function which kernel will be launched."""
        assert self.function and self._call
        chooser = loads(self._call.func.value) if self.conditions and isinstance(self._call.func, ast.Subscript) else ()
        return all(is_settled(self.function, name, statement) for name in chooser)

    def _anchor(self, *nodes: ast.AST, conditions: tuple[str, ...] = ()) -> Anchor:
        assert self.function
        return Anchor(self.function, earliest(self.function.body, [*nodes]), conditions)

    def at_the_call(self) -> Iterator[Place]:
        """The launch's own arguments, written or not."""
        if not (call := self._call):
            return
        for name, value in self.tunable.items():
            if name in self.launch.sole_config:
                yield from self._bypass(call, name, value)
            elif given := self._arguments.get(name):
                for nodes in dict.fromkeys([(given, *self._in_the_grid(given)), (given,)]):
                    yield Expression(name, value, self.file, self._anchor(*nodes), nodes)
            elif not self.launch.is_autotuned and not self._launches_any_kernel(call):
                yield Keyword(name, value, self.file, self._anchor(call), call)

    def _launches_any_kernel(self, call: ast.Call) -> bool:
        assert self.function
        parameters = {node.arg for node in ast.walk(self.function.args) if isinstance(node, ast.arg)} - {"self", "cls"}
        return ast.unparse(getattr(call.func, "value", call.func)) in parameters and not self.conditions

    def _bypass(self, call: ast.Call, name: str, value: int) -> Iterator[Bypass]:
        assert self.function
        if isinstance(call.func, ast.Subscript) and "best_config" not in map(last_name, ast.walk(self.function)):
            # A setting may give the autotuner more configurations, and then it chooses.
            conditions = (NOT_COMPILING, f"len({ast.unparse(call.func.value)}.configs) == 1")
            yield Bypass(name, value, self.file, self._anchor(call, conditions=conditions), call, call.func.value)

    def _in_the_grid(self, given: ast.expr) -> list[ast.expr]:
        """The divisors in the function that repeat an argument. Equal literals are paired in their order."""
        assert self.function
        divisors = [call.args[-1] for call in calls(self.function, "cdiv") if call.args]
        same = [node for node in divisors if ast.dump(node) == ast.dump(given) and node is not given]
        same.sort(key=lambda node: (node.lineno, node.col_offset))
        rivals = [
            other
            for name, other in self._arguments.items()
            if name in self.tunable and ast.dump(other) == ast.dump(given) and self.kernel.offsets_programs(name)
        ]
        if given not in rivals:
            return []
        return [same[rivals.index(given)]] if len(rivals) == len(same) else same if len(rivals) == 1 else []

    def in_the_autotuner(self, reach: set[Symbol]) -> Iterator[ConfigEntry]:
        """The entries of the configuration that an autotuner with several has chosen."""
        launch, given = self.launch, self.launch.scalars | self.launch.constants | self.launch.options
        chosen = [config for config in launch.configs if (config.values | config.options).items() <= given.items()]
        if len(launch.configs) < 2 or not chosen or not (found := self._configs(reach)):
            return
        autotuner, entries = Autotuner(found[1], launch.configs, chosen[0]), chosen[0].values | chosen[0].options
        for name, value in entries.items():
            is_varied = any(config.values.get(name) != chosen[0].values.get(name) for config in launch.configs)
            if type(value) is int and value > 0 and (name in self.tunable or is_varied):
                yield ConfigEntry(name, value, found[0], None, autotuner)

    def _configs(self, reach: set[Symbol]) -> tuple[str, ast.expr] | None:
        """The file and the code of the autotuner's configurations."""
        symbol, tuners = self._written.symbol, []
        if self._written.autotune:
            tuners.append((symbol.file, self._written.autotune))
        for user in sorted(self._code.users(symbol) & reach, key=str):
            wraps = (call for node in self._code[user.file].symbols[user.name] for call in calls(node))
            tuners += [(user.file, call.func) for call in wraps if [*map(last_name, call.args)] == [symbol.name]]
        given = ((file, argument(tuner, 0, "configs")) for file, tuner in tuners if isinstance(tuner, ast.Call))
        return next(((file, configs) for file, configs in given if configs), None)

    def on_import(self, name: str) -> list[Expression]:
        """The literals of that name and value in the kernel's decorators, and in what those use."""
        code, kernel, value = self._code, self._written.symbol, self.tunable[name]
        used = code.reach([kernel])
        found: list[list[Expression]] = []
        for symbol in sorted(used, key=str):
            nodes = code[symbol.file].symbols.get(symbol.name, [])
            if symbol != kernel and any(map(is_kernel, nodes)):
                continue
            parts = self._written.node.decorator_list if symbol == kernel else nodes
            if literals := [node for node in _named_literals([*parts], name) if node.value == value]:
                built = [user for user in used if symbol in code.reach([user]) and _is_built_on_import(code, user)]
                stale = tuple(sorted(built, key=lambda user: len(code.reach([user]))))
                found.append([Expression(name, value, symbol.file, None, (node,), stale) for node in literals])
        # A long list of configurations is less likely to be the one in use.
        return [place for places in sorted(found, key=len) for place in places][:_MAX_LITERALS]


def _named_literals(parts: list[ast.AST], name: str) -> Iterator[ast.Constant]:
    for node in walk(parts):
        given: list[ast.expr] = []
        match node:
            case ast.keyword(label, value) | ast.Assign([ast.Name(label)], value) if label == name:
                given = [value]
            case ast.Dict(keys, values):
                given = [value for key, value in zip(keys, values, strict=True) if getattr(key, "value", "") == name]
        yield from (inner for inner in walk(given) if isinstance(inner, ast.Constant))


def _is_built_on_import(code: Codebase, symbol: Symbol) -> bool:
    nodes = code[symbol.file].symbols.get(symbol.name, [])
    return any(is_kernel(node) or isinstance(node, ast.Assign | ast.AnnAssign) for node in nodes)
