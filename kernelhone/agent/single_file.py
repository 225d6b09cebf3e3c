"""One file in place of a repository and a command: a script, or a KernelBench problem."""

import contextlib
import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from kernelhone import atomic, limits, redaction
from kernelhone.batches import BatchStore
from kernelhone.errors import InputError
from kernelhone.kernels import kernelbench
from kernelhone.kernels.scratch.scratch_repo import init_repo
from kernelhone.ledger import FOLDER, Ledger, Run, Sources, make_folder
from kernelhone.publish.package_steps import package_steps
from kernelhone.sandbox.repo import checkout
from kernelhone.sandbox.repo.pythons import workload_python


@dataclass
class RunLocation:
    """Where a command runs. If `single_file` is set, it runs in a scratch repository and the result goes there."""

    folder: Path
    command: list[str]
    single_file: Path | None = None
    is_problem: bool = False


def root(folder: Path) -> Path:
    """The repository around a folder, or the folder itself if there is none."""
    with contextlib.suppress(InputError):
        return checkout.find_repo(folder)
    return folder


def locate(folder: Path, command: list[str]) -> RunLocation:
    """Decides where a command runs. A problem, or a script outside any repository, gets a scratch repository."""
    redaction.remember_commands(command)
    if len(command) != 1 or not command[0].endswith(".py") or not folder.is_dir():
        return RunLocation(folder, command)
    try:
        content = limits.read_bytes(file := (folder / command[0]).resolve(), limits.MAX_SOURCE_BYTES)
    except limits.LimitError as error:
        raise InputError(f"cannot read {command[0]}: {error}") from None
    except OSError as error:
        if shutil.which(command[0]):
            return RunLocation(folder, command)
        raise InputError(f"cannot read {command[0]}: {error.strerror}") from None
    if kernelbench.is_problem(content, command[0]):
        scratch = scratch_for(folder, file, kernelbench.repository(content))
        result = file.with_name(f"{file.stem}_new.py")
        return RunLocation(scratch, [workload_python(), kernelbench.DRIVER], result, is_problem=True)
    runs_itself = os.sep in command[0] and content.startswith(b"#!") and os.access(file, os.X_OK)
    with contextlib.suppress(InputError):
        if file.is_relative_to(checkout.find_repo(folder)):
            return RunLocation(folder, command if runs_itself else [workload_python(), command[0]])
    return RunLocation(scratch_for(folder, file, {file.name: content}), [workload_python(), file.name], file)


def scratch_for(folder: Path, file: Path, sources: Sources) -> Path:
    """The scratch repository that stands for `file`, with `sources` written into it."""
    home, name = root(folder), hashlib.sha256(bytes(file)).hexdigest()[:8]
    scratch = make_folder(home, home / FOLDER / "files" / name)
    atomic.write_all({scratch / path: content for path, content in sources.items()})
    return init_repo(scratch)


def ledgers(folder: Path, run_id: str | None) -> list[Ledger]:
    """The runs of the repository and of the single files named in it, the newest last. An id selects one of them."""
    home = root(folder.resolve())
    files = [*home.glob(f"{FOLDER}/runs/*/run.json"), *home.glob(f"{FOLDER}/files/*/{FOLDER}/runs/*/run.json")]
    files.sort(key=lambda file: file.stat().st_mtime_ns)
    return [Ledger(file.parents[3], file.parent.name) for file in files if run_id in (None, file.parent.name)]


def find(folder: Path, run_id: str | None) -> Ledger:
    found = ledgers(folder, run_id)
    return found[-1] if found else Ledger.find(checkout.find_repo(folder.resolve()), run_id)


def find_batch(folder: Path, name: str | None) -> BatchStore | None:
    """Finds the batch of that id. Without an id it finds the newest, unless a run outside any batch is newer."""
    stores = BatchStore.every(home := root(folder.resolve()))
    if name:
        return BatchStore.find(home, name) if re.fullmatch(r"b[\da-f]{6}", name) else None
    for ledger in reversed(ledgers(folder, None) if stores else []):
        if (ledger.folder / "run.json").stat().st_mtime_ns < stores[-1].file.stat().st_mtime_ns:
            break
        if not ledger.run().batch:
            return None
    return stores[-1] if stores else None


def destination(ledger: Ledger, run: Run) -> tuple[Path, Sources, Sources]:
    """The folder that a run's change is for, with the files before and after it. A package's part is left out."""
    base, whole = ledger.sources(run.base), ledger.accumulated()
    changed = {file: content for file, content in whole.items() if not run.owner(file)}
    if (names := run.copied_packages(whole)) and not changed:
        raise InputError(
            f"the change is to the installed package `{names[0]}`, which kernelhone never writes to",
            package_steps(ledger, run, names),
        )
    if run.single_file is None:
        return ledger.repo, base, changed
    if run.is_problem:
        return run.single_file.parent, {}, {run.single_file.name: changed[kernelbench.MODULE]}
    return run.single_file.parent, base, changed
