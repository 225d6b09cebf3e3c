"""Collects the edits of one rewrite, to a kernel and to the host code that launches it, under one guard."""

import ast

from kernelhone.errors import DeclinedError
from kernelhone.evidence import Device
from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.gpu_test import define_gpu_test, gpu_test, import_torch
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.overrides import TRITON_DEFAULTS, Overrides, merged
from kernelhone.kernels.source.ast_builders import expression, fresh, is_written, names_in, operand, substituted, walk
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import last_name, loads, parse, stores
from kernelhone.ledger import Sources

# torch.compile cannot compare kernels or storages, look inside an autotuner, or read an address.
NOT_COMPILING = "not torch.compiler.is_compiling()"


class PatchBuilder:
    """Builds the patch of one launch. `kernel`, `call_site` and `launch` take the edits to those parts of the code.

    If `suffix` is given, the kernel's edits go into a copy with that suffix, and the kernel stays as it is.
    If `forks` is set, the launch's edits go into a second launch under the guard, and the first is the fallback.
    """

    def __init__(self, call_site: CallSite, guard: Guard, suffix: str = "", has_own_launch: bool = False) -> None:
        self._call_site, self.guard, self._symbol = call_site, guard, call_site.kernel.symbol
        self._files = {file: Edits(call_site.code[file]) for file in (call_site.file, self._symbol.file)}
        taken = {name for file in self._files for name in call_site.code[file].symbols}
        self._copy = fresh(f"{self._symbol.name}_{suffix}", taken) if suffix else ""
        self.call_site = self._files[call_site.file]
        self.kernel = Edits(call_site.code[self._symbol.file]) if suffix else self._files[self._symbol.file]
        self.overrides = Overrides(call_site, self.call_site, guard)
        self._names = names_in(call_site.kernel.node) | taken
        self.launch = Edits(call_site.code[call_site.file]) if has_own_launch and guard else self.call_site
        self.is_copy = bool(suffix)
        # What the guard chooses between: the launch, or a loop around it.
        self.statement = call_site.statement
        # What runs where the guard fails, if that is more than the old launch. Its statements leave their places.
        self.fallback: list[ast.stmt] = []
        self._test = str(guard)
        self._imports_torch = False
        self._merged: dict[ast.expr, dict[str, str]] = {}

    def name(self, wanted: str) -> str:
        """A name that the kernel does not use yet."""
        self._names.add(found := fresh(wanted, self._names))
        return found

    def reserve(self, names: set[str]) -> None:
        """Notes that the kernel's new body has these variables."""
        self._names |= names

    def host_name(self, wanted: str) -> str:
        """A name that the host function does not use yet."""
        return fresh(wanted, {*names_in(self._call_site.function), *self._call_site.code[self._call_site.file].symbols})

    def tunable_constant(self, name: str, value: str, default: str, is_literal: bool = True) -> str:
        """Kernel code for a constant that is `value` under the guard, and for every other call `default`."""
        if is_literal and not self.guard and (self._copy or not self._call_site.other_users):
            return value
        name = self.name(name)
        self.kernel.add_parameter(
            self._call_site.kernel.node, f"{name}: {self._call_site.kernel.language}constexpr = {default}"
        )
        self.overrides.set(name, value, default=default)
        return name

    def test_early(self, statement: ast.stmt, name: str) -> str:
        """Stores the guard's result in a new variable before that statement, and returns the variable's name."""
        self._test = self.host_name(name)
        self.call_site.insert_before(statement, f"{self._test} = {self.guard}")
        return self._test

    def ceil_div(self, size: str, part: str) -> str:
        if "triton" in self._call_site.code[self._call_site.file].imports:
            return f"triton.cdiv({size}, {part})"
        return f"({operand(size)} + {part} - 1) // {part}"

    def parameter(self, name: str, value: str, is_constant: bool = True) -> str:
        """Adds a parameter to a kernel that only this launch calls, passes it the value, and returns its name."""
        name, node = self.name(name), self._call_site.kernel.node
        declaration = f"{name}: {self._call_site.kernel.language}constexpr" if is_constant else name
        if node.args.defaults:
            declaration += " = None" if is_constant else "=None"
        self.kernel.add_parameter(node, declaration)
        self.give(name, value)
        return name

    def give(self, name: str, value: str) -> None:
        """Passes the value for a parameter or option, in place of what the launch passes now."""
        call_site, given = self._call_site, self._call_site.arguments.get(name)
        if call_site.may_run_others and self.launch is self.call_site:
            raise DeclinedError("the launch may run another kernel")
        if given is None and name in TRITON_DEFAULTS and call_site.opaque_kwargs:
            self._merged.setdefault(call_site.opaque_kwargs[-1], {})[name] = value
        elif given is None:
            self.launch.add_argument(call_site.call, name, value)
        elif given in ast.walk(call_site.call) or not is_written(given):
            self.launch.replace(given, value)
        else:
            starred = next(
                keyword.value
                for keyword in call_site.call.keywords
                if not keyword.arg and name in call_site.entries(keyword.value)
            )
            self._merged.setdefault(starred, {})[name] = value

    def regrid(self, sizes: dict[int, str]) -> None:
        """Gives these axes of the grid new sizes. The other axes keep theirs."""
        old = self._call_site.grid_sizes
        listed = ", ".join(sizes.get(axis) or old[axis] for axis in range(max(len(old), max(sizes) + 1)))
        if len(old) == 1 and max(sizes) == 0:
            listed += ","
        meta = self._call_site.grid_parameter
        self.launch.replace(self._call_site.subscript, f"lambda {meta}: ({listed})" if meta else f"({listed})")
        if self.launch is self.call_site:
            self._remove_old_grid(loads(expression(f"({', '.join([*old, listed])})")))

    def _remove_old_grid(self, still_read: set[str]) -> None:
        """Removes the variable that held the grid, if only this launch read it."""
        call_site, grid = self._call_site, self._call_site.subscript
        match isinstance(grid, ast.Name) and call_site.definition(grid.id):
            case ast.Assign([ast.Name(name)], ast.Tuple() | ast.Lambda()) as statement:
                uses = [node for node in ast.walk(call_site.function) if isinstance(node, ast.Name) and node.id == name]
                if len(uses) == 2 and name not in still_read:
                    self.call_site.remove(statement)

    def import_torch(self) -> None:
        if not self._imports_torch:
            self._imports_torch = True
            import_torch(self._call_site.code[self._call_site.file], self.call_site)

    def define(self, function: str) -> None:
        """Adds a helper function before the kernel."""
        self._files[self._symbol.file].define(function, self._call_site.kernel.node, before=True)

    def finish(self, device: Device) -> Sources:
        """The new content of each file that the edits change."""
        call_site = self._call_site
        self.overrides.finish()
        for starred, entries in self._merged.items():
            self.launch.replace(starred, merged(self.call_site.operand(starred), entries))
        if self._copy and self.kernel:
            self._launch_the_copy()
        for statement in self.fallback:
            if statement is not self.statement:
                self.call_site.remove(statement)
        if self.launch is not self.call_site:
            self.call_site.branch(self.statement, self._test, self.launch, self.fallback)
        if NOT_COMPILING in self.guard.conditions:
            self.import_torch()
        if gpu_test(device) in self.guard.conditions:
            define_gpu_test(call_site.code[call_site.file], self.call_site, call_site.call.lineno, device)
            self.import_torch()
        edited = {file: edits.apply() for file, edits in self._files.items() if edits}
        if call_site.may_run_others and call_site.file in edited:
            self._require_a_late_test(edited[call_site.file])
        return {file: content for file, content in edited.items() if content != call_site.code.content(file)}

    def _require_a_late_test(self, content: bytes) -> None:
        """Declines the patch if its guard asks which kernel is launched before that has been chosen."""
        call_site = self._call_site
        nodes = list(walk(parse(content).symbols[call_site.code[call_site.file].symbol_at(call_site.call.lineno)]))
        asked = [
            node.lineno for node in nodes if isinstance(node, ast.Compare) and ast.unparse(node) == call_site.identity
        ]
        chosen = [
            node.lineno for node in nodes if isinstance(node, ast.Name) and stores(node) & loads(call_site.launched)
        ]
        if asked and min(asked) <= max(chosen, default=0):
            raise DeclinedError("the kernel is chosen after the change would begin")

    def _launch_the_copy(self) -> None:
        call_site, node = self._call_site, self._call_site.kernel.node
        source = call_site.code[self._symbol.file]
        # Under an `if` or a `try`, another file could not count on the copy being there.
        is_in_reach = node in source.tree.body or call_site.file == self._symbol.file
        wrappers = source.wrappers.get(node, [])
        if not (is_in_reach and source.symbols.get(self._symbol.name) == (whole := [node, *wrappers])):
            raise DeclinedError("the kernel is not defined once, at the top of its file")
        self.kernel.rename(node, self._copy)
        wrapped = (ast.unparse(substituted(wrapper, {self._symbol.name: self._copy})) for wrapper in wrappers)
        for part in (self.kernel.edited(node), *wrapped):
            self._files[self._symbol.file].define(part, whole[-1])
        launched = call_site.launched
        if isinstance(launched, ast.Call) and last_name(launched) in ("wrap_triton", "capture_triton"):
            launched = next(iter(launched.args), launched)
        match launched:
            case ast.Attribute(owner, self._symbol.name) as named:
                self.launch.replace(named, f"{self.call_site.text(owner)}.{self._copy}")
            case _ if last_name(launched) == self._symbol.name or call_site.identity:
                self.launch.replace(launched, self._copy)
                self._import_the_copy()
            case _:
                raise DeclinedError("the kernel is launched under another name")

    def _import_the_copy(self) -> None:
        if self._call_site.file == self._symbol.file:
            return
        match self._call_site.code[self._call_site.file].symbols.get(self._symbol.name):
            case [ast.ImportFrom(module, _, level) as statement]:
                self.call_site.insert_after(statement, f"from {'.' * level}{module or ''} import {self._copy}")
            case _:
                raise DeclinedError("the kernel's import is not at the top of the file")
