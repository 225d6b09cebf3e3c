"""Chooses the files of a working tree that `verify --against` judges."""

from collections.abc import Callable
from pathlib import Path

from kernelhone.evidence import Profile
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.imports import reachable
from kernelhone.ledger import Sources


def without_bystanders(files: list[str], old: Sources, base: Path, log: Callable[[str], None]) -> list[str]:
    """Leaves out the new files that the edits do not bring in. The baseline may need one, such as a generated file."""
    if not (new := set(files) - old.keys()):
        return files
    edited = [file for file in files if file in old and file.endswith(".py")]
    now, before = Codebase(base), Codebase(base, old)
    brought_in = reachable(edited, lambda file: now.imported(file) & new)
    brought_in -= reachable(edited, lambda file: before.imported(file) & new)
    for file in sorted(new - brought_in):
        log(f"not judged: {file}, which is new, and which no edit brings in")
    return [file for file in files if file in old or file in brought_in]


def loaded(changed: Sources, base: Path, profile: Profile, log: Callable[[str], None]) -> Sources:
    """Those of the changed files that the workload loads. If it loads none, the judge says so."""
    before, after, modules = Codebase(base), Codebase(base, changed), profile.interpreter.modules

    def imports_of(file: str) -> set[str]:
        """A file that the baseline ran has shown which of its old imports it makes."""
        if file not in modules:
            return after.imported(file) if file in changed or changed.keys() - modules.keys() else set()
        return after.imported(file) - (before.imported(file) - changed.keys()) if file in changed else set()

    found = reachable(modules, imports_of)
    for file in sorted(changed.keys() - found) if changed.keys() & found else ():
        log(f"not judged: {file}, which the workload never loads")
    return {file: content for file, content in changed.items() if file in found} or changed
