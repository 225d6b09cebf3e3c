"""Loads a site's module in a worker. A script runs only as far as the site needs, since the rest is the workload."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import os
import sys
import types
from pathlib import PurePath
from typing import Any

from . import job

SCRIPT = "__kernelhone_script__"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_scripts: dict[str, types.ModuleType] = {}
loading_script = False


class WorkloadReachedError(BaseException):
    """Raised by the launch hook while a script loads. It is no `Exception`, so that the script cannot catch it."""


def _import_outer_package(file: str, name: str) -> None:
    """A package may give one inside it a name of its own, through `sys.modules`. That name needs the outer package."""
    initializers = (str(folder / "__init__.py") for folder in reversed(PurePath(file).parents))
    outer = next(filter(None, map(job.JOB["modules"].get, initializers)), None)
    if outer and name not in sys.modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(outer)


def module_for(file: str) -> types.ModuleType:
    name = job.JOB["modules"].get(file, "__main__")
    if name != "__main__" and file not in _scripts:
        try:
            _import_outer_package(file, name)
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            # pytest and `spec_from_file_location` make up names that no import finds.
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    if file not in _scripts:
        _scripts[file] = _load_script(file)
    return _scripts[file]


def module_named(name: str) -> types.ModuleType:
    name = "__main__" if name == "__mp_main__" else name
    file = next((file for file, known in job.JOB["modules"].items() if known == name), None)
    return module_for(file) if file else importlib.import_module(name)


def find(module: types.ModuleType, qualified_name: str) -> Any:
    value: Any = module
    for name in qualified_name.split("."):
        value = inspect.getattr_static(value, name)
    return value


def source_files() -> dict[str, str]:
    """The path that each of the repository's loaded files came from."""
    modules = {file: sys.modules[name] for file, name in job.loaded_modules().items() if name != "__main__"}
    return {file: str(module.__file__) for file, module in (modules | _scripts).items()}


def _load_script(file: str) -> types.ModuleType:
    global loading_script
    module = sys.modules[f"{SCRIPT}{len(_scripts)}"] = types.ModuleType(f"{SCRIPT}{len(_scripts)}")
    module.__file__ = path = os.path.join(job.ROOTS[0], file)
    module.__package__ = job.JOB["main_package"]
    with open(path, "rb") as stream:
        statements = ast.parse(stream.read(), path).body
    wanted = {root["name"].partition(".")[0] for root in job.JOB["roots"] if root["file"] == file}
    needed = _needed(statements, wanted)
    futures = [
        statement
        for statement in statements
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
    ]
    loading_script = True
    try:
        for statement in statements:
            if statement in needed or isinstance(statement, _DEFINITIONS):
                try:
                    exec(compile(ast.Module([*futures, statement], []), path, "exec", dont_inherit=True), vars(module))
                except (Exception, SystemExit, WorkloadReachedError):
                    if statement in needed and isinstance(statement, _DEFINITIONS):
                        raise
    finally:
        loading_script = False
    return module


def _needed(statements: list[ast.stmt], wanted: set[str]) -> list[ast.stmt]:
    """The statements that define or prepare a wanted name, and the statements that those need in turn."""
    # Any class may be met among the captured arguments, and these two modules steer imports.
    wanted = (
        wanted | {"sys", "os"} | {statement.name for statement in statements if isinstance(statement, ast.ClassDef)}
    )
    needed: list[ast.stmt] = []
    while more := [statement for statement in statements if statement not in needed and _prepared(statement) & wanted]:
        needed += more
        wanted |= {node.id for statement in more for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return needed


def _prepared(node: ast.AST) -> set[str]:
    """The names that a statement binds, or whose objects it may change."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Expr):
        # A method call such as `parser.add_argument(...)` prepares its object.
        is_method_call = isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute)
        return _root_name(node.value) if is_method_call else set()
    if isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, (ast.Tuple, ast.List)):
        return _root_name(node)
    if isinstance(node, (ast.While, ast.comprehension)):
        return set()
    if isinstance(node, ast.For):
        return _prepared(
            ast.Module([statement for statement in node.body if isinstance(statement, (ast.Expr, ast.Assign))], [])
        )
    return set().union(*map(_prepared, ast.iter_child_nodes(node)))


def _root_name(node: ast.AST) -> set[str]:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call, ast.Starred)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()
