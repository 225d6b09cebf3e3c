"""Writes new values for places, under a guard that is stated once in each function."""

import ast
import dataclasses
from collections import defaultdict
from typing import Literal

from kernelhone.errors import DeclinedError, require
from kernelhone.evidence import Device
from kernelhone.kernels.constants.config_lists import own_list
from kernelhone.kernels.constants.places import (
    OPTIONS,
    Autotuner,
    Bypass,
    ConfigEntry,
    Expression,
    Keyword,
    Place,
    Variable,
    earliest,
    is_settled,
)
from kernelhone.kernels.launch.gpu_test import define_gpu_test, gpu_test, import_torch
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.overrides import TRITON_DEFAULTS, merged
from kernelhone.kernels.launch.patch_builder import NOT_COMPILING
from kernelhone.kernels.source.ast_builders import fresh, names_in
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import Function, SourceFile, calls
from kernelhone.ledger import Sources
from kernelhone.sandbox.protocol import AutotuneConfig

Values = dict[Place, int]
Purpose = Literal["sample", "variant", "patch"]
_LONGEST_INLINE_GUARD = 40


def _new_value(place: Place, value: int, old: str, is_computed: bool) -> str:
    """A computed size follows the call's sizes, and goes on doing so on the far side of the new value."""
    if not is_computed or any(option in place.name.lower() for option in OPTIONS):
        return str(value)
    return f"{'max' if value > place.value else 'min'}({old}, {value})"


def _only_reads(function: Function, dictionary: str) -> bool:
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name), "update") if (
                name == dictionary
            ):
                return False
    return True


def _with_dictionaries_joined(values: Values) -> Values:
    """Moves a launch's keyword into the `**dictionary` that it unpacks, if that is being changed anyway."""
    entries = {place.dictionary: place for place in values if isinstance(place, Variable)}
    joined: Values = {}
    for place, value in values.items():
        unpacked = (
            [keyword.value for keyword in place.call.keywords if not keyword.arg] if isinstance(place, Keyword) else []
        )
        entry = entries.get(ast.unparse(unpacked[-1])) if unpacked else None
        # Code in between may set that entry again.
        if entry and not (entry.anchor and _only_reads(entry.anchor.function, entry.dictionary)):
            entry = None
        joined[dataclasses.replace(entry, name=place.name, value=place.value) if entry else place] = value
    return joined


class _FunctionWriter:
    """Writes the changes to one function."""

    def __init__(self, source: SourceFile, edits: Edits, function: Function, values: Values) -> None:
        self._source, self._edits, self._function, self._values = source, edits, function, values
        self._taken = {*names_in(function), *source.symbols}
        self._test = ""
        self._variables = defaultdict[ast.stmt, list[Variable]](list)
        self._calls = defaultdict[ast.Call, list[Keyword | Bypass]](list)
        self._expressions = [place for place in values if isinstance(place, Expression)]
        self._first = earliest(function.body, [place.anchor.statement for place in values if place.anchor])
        values = self._values = _with_dictionaries_joined(values)
        for place in values:
            if isinstance(place, Variable) and place.anchor:
                # Variables that have their values by then are set in one branch.
                is_ready = is_settled(function, place.dictionary or place.name, self._first)
                is_beside = place.anchor.statement.col_offset == self._first.col_offset
                self._variables[self._first if is_ready and is_beside else place.anchor.statement].append(place)
            elif isinstance(place, Keyword | Bypass):
                self._calls[place.call].append(place)

    def write(self, guard: Guard, comment: str) -> None:
        self._test = str(guard)
        inline_uses = len(self._expressions) + sum(map(len, self._calls.values()))
        is_one_branch = len(self._variables) == 1 and not inline_uses
        is_short = inline_uses == 1 and not self._variables and len(self._test) <= _LONGEST_INLINE_GUARD
        if guard and not (is_one_branch or is_short):
            self._test = self._new_name("is_tuned")
            self._edits.insert_before(self._first, f"{comment}{self._test} = {guard}")
        for statement, variables in self._variables.items():
            self._assign(statement, variables, comment if is_one_branch else "")
        for place in self._expressions:
            self._replace(place)
        for call, places in self._calls.items():
            self._pass(call, places)

    def _new_name(self, wanted: str) -> str:
        self._taken.add(name := fresh(wanted, self._taken))
        return name

    def _choose(self, new: str, old: str) -> str:
        return f"{new} if {self._test} else {old}" if self._test else new

    def _assign(self, statement: ast.stmt, variables: list[Variable], comment: str) -> None:
        lines, entries = [], defaultdict[str, dict[str, str]](dict)
        for place in variables:
            new = _new_value(place, self._values[place], place.name, place.is_computed)
            if place.dictionary:
                entries[place.dictionary][place.name] = new
            elif place.literal and not self._test:
                self._edits.replace(place.literal, new)
            else:
                lines.append(f"{place.name} = {new}")
        # The dictionary may be shared, as an entry of a table is, so it is copied.
        lines += [f"{dictionary} = {merged(dictionary, changed)}" for dictionary, changed in entries.items()]
        if self._test:
            lines = [f"{comment}if {self._test}:", *(f"    {line}" for line in lines)]
        if lines:
            self._edits.insert_before(statement, "\n".join(lines))

    def _replace(self, place: Expression) -> None:
        assert place.anchor
        old = self._edits.operand(place.nodes[0])
        code = self._choose(_new_value(place, self._values[place], old, bool(calls(place.nodes[0]))), old)
        is_compared = any(
            isinstance(node, ast.Compare) and place.nodes[0] in node.comparators for node in ast.walk(self._function)
        )
        is_inside_another = is_compared or isinstance(place.nodes[0], ast.Name)
        if not code.isdigit() and (len(place.nodes) > 1 or is_inside_another):
            variable = self._new_name(place.name.lower().lstrip("_"))
            self._edits.insert_before(place.anchor.statement, f"{variable} = {code}")
            code = variable
        for node in place.nodes:
            self._edits.replace(node, code)

    def _pass(self, call: ast.Call, places: list[Keyword | Bypass]) -> None:
        entries = {place.name: str(self._values[place]) for place in places}
        unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
        if isinstance(first := places[0], Bypass) and first.anchor:
            tuner, direct = self._edits.text(first.tuner), Edits(self._source)
            direct.replace(first.tuner, f"{tuner}.fn")
            direct.add_argument(call, None, merged(f"{tuner}.configs[0].all_kwargs()", entries))
            self._edits.branch(first.anchor.statement, self._test, direct)
        elif unpacked:
            # No call takes an argument twice, and the dictionary may hold this one.
            old = self._edits.operand(unpacked[-1])
            code = self._choose(merged(old, entries), old)
            self._edits.replace(unpacked[-1], f"({code})" if self._test else code)
        else:
            for place in places:
                self._edits.add_argument(call, place.name, self._choose(entries[place.name], str(place.value)))


def _config_code(source: SourceFile, config: AutotuneConfig) -> str:
    if not (constructor := next((name for name in ("triton", "Config") if name in source.imports), "")):
        raise DeclinedError("the file imports neither `triton` nor `Config`")
    require(not config.pre_hook or config.pre_hook in source.symbols, "the configuration's hook has no name here")
    options = {
        name: value for name, value in config.options.items() if name == "num_warps" or value != TRITON_DEFAULTS[name]
    }
    arguments = [repr(config.values), *(f"{name}={value}" for name, value in options.items())]
    if config.pre_hook:
        arguments.append(f"pre_hook={config.pre_hook}")
    return f"{'triton.Config' if constructor == 'triton' else constructor}({', '.join(arguments)})"


def _configure(
    code: Codebase, file: str, edits: Edits, autotuner: Autotuner, entries: dict[str, int], purpose: Purpose
) -> None:
    source, chosen, listed = code[file], autotuner.chosen, autotuner.written
    if purpose == "patch":
        listed = own_list(code, file, listed) or listed
    config = AutotuneConfig(
        values={name: entries.get(name, value) for name, value in chosen.values.items()},
        options={name: entries.get(name, value) for name, value in chosen.options.items()},
        pre_hook=chosen.pre_hook,
    )
    if purpose == "sample":
        edits.replace(listed, f"[{_config_code(source, config)}]")
    elif config in autotuner.configs:
        return
    elif isinstance(listed, ast.List):
        edits.add_element(listed, _config_code(source, config))
    elif isinstance(listed, ast.ListComp):
        edits.replace(listed, f"{edits.text(listed)} + [{_config_code(source, config)}]")
    else:
        edits.replace(listed, f"[*{edits.operand(listed)}, {_config_code(source, config)}]")


def written(code: Codebase, values: Values, guard: Guard, device: Device | None, purpose: Purpose) -> Sources:
    """The files with those values, where the guard holds on a GPU like `device`.

    In a sample an autotuner has only the one configuration, so that it need not time all the others again. A variant
    gets the new one in its decorator, since a warm worker runs only the definitions that differ.
    """
    files = {file: Edits(code[file]) for file in {place.file for place in values}}
    functions = defaultdict[tuple[str, Function], Values](dict)
    autotuners = defaultdict[tuple[str, Autotuner], dict[str, int]](dict)
    for place, value in values.items():
        if isinstance(place, ConfigEntry):
            autotuners[place.file, place.autotuner][place.name] = value
        elif value != place.value and place.anchor:
            functions[place.file, place.anchor.function][place] = value
        elif value != place.value and isinstance(place, Expression):
            files[place.file].replace(place.nodes[0], str(value))
    for (file, autotuner), entries in autotuners.items():
        _configure(code, file, files[file], autotuner, entries, purpose)
    tested = device if device and device.generation else None
    needs_torch = dict[str, int]()
    for (file, function), changed in functions.items():
        conditions = [condition for place in changed if place.anchor for condition in place.anchor.conditions]
        if tested:
            conditions.append(gpu_test(tested))
        whole = Guard(guard.bounds, tuple(dict.fromkeys(conditions)))
        comment = f"# Tuned on an {tested.name}.\n" if tested else ""
        _FunctionWriter(code[file], files[file], function, changed).write(whole, comment)
        if tested or NOT_COMPILING in conditions:
            needs_torch[file] = min(function.lineno, needs_torch.get(file, function.lineno))
    for file, line in needs_torch.items():
        import_torch(code[file], files[file])
        if tested:
            define_gpu_test(code[file], files[file], line, tested)
    return {file: edits.apply() for file, edits in files.items() if edits}
