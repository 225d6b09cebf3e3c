"""Finds workloads for a repository whose settings name none: its training, example and benchmark scripts, and tests."""

import ast
import json
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelhone.batches import ListedKernel
from kernelhone.errors import InputError
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.imports import reachable
from kernelhone.kernels.source.inventory import python_files
from kernelhone.kernels.source.module import MODULE, SourceFile, calls, loads
from kernelhone.limits import MAX_SOURCE_BYTES
from kernelhone.publish.templates import render
from kernelhone.sandbox.repo.against import is_test_file
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.settings import MAX_WORKLOADS, Workload

_BENCHMARK = re.compile(r"bench|(^|[/_])perf(ormance)?[/_.]", re.IGNORECASE)
_TRAINING = re.compile(r"(^|[/_-])((pre)?train(ing|er)?|fine_?tun(e|ing)|sft)[/_.-]", re.IGNORECASE)
_EXAMPLE = re.compile(r"(^|[/_-])(example|demo|tutorial|sample|recipe)s?[/_.-]", re.IGNORECASE)
_MAIN_BLOCK = re.compile(rb"if\b.*\b__name__\b|__main__")

Kind = Literal["training", "example", "benchmark", "test"]
HEADINGS: dict[Kind, str] = {
    "training": "Training scripts",
    "example": "Examples",
    "benchmark": "Benchmarks",
    "test": "Test files",
}


@dataclass(frozen=True)
class Found:
    workload: Workload
    kind: Kind
    # The arguments that the user must add before it can run.
    needs: list[str]


def python() -> str:
    """The workloads' Python, by its short name where that is the same one."""
    found = shutil.which("python")
    return "python" if found and Path(found).parent == Path(workload_python()).parent else workload_python()


def _importers(code: Codebase, files: list[str]) -> dict[str, set[str]]:
    importers = defaultdict(set)
    for file in files:
        for imported in code.imported(file) - {file}:
            importers[imported].add(file)
    return importers


def _kind(code: Codebase, file: str, is_imported: bool) -> Kind | None:
    if is_test_file(file):
        return None if file.endswith("conftest.py") else "test"
    # Most files of a large repository are a library's, and analysing them all takes minutes.
    if is_imported and not (_BENCHMARK.search(file) or _MAIN_BLOCK.search(code.content(file))):
        return None
    source = code[file]
    statements = source.symbols.get(MODULE, [])
    if not any(isinstance(statement, ast.If | ast.Expr | ast.For | ast.While | ast.With) for statement in statements):
        return None
    if _BENCHMARK.search(file):
        return "benchmark"
    # A library's module may run a statement too, such as one that sets up logging.
    has_main_block = any(isinstance(node, ast.If) and "__name__" in loads(node.test) for node in statements)
    if (is_imported or file.endswith("__init__.py")) and not has_main_block:
        return None
    if calls(source.tree, "do_bench", "do_bench_cudagraph", "perf_report"):
        return "benchmark"
    if _TRAINING.search(file) or calls(source.tree, "zero_grad", "Trainer", "SFTTrainer"):
        return "training"
    return "example" if _EXAMPLE.search(file) else None


def _required_arguments(source: SourceFile) -> list[str]:
    """The arguments without which the script's `argparse` would stop it."""
    required = []
    for call in calls(source.tree, "add_argument"):
        names = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
        options = {option.arg: getattr(option.value, "value", None) for option in call.keywords}
        is_positional = bool(names) and not names[0].startswith("-")
        may_be_absent = "nargs" in options and options["nargs"] != "+" and not isinstance(options["nargs"], int)
        if options.get("required") is True or (is_positional and not may_be_absent):
            required += names[-1:]
    return required


def _found(file: str, source: SourceFile, kind: Kind) -> Found:
    words = [python()]
    if kind == "test":
        words += ["-m", "pytest", "-q"]
    elif calls(source.tree, "init_process_group"):
        words += ["-m", "torch.distributed.run", "--standalone"]
    command = shlex.join([*words, f"./{file}" if file.startswith("-") else file])
    needs = [] if kind == "test" else _required_arguments(source)
    return Found(Workload(name=file, command=command, tests=kind == "test"), kind, needs)


def find(repo: Path, kernels: list[ListedKernel]) -> list[Found]:
    """Makes a workload of each file, so that a broken one costs no other, and a trial runs only what it must."""
    files = [file for file in python_files(repo) if (repo / file).is_file()]
    files = [file for file in files if (repo / file).stat().st_size <= MAX_SOURCE_BYTES]
    code = Codebase(repo)
    code.files = set(files)
    importers = _importers(code, files)
    found = [
        _found(file, code[file], kind)
        for file in sorted(reachable({kernel.file for kernel in kernels}, importers.__getitem__))
        if (kind := _kind(code, file, bool(importers[file])))
    ]
    if len(found) > MAX_WORKLOADS:
        raise InputError(
            f"{len(found)} test files and scripts use the kernels, and a batch takes {MAX_WORKLOADS} workloads",
            "Name those that matter under `workloads` in kernelhone.toml.",
        )
    return sorted(found, key=lambda one: list(HEADINGS).index(one.kind))


def discover(repo: Path, kernels: list[ListedKernel]) -> list[Workload]:
    """The workloads that a batch runs unasked. A training or example script may download, upload or log elsewhere."""
    return [one.workload for one in find(repo, kernels) if one.kind in ("benchmark", "test")]


def draft(workloads: list[Workload], formatter: str, table: str = "", unready: Sequence[Found] = ()) -> str:
    """The settings for these workloads, as TOML, with the `unready` ones as comments.

    `table` is the prefix of their keys in a shared file.
    """

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    values = {"workloads": workloads, "unready": unready, "formatter": formatter, "table": table}
    return render("settings.toml.j2", quoted=quoted, **values) + "\n"
