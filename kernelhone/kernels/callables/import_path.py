"""Where the caller's Python finds the modules that a callable needs."""

import ast
import contextlib
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path

from kernelhone.kernels.source.module import is_kernel, is_launch


def _is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)


def additions(repo: Path, cwd: Path) -> list[str]:
    """`sys.path` with "..." for Python's own entries, and with those in the repository relative to `cwd`."""
    entries = []
    for path in (Path(entry).resolve() for entry in sys.path):
        if _is_installed(path):
            entries.append("...")
        elif path.exists():
            entries.append(os.path.relpath(path, cwd) if path.is_relative_to(repo) else str(path))
    return list(dict.fromkeys([*entries, "..."]))


def _lies_in(repo: Path, module: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module.partition(".")[0]):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations
            paths = [Path(place).resolve() for place in places or () if place]
            return any(path.is_relative_to(repo) and not _is_installed(path) for path in paths)
    return False


def only_wraps(repo: Path, source: str, saved_modules: set[str]) -> bool:
    """Whether the caller's definitions use the repository's code, and neither define nor launch a kernel."""
    modules = set(saved_modules)
    for node in ast.walk(ast.parse(source)):
        if is_kernel(node) or is_launch(node):
            return False
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
    return any(_lies_in(repo, module) for module in modules)
