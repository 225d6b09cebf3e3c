"""Finds workloads for a repository whose settings name none: its test files and benchmark scripts."""

import ast
import json
import re
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

from kernelhone.batches import ListedKernel
from kernelhone.errors import InputError
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.inventory import python_files
from kernelhone.kernels.source.module import MODULE
from kernelhone.limits import MAX_SOURCE_BYTES
from kernelhone.publish.templates import render
from kernelhone.sandbox.repo.against import is_test_file
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.settings import MAX_WORKLOADS, Workload

_BENCHMARK = re.compile(r"bench|(^|[/_])perf(ormance)?[/_.]", re.IGNORECASE)


def python() -> str:
    """The workloads' Python, by its short name where that is the same one."""
    found = shutil.which("python")
    return "python" if found and Path(found).parent == Path(workload_python()).parent else workload_python()


def _importers(code: Codebase, files: list[str], targets: set[str]) -> set[str]:
    """The files that are among the targets, or import one directly or indirectly."""
    importers = defaultdict(set)
    for file in files:
        for imported in code.imported(file):
            importers[imported].add(file)
    found, pending = set(targets), list(targets)
    while pending:
        pending += (fresh := importers[pending.pop()] - found)
        found |= fresh
    return found


def _is_script(code: Codebase, file: str) -> bool:
    return any(
        isinstance(statement, ast.If | ast.Expr | ast.For | ast.With)
        for statement in code[file].symbols.get(MODULE, [])
    )


def discover(repo: Path, kernels: list[ListedKernel]) -> list[Workload]:
    """Makes a workload of each file, so that a broken one costs no other, and a trial runs only what it must."""
    files = [file for file in python_files(repo) if (repo / file).is_file()]
    files = [file for file in files if (repo / file).stat().st_size <= MAX_SOURCE_BYTES]
    code, found = Codebase(repo), []
    code.files = set(files)
    for file in sorted(_importers(code, files, {kernel.file for kernel in kernels})):
        path = f"./{file}" if file.startswith("-") else file
        if is_test_file(file) and not file.endswith("conftest.py"):
            found.append(Workload(name=file, command=shlex.join([python(), "-m", "pytest", "-q", path]), tests=True))
        elif _BENCHMARK.search(file) and _is_script(code, file):
            found.append(Workload(name=file, command=shlex.join([python(), path])))
    if len(found) > MAX_WORKLOADS:
        raise InputError(
            f"{len(found)} test files and benchmarks use the kernels, and a batch takes {MAX_WORKLOADS} workloads",
            "Name those that matter under `workloads` in kernelhone.toml.",
        )
    return sorted(found, key=lambda workload: workload.tests)


def draft(workloads: list[Workload], formatter: str, table: str = "") -> str:
    """The settings for these workloads, as TOML. `table` is the prefix of their keys in a shared file."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    return render("settings.toml.j2", workloads=workloads, formatter=formatter, table=table, quoted=quoted) + "\n"
