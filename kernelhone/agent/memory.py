"""What won and what failed in earlier runs on this machine, for the model that works on a similar site."""

import re
import subprocess
from pathlib import Path

from kernelhone import cache
from kernelhone.cache import Lesson
from kernelhone.evidence import Device, Site
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import calls, last_name
from kernelhone.ledger import Ledger, Run
from kernelhone.records import Candidate
from kernelhone.redaction import redact
from kernelhone.settings import Settings

_MIN_SIMILARITY = 0.4
_MAX_WINS, _MAX_FAILURES = 3, 4
_MAX_DIFF = 6000
# Every kernel calls these, so they say nothing of which are alike.
_COMMON_CALLS = {"jit", "load", "store", "program_id", "arange", "to", "range", "cdiv", "stride", "apply", ""}


def root_commit(repo: Path) -> str:
    """The repository's first commit or, while it has none, the time at which it was made."""
    command = ["git", "rev-list", "--first-parent", "--max-parents=0", "HEAD", "--"]
    if commit := subprocess.run(command, cwd=repo, capture_output=True, check=False).stdout.decode().strip():
        return commit
    return str(head.stat().st_mtime_ns) if (head := repo / ".git" / "HEAD").is_file() else ""


def identity(repo: Path, run: Run) -> str:
    """Names the run's repository. A path alone would not do: every container has its repository in the same place."""
    return f"{repo}@{run.root_commit or run.id}"


def traits_of(site: Site, code: Codebase) -> set[str]:
    """The operations that the site's kernels use, or its host code if it has none, and the words of their names."""
    symbols = code.reach(site.kernels or site.entries)
    nodes = [node for symbol in symbols for node in code[symbol.file].symbols.get(symbol.name, [])]
    operations = {last_name(call) for node in nodes for call in calls(node)} - _COMMON_CALLS
    names = " ".join(symbol.name for symbol in [site.root, *site.kernels])
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])", names)} - {"kernel", "function"}
    return {f"calls {name}" for name in operations} | {f"named {word}" for word in words}


def _lesson(repo: str, device: Device, site: Site, code: Codebase, candidate: Candidate) -> Lesson:
    used = re.findall(r"[a-z]+(?:-[a-z]+)*", candidate.origin.move)
    is_win = candidate.is_win and not (candidate.ruling and candidate.ruling.verdict == "rejected")
    relation = candidate.record.changed_relation if candidate.record else ""
    return Lesson(
        repo=repo,
        device=device.name,
        site=site.root.name,
        traits=sorted(traits_of(site, code)),
        rewrites=[name for name in REWRITES if name in used],
        is_win=is_win,
        speedup=candidate.alone.ratio if candidate.alone else None,
        idea=redact(f"{candidate.title}. {relation}"),
        outcome=candidate.ruling.reason[:300] if candidate.ruling else "",
        diff=redact(candidate.diff) if is_win and len(candidate.diff) <= _MAX_DIFF else "",
    )


def keep_lessons(ledger: Ledger, run: Run, code: Codebase) -> None:
    """Keeps a lesson for each of the run's candidates that was timed or rejected."""
    assert run.profile
    for candidate in ledger.candidates():
        if candidate.site and (candidate.alone or (candidate.ruling and candidate.ruling.verdict == "rejected")):
            site = run.profile.site(candidate.site)
            cache.keep_lesson(_lesson(identity(ledger.repo, run), run.profile.device, site, code, candidate))


def _without_its_code(lesson: Lesson) -> Lesson | None:
    """All that one repository may learn of another: which built-in rewrites were tried, and how they timed."""
    hidden = {"site": "", "idea": f"The built-in {', '.join(lesson.rewrites)}.", "outcome": "", "diff": ""}
    return lesson.model_copy(update=hidden) if lesson.rewrites else None


def recall(repo: str, device: Device, site: Site, code: Codebase, settings: Settings) -> list[Lesson]:
    """The wins and then the failures at the sites that are most like this one. `repo` is an `identity`."""
    traits = traits_of(site, code)

    def similarity(lesson: Lesson) -> float:
        return len(traits.intersection(lesson.traits)) / max(1, len(traits.union(lesson.traits)))

    known = cache.lessons_on(device.name) if settings.memory else []
    alike = [lesson for lesson in known if similarity(lesson) >= _MIN_SIMILARITY]
    alike.sort(key=lambda lesson: (-similarity(lesson), -(lesson.speedup or 0)))
    shown = [lesson if settings.share_memory or lesson.repo == repo else _without_its_code(lesson) for lesson in alike]
    wins, failures = ([lesson for lesson in shown if lesson and lesson.is_win == won] for won in (True, False))
    return wins[:_MAX_WINS] + failures[:_MAX_FAILURES]
