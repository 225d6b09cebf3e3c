"""Writes what a notebook or a running script has defined as a module that another process can import."""

import ast
import importlib
import inspect
import linecache
import pickle
import symtable
import sys
from types import ModuleType
from typing import Any

from kernelhone.errors import InputError

_MAX_CONSTANT_BYTES = 4096


def _code_files(value: Any) -> list[str]:
    """The cells or files that hold the code of a function, of a kernel, or of the methods of a class."""
    if inspect.isclass(value):
        members = vars(value).values() if value.__module__ == "__main__" else []
        return [file for member in members if not inspect.isclass(member) for file in _code_files(member)]
    # Triton's decorators keep what they wrap in `fn`.
    while (inner := getattr(value, "__dict__", {}).get("fn") or getattr(value, "__wrapped__", None)) is not None:
        value = inner
    return [value.__code__.co_filename] if inspect.isfunction(value) and value.__module__ == "__main__" else []


def _own_files() -> list[str]:
    """The running script, or the notebook's cells with the newest first. A cell has no time of modification."""
    if script := getattr(sys.modules["__main__"], "__file__", None):
        return [script]
    return [file for file, entry in reversed(linecache.cache.items()) if entry[1:2] == (None,)]


def _definition(name: str, value: Any) -> tuple[ast.stmt, str] | None:
    files = _code_files(value)
    if inspect.isclass(value) and value.__module__ == "__main__":
        # A class without methods has no code that would name its file or cell.
        files += [file for file in _own_files() if f"class {name}" in "".join(linecache.getlines(file))]
    for file in files:
        lines = linecache.getlines(file)
        for node in reversed(ast.parse("".join(lines)).body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                first = min(part.lineno for part in [node, *node.decorator_list])
                return node, "".join(lines[first - 1 : node.end_lineno]).rstrip()
    return None


def _binding(name: str, value: Any) -> str:
    """A statement that gives a name its present value, for anything that is not defined in `__main__`."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
    module, original = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if module and module != "__main__" and getattr(importlib.import_module(module), original, None) is value:
        return f"from {module} import {original}" + ("" if original == name else f" as {name}")
    if value is None or type(value) in (bool, int, str):
        return f"{name} = {value!r}"
    try:
        saved = pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        saved = b""
    if not saved or len(saved) > _MAX_CONSTANT_BYTES or b"__main__" in saved:
        raise InputError(
            f"the callable needs `{name}`, which cannot be written into a module",
            "Pass it as an input, or define it in a file and import it.",
        )
    return f"{name} = __import__('pickle').loads({saved!r})"


def _global_names(node: ast.stmt, source: str) -> list[str]:
    """The names that a definition reads from its module, in the order of their first use."""
    tables, names = [symtable.symtable(source, "<definition>", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return list(dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names))


def module_of(names: list[str]) -> str:
    """The source of those names of `__main__`, after that of everything that they use."""
    namespace = vars(sys.modules["__main__"])
    bindings: list[str] = []
    definitions: list[str] = []
    seen: set[str] = set()

    def add(name: str) -> None:
        if name in seen or name not in namespace:
            return
        seen.add(name)
        value = namespace[name]
        if found := _definition(name, value):
            for used in _global_names(*found):
                add(used)
            definitions.append(found[1])
        elif inspect.ismethod(value) and inspect.isclass(value.__self__) and value.__self__.__name__ in namespace:
            add(owner := value.__self__.__name__)
            definitions.append(f"{name} = {owner}.{value.__name__}")
        else:
            bindings.append(_binding(name, value))

    for name in names:
        add(name)
    bindings.sort(key=lambda line: not line.startswith(("import ", "from ")))
    return "\n\n\n".join(filter(None, ["\n".join(bindings), *definitions])) + "\n"
