"""The base of a pull request, and which of its files the judge is given."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from programs import git

from kernelhone.errors import InputError
from kernelhone.sandbox.repo.against import scripts_of, why_left_out

_PLAIN_DIFF = ("diff-tree", "-r", "--no-renames")


def _line(*arguments: str) -> str:
    return os.fsdecode(git(*arguments, may_fail=True)).rstrip("\n")


def _literally(files: list[str]) -> list[str]:
    return [f":(literal){file}" for file in files]


@dataclass
class CommitRange:
    root: Path
    base: str
    head: str

    def files(self, pathspecs: list[str]) -> list[str]:
        """The files whose contents differ. A change of mode alone is nothing to judge."""
        listing = git(*_PLAIN_DIFF, "-z", self.base, self.head, "--", *pathspecs, folder=self.root).split(b"\0")
        entries = zip(listing[::2], listing[1::2], strict=False)
        return [os.fsdecode(file) for facts, file in entries if facts.split()[2] != facts.split()[3]]

    def patch(self, files: list[str]) -> bytes:
        return git(
            *_PLAIN_DIFF, "--patch", "--binary", self.base, self.head, "--", *_literally(files), folder=self.root
        )

    def reasons(self, command: list[str], pathspecs: list[str]) -> dict[str, str]:
        """Maps every changed file to the reason why it is left out, which is empty for a file that is judged."""
        chosen, scripts = set(self.files(pathspecs)), scripts_of(command, Path.cwd(), self.root)

        def reason(file: str) -> str:
            old = git("show", f"{self.base}:{file}", may_fail=True) if file in scripts else b""
            return why_left_out(file, file in scripts, old) or ("" if file in chosen else "outside `paths`")

        return {file: reason(file) for file in self.files([])}

    @contextlib.contextmanager
    def on_base(self, files: list[str]) -> Iterator[None]:
        """Checks out the base with only those files changed, so that its workload, tests and settings do the judging.

        This is done in place, because an editable install and untracked data belong to this folder.
        """
        before = _line("symbolic-ref", "--quiet", "--short", "HEAD") or self.head
        git("checkout", "--quiet", "--recurse-submodules", "--detach", self.base, folder=self.root)
        try:
            git("checkout", "--quiet", "--no-overlay", self.head, "--", *_literally(files), folder=self.root)
            yield
        finally:
            git("checkout", "--quiet", "--recurse-submodules", before, "--", folder=self.root)


def find(base: str) -> CommitRange:
    if not (head := _line("rev-parse", "--verify", "HEAD")):
        raise InputError("there is no checkout here", "Run actions/checkout first.")
    root = Path(_line("rev-parse", "--show-toplevel"))
    if base:
        if not (ancestor := _line("merge-base", "--end-of-options", base, head)):
            raise InputError(f"the checkout has no history that joins `{base}` to HEAD", "Give it `fetch-depth: 0`.")
        return CommitRange(root, ancestor, head)
    # Any other merge, such as one of the base into the branch, has its parents in another order.
    is_ours = os.environ.get("GITHUB_EVENT_NAME") == "pull_request" and os.environ.get("GITHUB_SHA") == head
    if not (is_ours and _line("rev-parse", "--verify", "HEAD^2")):
        raise InputError(
            "HEAD is not a pull request's merge commit with both of its parents",
            "Give actions/checkout `fetch-depth: 2` and no `ref`, or give this action a `base`.",
        )
    return CommitRange(root, _line("rev-parse", "HEAD^1"), head)
