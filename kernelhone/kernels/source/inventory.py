"""Finds every Triton kernel of a repository by reading its source."""

import ast
import os
import re
from pathlib import Path

from kernelhone import limits
from kernelhone.batches import ListedKernel, LostItem
from kernelhone.kernels.source.module import adopt_wrappers, all_statements
from kernelhone.sandbox.repo.key_files import is_environment
from kernelhone.sandbox.repo.snapshot import LEFT_OUT, ignored_paths

_JIT = re.compile(rb"\bjit\b")


def python_files(repo: Path) -> list[str]:
    """The repository's Python files, with those of its submodules and without those that git ignores."""
    ignored = ignored_paths(repo)
    found = []
    for parent, folders, files in os.walk(repo):
        kept = (Path(parent, name) for name in folders if name not in LEFT_OUT)
        folders[:] = [folder.name for folder in kept if folder not in ignored and not is_environment(folder)]
        paths = (Path(parent, name) for name in files if name.endswith(".py"))
        found += [path.relative_to(repo).as_posix() for path in paths if not (path in ignored or path.is_symlink())]
    return sorted(found)


def take_inventory(repo: Path) -> tuple[list[ListedKernel], list[LostItem]]:
    """The repository's kernels, and the files that could not be read."""
    kernels, faults = [], []
    for file in python_files(repo):
        try:
            if not (repo / file).is_file():
                raise ValueError("it is not a file")
            if not _JIT.search(content := limits.read_bytes(repo / file, limits.MAX_SOURCE_BYTES)):
                limits.parse_statements(content)
                continue
            tree = limits.parse_python(content)
            kernels += [ListedKernel(name=kernel.name, file=file, line=kernel.lineno) for kernel in _kernels(tree)]
        except SyntaxError as error:
            faults.append(LostItem(item=file, why=f"it does not parse: {error.msg}, at line {error.lineno or 1}"))
        except (OSError, ValueError) as error:
            faults.append(LostItem(item=file, why=f"it cannot be read: {getattr(error, 'strerror', error)}"))
    return kernels, faults


def _kernels(tree: ast.Module) -> list[ast.FunctionDef]:
    """The file's Triton kernels.

    Numba and JAX have a `jit` too, so where `jit` does not come straight from Triton, a function counts only if it asks
    for its `program_id`.
    """
    adopt_wrappers(tree)
    statements = list(all_statements(tree))
    origins: dict[str, str] = {}
    for node in statements:
        if isinstance(node, ast.Import):
            origins |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def dotted_path(node: ast.expr) -> list[str]:
        first, *rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).split(".")
        return [*origins.get(first, first).split("."), *rest]

    def is_triton(function: ast.FunctionDef) -> bool:
        jits = [path for path in map(dotted_path, function.decorator_list) if path[-1] == "jit"]
        if not jits or any("triton" in path for path in jits):
            return bool(jits)
        return any(isinstance(node, ast.Attribute) and node.attr == "program_id" for node in ast.walk(function))

    return [statement for statement in statements if isinstance(statement, ast.FunctionDef) and is_triton(statement)]
