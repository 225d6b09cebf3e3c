"""One launch statement: which kernel it runs, and where its arguments and its grid come from."""

import ast
import functools

from kernelhone.errors import DeclinedError
from kernelhone.evidence import Launch, Symbol
from kernelhone.kernels.analysis.inline_helpers import with_helpers_inlined
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.launch.host_path import HostPath
from kernelhone.kernels.launch.unpacking import elements, is_only_read, listed, positional
from kernelhone.kernels.source.ast_builders import changed, operand, walk
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, calls, is_launch, last_name, loads, span, stores


class CallSite(HostPath):
    def __init__(
        self, code: Codebase, file: str, function: Function, call: ast.Call, kernel: Kernel, launch: Launch
    ) -> None:
        super().__init__(function, call)
        self.code, self.file, self.kernel, self._launch = code, file, kernel, launch
        assert isinstance(call.func, ast.Subscript)
        self.launched, self.subscript = call.func.value, call.func.slice
        given = changed(call, args=[element for argument in call.args for element in self._spelled_out(argument)])
        self._positional, self.knows_its_arguments = positional(given, kernel.parameters, launch)

    def _spelled_out(self, argument: ast.expr) -> list[ast.expr]:
        """The elements of a `*list` argument if they can be read, and otherwise the argument itself."""
        match argument:
            case ast.Starred(ast.Name(name) as named) if is_only_read(name, self.function):
                return elements(name, self.value(named), self.can_repeat) or [argument]
        return [argument]

    @functools.cached_property
    def whole_kernel(self) -> Kernel:
        """The kernel with its helpers inlined. It is only for reading, since its nodes may stand in no file."""
        return with_helpers_inlined(self.kernel)

    @classmethod
    def find(cls, code: Codebase, launch: Launch) -> "CallSite | None":
        """The launch's call site, or None where it is not written as `kernel[grid](...)` in a function."""
        kernel = Kernel.find(code, launch.kernel)
        if not (kernel and launch.caller and (function := code[launch.caller.file].function_at(launch.caller.line))):
            return None
        found = [call for call in calls(function) if is_launch(call) and launch.caller.line in span(call)]
        if len(found) != 1 or found[0] not in walk(function.body):
            return None
        return cls(code, launch.caller.file, function, found[0], kernel, launch)

    def covers(self, launch: Launch) -> bool:
        return bool(launch.caller and launch.caller.file == self.file and launch.caller.line in span(self.call))

    @functools.cached_property
    def arguments(self) -> dict[str, ast.expr]:
        """The launch's arguments by name, with the entries of a `**dictionary` that the function builds."""
        found = dict(zip(self.kernel.parameters, self._positional, strict=False))
        for keyword in self.call.keywords:
            found |= {keyword.arg: keyword.value} if keyword.arg else self.entries(keyword.value)
        return found

    @property
    def takes_options(self) -> bool:
        """Whether this launch's options can be overridden, in the call or on top of one opaque `**kwargs`."""
        # A function that launches whatever it is given would pass the options to every kernel.
        launches_any_kernel = self.is_parameter(ast.unparse(self.launched)) and not self.identity
        if self.is_autotuned or self.kernel.chooses_its_warps or launches_any_kernel:
            return False
        return len(self.opaque_kwargs) == 1 or not (self.opaque_kwargs or self._has_unexplained_warps)

    @property
    def _has_unexplained_warps(self) -> bool:
        return self._launch.is_given_warps and "num_warps" not in self.arguments

    @property
    def is_autotuned(self) -> bool:
        """Whether the kernel is autotuned, by a decorator or by a wrapper that was put on later."""
        return bool(self.kernel.autotune) or self._launch.is_autotuned

    @functools.cached_property
    def opaque_kwargs(self) -> list[ast.expr]:
        """Each `**dictionary` of the launch that is built elsewhere, wholly or in part."""
        hides_warps = self._has_unexplained_warps and not (self.is_autotuned or self.kernel.chooses_its_warps)

        def is_opaque(mapping: ast.expr) -> bool:
            entries = listed(self.value(mapping))
            return entries is None or not all(key for key, _ in entries) or hides_warps

        return [keyword.value for keyword in self.call.keywords if keyword.arg is None and is_opaque(keyword.value)]

    @functools.cached_property
    def identity(self) -> str:
        """Code that tests whether the launch runs this kernel. It is empty unless another call may run another."""
        launched, name = self.launched, self.kernel.symbol.name
        is_local = isinstance(launched, ast.Name) and (self.definition(launched.id) or self.is_parameter(launched.id))
        is_chosen = is_local or isinstance(launched, ast.IfExp | ast.Subscript)
        if not is_chosen or self.wrapped or last_name(launched) == name:
            return ""
        test = f"{operand(launched)} is {name}"
        is_in_reach = self.code.kernel_named(self.file, name) == self.kernel.symbol and self.can_repeat(launched)
        return test if is_in_reach else ""

    @property
    def wrapped(self) -> ast.expr | None:
        """The kernel's name, where the function wraps it first, as in `tuned = triton.autotune(...)(kernel)`."""
        match self.value(self.launched):
            case ast.Call(_, [ast.Name() | ast.Attribute() as named]) if last_name(named) == self.kernel.symbol.name:
                return named
        return None

    @property
    def may_run_others(self) -> bool:
        return bool(self.identity) and self.identity not in self.established

    def entries(self, mapping: ast.expr) -> dict[str, ast.expr]:
        entries = listed(self.value(mapping)) or []
        for statement in self.path:
            match statement:
                case ast.Assign([ast.Subscript(owner, key)], value) if ast.unparse(owner) == ast.unparse(mapping):
                    entries.append((key, value))
        return {str(key.value): value for key, value in entries if isinstance(key, ast.Constant)}

    @property
    def grid(self) -> ast.Tuple | None:
        """The grid's sizes where they are written, be that in a function of the launch's arguments."""
        match self.value(self.subscript):
            case ast.Tuple() as sizes:
                return sizes
            case ast.Lambda(_, ast.Tuple() as sizes) | ast.FunctionDef(body=[ast.Return(ast.Tuple() as sizes)]):
                return sizes
        return None

    @property
    def grid_parameter(self) -> str:
        """The name of the grid function's parameter, such as `meta`. It is empty if the grid is no function."""
        function = self.value(self.subscript)
        is_function = isinstance(function, ast.Lambda | ast.FunctionDef)
        return next((node.arg for node in ast.walk(function) if isinstance(node, ast.arg)), "") if is_function else ""

    @property
    def grid_sizes(self) -> list[str]:
        """The code of each of the grid's sizes, as it may be written at the launch."""
        if not (grid := self.grid) or any(isinstance(size, ast.Starred) for size in grid.elts):
            raise DeclinedError("the grid is not written out")
        if self.grid_parameter or all(map(self.can_repeat, grid.elts)) or grid is self.subscript:
            return [ast.unparse(size) for size in grid.elts]
        return [f"{ast.unparse(self.subscript)}[{axis}]" for axis in range(len(grid.elts))]

    @functools.cached_property
    def has_new_kernel(self) -> bool:
        """Whether an earlier rewrite of this run wrote the kernel."""
        return Codebase(self.code.base)[self.kernel.symbol.file].kernel(self.kernel.symbol.name) is None

    @functools.cached_property
    def other_users(self) -> set[Symbol]:
        """The other symbols that launch or call the kernel."""
        ours = Symbol(file=self.file, name=self.code[self.file].symbol_at(self.call.lineno))
        users = self.code.users(self.kernel.symbol)
        named = [node for node in ast.walk(self.function) if last_name(node) == self.kernel.symbol.name]
        return {
            user for user in users if user.name not in self.code[user.file].imports and (user != ours or len(named) > 1)
        }

    def parameters_of(self, name: str) -> list[str]:
        """The kernel's parameters to which the launch passes the variable."""
        return [parameter for parameter, given in self.arguments.items() if ast.unparse(given) == name]

    def owns(self, name: str) -> bool:
        """Whether only this launch, its grid and its buffers read the variable, so that it may be changed."""
        first = self.first_use(name) if self.definition(name) or self.is_parameter(name) else None
        if first is None:
            return False
        later = [node for node in ast.walk(self.function) if getattr(node, "lineno", 0) >= first.lineno]
        readers: list[ast.AST] = [node for node in later if is_launch(node) and node is not self.call]
        readers += [node for node in later if isinstance(node, ast.Return) and not self._inside_grid(node)]
        readers += [
            node for node in later if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute)
        ]
        return not any(name in loads(node) for node in readers)

    def _inside_grid(self, node: ast.AST) -> bool:
        return node in ast.walk(self.value(self.subscript))

    def shares_grid(self) -> bool:
        """Whether another launch of the function uses the same grid variable."""
        made = set().union(*map(stores, self.feeding(self.subscript))) & loads(self.subscript)
        others = [call.func for call in calls(self.function) if is_launch(call) and call is not self.call]
        return isinstance(self.subscript, ast.Name) and any(loads(other) & made for other in others)

    def guard_terms(self, launch: Launch, at: ast.stmt, changed: set[str]) -> dict[str, int]:
        """Sizes that host code can test at that statement, with their values in this launch, the plainest first."""
        terms: dict[str, int] = {}
        grid = self.value(self.subscript)
        sized = [(self.arguments.get(name), value) for name, value in launch.scalars.items() if "stride" not in name]
        sized += zip(grid.elts, launch.grid, strict=False) if isinstance(grid, ast.Tuple) else []
        for expression, value in sized:
            if expression is None:
                continue
            is_plain = isinstance(expression, ast.Name | ast.Subscript) or last_name(expression) == "numel"
            if is_plain and not loads(expression) & changed and self.available(expression, at):
                terms[ast.unparse(expression)] = value
        for name, tensor in launch.tensors.items():
            if isinstance(given := self.arguments.get(name), ast.Name) and tensor.shape and self.available(given, at):
                terms[f"{given.id}.shape[-1]"] = tensor.shape[-1]
                terms[f"{given.id}.numel()"] = tensor.elements
                terms[f"{given.id}.element_size()"] = tensor.item_bytes
        return terms
