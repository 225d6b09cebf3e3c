"""The tools that only read: skills, and the repository's files."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from kernelhone.agent.proposers.edits_to_proposal import path_in_repo
from kernelhone.agent.proposers.tools.calls import FileCall, SearchCall, SkillCall
from kernelhone.errors import DraftError
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.redaction import redacted_lines
from kernelhone.sandbox.repo import checkout, key_files
from kernelhone.skills.loader import Skill

PAGE_LINES = 400
_MAX_LINE = 400
_MAX_MATCHES = 60
_SEARCH_S = 20


def read_skill(all_skills: list[Skill], call: SkillCall) -> str:
    skill = next((skill for skill in all_skills if skill.name == call.skill), None)
    if not skill:
        names = ", ".join(skill.name for skill in all_skills)
        raise DraftError(f"there is no such skill. The skills are: {names or 'none'}")
    if not call.reference:
        return skill.body.strip()
    if not (file := skill.references.get(call.reference.removeprefix("references/"))):
        raise DraftError(f"it has no such reference. Its references are: {', '.join(skill.references) or 'none'}")
    return file.read_text(encoding="utf-8", errors="replace")


def _is_private(repo: Path, file: str) -> bool:
    return any(part.startswith(".") for part in PurePosixPath(file).parts) or key_files.may_hold_keys(repo, file)


def read_file(code: Codebase, repo: Path, call: FileCall) -> str:
    file = path_in_repo(code, call.file)
    if _is_private(repo, file) or checkout.is_ignored(repo, file):
        raise DraftError("hidden files, keys and files that git ignores are never shown")
    if not (content := code.content(file)) or b"\0" in content:
        raise DraftError("the repository has no such text file")
    return page(redacted_lines("\n".join(content.decode(errors="replace").splitlines())), call.from_line, call.to_line)


def _matches(root: Path, call: SearchCall, where: str) -> Iterator[tuple[str, str, str]]:
    """Yields each match's file, line and text. One in a private file or beside a key could reveal the key."""
    import git

    options = ["-I", "-n", "-z", "-E", where, "--no-color", "--no-column", "-e", call.search]
    status, output, errors = git.Git(root).grep(
        [*options, "--", f":(literal){call.under}"],
        with_exceptions=False,
        with_extended_output=True,
        stdout_as_string=False,
        kill_after_timeout=_SEARCH_S,
    )
    if status not in (0, 1):
        raise DraftError(f"the search failed: {errors.strip()[:_MAX_LINE]}")

    @functools.cache
    def lines_to_show(file: str) -> set[str]:
        return (
            set() if _is_private(root, file) else {*redacted_lines((root / file).read_bytes().decode(errors="replace"))}
        )

    for file, line, text in re.findall(r"([^\0\n]+)\0(\d+)\0(.*)", output.decode(errors="replace")):
        if text in lines_to_show(file):
            yield file, line, text


def search(repo: Path, call: SearchCall, pinned: Path | None = None, packages: Collection[str] = ()) -> str:
    """Searches the checkout, and the installed `packages` that were copied into the run's `pinned` source."""
    found = _matches(repo, call, "--untracked")
    if pinned and packages:
        copied = (
            match
            for match in _matches(pinned, call, "--no-index")
            if match[0].partition("/")[0].removesuffix(".py") in packages
        )
        found = itertools.chain(found, copied)
    shown = [
        f"{file}:{line}: {text.strip()[:_MAX_LINE]}" for file, line, text in itertools.islice(found, _MAX_MATCHES + 1)
    ]
    more = "\nThere are more. Narrow the search." if shown[_MAX_MATCHES:] else ""
    return "````\n" + "\n".join(shown[:_MAX_MATCHES]) + f"\n````{more}" if shown else "No line matches."


def page(lines: list[str], first: int, last: int | None = None) -> str:
    shown = [line[:_MAX_LINE] for line in lines[first - 1 : last][:PAGE_LINES]]
    return f"Lines {first} to {first + len(shown) - 1} of {len(lines)}:\n````\n" + "\n".join(shown) + "\n````"
