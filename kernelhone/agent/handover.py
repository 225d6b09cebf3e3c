"""Gives a new run the profile of an earlier one, so that the workload need not run again."""

import os
import shutil

from kernelhone.errors import StorageError
from kernelhone.ledger import Ledger, Run
from kernelhone.manifest import Manifest


def is_possible(earlier: Ledger) -> bool:
    """Whether the run still has the source that it pinned and the calls that it captured."""
    try:
        return not any(Manifest(folder).damaged(quick=True) for folder in (earlier.pinned, earlier.captures))
    except StorageError:
        return False


def copy_work(earlier: Ledger, ledger: Ledger, run: Run) -> None:
    """Copies all that the earlier profile refers to. The new run can then outlive the earlier one."""
    run.packages = earlier.run().packages
    shutil.copytree(earlier.pinned, ledger.pinned, symlinks=True)
    shutil.copytree(earlier.captures, ledger.captures, symlinks=True, copy_function=_link_or_copy)
    for file in earlier.work.glob("*.json"):
        shutil.copy2(file, ledger.work)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
