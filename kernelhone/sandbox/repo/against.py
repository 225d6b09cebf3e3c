"""Makes the working tree the candidate, and a commit the baseline."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from kernelhone import limits
from kernelhone.errors import InputError
from kernelhone.ledger import Sources
from kernelhone.sandbox.repo.workspace import Workspaces, write

_TEST_FOLDERS = {"test", "tests"}
_MAX_LISTED = 10


def is_test_file(file: str) -> bool:
    name = PurePosixPath(file).name
    return name.startswith("test_") or name.endswith("_test.py") or name == "conftest.py"


def scripts_of(command: list[str], cwd: Path, repo: Path) -> set[str]:
    """The repository's files that the command may name as its script."""
    modules = [name.replace(".", "/") for flag, name in itertools.pairwise(command) if flag == "-m"]
    words = [*command, *(f"{module}{ending}" for module in modules for ending in (".py", "/__main__.py"))]
    return {os.path.relpath(cwd / word, repo) for word in words if word.endswith(".py")}


def why_left_out(file: str, is_script: bool, old: bytes) -> str:
    """Why a changed file is no part of a change to kernels, or "" if it may be. `old` is what it held before."""
    if not file.endswith(".py"):
        return "not Python"
    if is_test_file(file) or _TEST_FOLDERS & set(PurePosixPath(file).parts):
        return "a test"
    # Where kernels share the script's file, the scope gate tells the two apart by symbol.
    return "the workload's script" if is_script and b"triton.jit" not in old else ""


class Against:
    """The differences between the working tree and the commit that `ref` names."""

    def __init__(self, repo: Path, ref: str) -> None:
        import git

        self._repo = repo
        with git.Repo(repo) as found:
            try:
                self.commit: str = found.git.rev_parse("--verify", "--end-of-options", f"{ref}^{{commit}}")
            except git.GitCommandError:
                raise InputError(f"--against {ref} names no commit or branch of {repo}") from None
            changed = found.git.diff("--name-only", "-z", "--no-renames", "--ignore-submodules", self.commit, "--")
            untracked = found.git.ls_files("-z", "--others", "--exclude-standard")
            stored = set(found.git.ls_tree("-r", "-z", "--name-only", self.commit).split("\0"))
            self._files = sorted({*changed.split("\0"), *untracked.split("\0")} - {""})
            options = {"stdout_as_string": False, "strip_newline_in_stdout": False}
            wanted = [file for file in self._files if file in stored and file.endswith((".py", ".json"))]
            # The commit's versions of the changed files.
            self.old_sources: Sources = {
                file: found.git.cat_file("--filters", f"{self.commit}:{file}", **options) for file in wanted
            }

    def judged(self, command: list[str], cwd: Path, log: Callable[[str], None]) -> list[str]:
        """The changed files that make the candidate. Both sides run the others as they are now."""
        scripts = scripts_of(command, cwd, self._repo)
        reasons = {file: why_left_out(file, file in scripts, self.old_sources.get(file, b"")) for file in self._files}
        # A table of configurations can be the whole change. Beside code, a JSON file is as likely to be anything else.
        judged = [file for file, why in reasons.items() if not why] or [
            file for file in self.old_sources if file.endswith(".json")
        ]
        for file in [file for file in self._files if file not in judged][:_MAX_LISTED]:
            log(f"not judged: {file}, which is {reasons[file]}")
        return judged

    def rewind(self, workspaces: Workspaces, files: list[str]) -> Sources:
        """Puts the commit's versions of those files into the pinned base, and returns the working tree's."""
        base = workspaces.base.resolve()
        # A link on the way may lead to the user's own files.
        pinned = workspaces.read(files := [file for file in files if (base / file).resolve() == base / file])
        offered = {file: pinned.get(file, b"") for file in files if pinned.get(file) != self.old_sources.get(file)}
        for file, content in offered.items():
            try:
                limits.check_source(file, content)
            except limits.LimitError as error:
                raise InputError(f"{file} cannot be judged: {error}") from None
            (workspaces.base / file).unlink(missing_ok=True)
        write(workspaces.base, {file: self.old_sources[file] for file in offered if file in self.old_sources})
        return offered
