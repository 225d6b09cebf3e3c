"""The commands with which a maintainer judges a pull request again."""

import os
import re
import shlex
from dataclasses import dataclass

from kernelhone.ledger import Run
from kernelhone.publish.summary import workload_words
from kernelhone.sandbox.repo.pythons import workload_python
from kernelhone.settings import Settings

PATCH, SCRIPT = "change.patch", "reproduce.py"


@dataclass(frozen=True)
class Branch:
    """A pull request's branch, whose last `commits` are the change. `clone_url` is unknown without a forge."""

    name: str
    commits: int
    clone_url: str = ""

    @property
    def commands(self) -> list[str]:
        """They write the change as a patch, and check out the commit that it applies to."""
        parent = f"{self.name}~{self.commits}"
        fetch = [["git", "fetch", self.clone_url, f"+{self.name}:{self.name}"]] if self.clone_url else []
        diff = shlex.join(["git", "diff", f"{parent}...{self.name}"])
        return [*map(shlex.join, fetch), f"{diff} > {PATCH}", shlex.join(["git", "switch", "--detach", parent])]


def portable(words: list[str]) -> list[str]:
    """The words with `python` in place of the path of this machine's Python."""
    return [
        "python" if word == workload_python() or re.fullmatch(r"/\S*/python[\d.]*", word) else word for word in words
    ]


def _judging_flags(settings: Settings) -> list[str]:
    flags = []
    if settings.policy != "safe":
        flags += ["--policy", settings.policy]
    if settings.max_error:
        flags += ["--max-error", str(settings.max_error)]
    for sizes in settings.shapes:
        flags += ["--shapes", ",".join(f"{old}={new}" for old, new in sizes.items())]
    for reference in settings.reference:
        flags += ["--reference", reference]
    return flags


def workload_command(run: Run) -> str:
    flags = _judging_flags(run.settings)
    if run.settings.step:
        flags += ["--step", run.settings.step]
    if run.settings.test:
        flags += ["--test", run.settings.test]
    line = shlex.join(["kernelhone", "verify", os.path.relpath(PATCH, run.cwd), *flags, *portable(workload_words(run))])
    return line if run.cwd == "." else f"(cd {shlex.quote(run.cwd)} && {line})"


def script_command(settings: Settings) -> str:
    return shlex.join(["kernelhone", "verify", PATCH, *_judging_flags(settings), "--", "python", SCRIPT])


def scripts(run: Run) -> list[str]:
    """The scripts that the workload runs, its client's included, relative to the repository's root."""
    words = [*run.command, *shlex.split(run.settings.client or "")]
    named = [os.path.normpath(os.path.join(run.cwd, word)) for word in words if word.endswith((".py", ".sh"))]
    drivers = run.profile.drivers if run.profile else []
    # A script that is named by its absolute path is among the drivers too, if it lies in the repository.
    return [*drivers, *(name for name in named if not any(f"/{name}".endswith(f"/{file}") for file in drivers))]
