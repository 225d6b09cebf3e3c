"""Stores every run and candidate, failures included, under `.kernelhone/`. Each write replaces a file whole."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from kernelhone import atomic, redaction, storage
from kernelhone.conversations import Conversation, Usage
from kernelhone.errors import InputError, StorageError
from kernelhone.evidence import Model, Package, Profile, Symbol
from kernelhone.records import Candidate, CompileOffer, EndToEnd, Record, UserRequest, Verdict
from kernelhone.settings import Settings

FORMAT_VERSION = 1
FOLDER = ".kernelhone"
OUT_OF_TIME = "the budget ran out"
CUT_SHORT = "its share of the budget ran out"
Sources = dict[str, bytes]
_RESULT_FIELDS = {"spent_s", "profile", "skills", "passes", "screening", "pairs", "end_to_end", "base", "footprint"}
_RESULT_FIELDS |= {"isolation", "verdict", "reason", "ran_out_of_time", "compile_offer"}
_ATTEMPT_FILES = ("candidates/*", "conversations/*", "checkpoints.sqlite*", "*.patch", "model_new.py")
# These fields may quote a command or its output, and nothing is computed from them.
_RUN_PROSE = {"reason", "passes"}
_CANDIDATE_PROSE = {"title", "ruling", "counterexample", "warnings", "unchecked", "observed", "tuning"}
_CANDIDATE_PROSE |= {"offer", "left_for_later"}
_Stored = TypeVar("_Stored", bound=Model)


class SkillLoad(Model):
    """A skill that was loaded for a site, and why."""

    site: str
    skill: str
    why: str


class Skip(Model):
    """A rewrite that was not worth a candidate, and why. If `move` is empty, the whole site was skipped."""

    site: str
    move: str = ""
    why: str
    ran_out_of_time: bool = False
    # What the built-in proposer skipped, and the number of the site's latest win at the time.
    key: str = ""
    after_win: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Skips that were stored before `ran_out_of_time` existed say it only in their reason."""
        if isinstance(stored, dict) and str(stored.get("why")).startswith(OUT_OF_TIME):
            return {"ran_out_of_time": True} | stored
        return stored


class Screening(Model):
    """How many configurations the tuner wrote, compiled and pruned or timed, and how long that took."""

    configurations: int = 0
    spent_s: float = 0


class Run(Model):
    """The contents of `run.json`: what was asked of a run, and what it has found so far."""

    format_version: int = FORMAT_VERSION
    id: str
    kind: Literal["profile", "optimize", "verify"]
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    command: list[str]
    cwd: str
    settings: Settings
    # What tells its repository from an unrelated one that has had the same path.
    root_commit: str = ""
    # The digests of the files of a patch that was given to be verified.
    offered: dict[str, str] = {}
    offered_record: Record | None = None
    offered_by: Literal["user", "rules", "model"] = "user"
    # The commit that the working tree is judged against, if the patch is the difference between the two.
    against: str = ""
    # Earlier runs exercised all of the offered patch, so this workload need check only what it reaches.
    vouched: bool = False
    # Whether the workload is timed. A test suite is not, since its shapes say nothing of speed.
    timed: bool = True
    wish: UserRequest = UserRequest()
    # Whether candidates are submitted from outside, one by one.
    receives: bool = False
    # Where the result of a scratch repository belongs: a script outside any repository, or a problem's `ModelNew`.
    single_file: Path | None = None
    is_problem: bool = False
    batch: str = ""
    # The one site that is searched. The others are captured too, since a change may reach them.
    only: Symbol | None = None
    # The GPU slot that a back end has given the run, and the id of this attempt there.
    seat: str = ""
    attempt: str = ""
    # What earlier attempts asked of a model. It was paid for, so it counts against the caps.
    lost_usage: Usage = Usage()
    # How its candidates' code is confined: by which of Linux's means, or "none: " and why. Empty for built-in rewrites.
    isolation: str = ""
    spent_s: float = 0
    packages: dict[str, Package] = {}
    profile: Profile | None = None
    skills: list[SkillLoad] = []
    # The rewrites and sites that were skipped.
    passes: list[Skip] = []
    screening: Screening = Screening()
    pairs: list[tuple[float, float]] = []
    end_to_end: EndToEnd | None = None
    # torch.compile on the eager sites where it beat every win.
    compile_offer: CompileOffer | None = None
    base: dict[str, str] = {}
    # The SHA-256 of each file of the base that its wins depend on.
    footprint: dict[str, str] = {}
    verdict: Verdict | None = None
    reason: str = ""
    # Whether the verdict is open because the budget ran out.
    ran_out_of_time: bool = False

    def model_post_init(self, _: Any) -> None:
        redaction.remember_commands(self.command, *self.settings.commands)

    def afresh(self) -> "Run":
        """A copy of the run with what was asked of it, and none of its results."""
        return Run.model_validate(self.model_dump(exclude=_RESULT_FIELDS))

    @property
    def isolated(self) -> bool:
        return bool(self.isolation) and not self.why_not_isolated

    @property
    def why_not_isolated(self) -> str:
        """Why code from outside ran with the user's own rights, if it did. Format 1 stores that after "none: "."""
        return self.isolation.removeprefix("none: ") if self.isolation.startswith("none: ") else ""

    def copied_packages(self, files: Iterable[str]) -> list[str]:
        """The installed packages whose private copies hold any of those files."""
        tops = {file.partition("/")[0].removesuffix(".py") for file in files}
        return [name for name, package in self.packages.items() if package.copied_from and name in tops]

    def owner(self, file: str) -> str:
        """The installed package whose private copy holds the file, or "" for a file of the repository."""
        return "".join(self.copied_packages([file]))

    @property
    def finished(self) -> bool:
        return bool(self.profile if self.kind == "profile" else self.verdict)

    @property
    def can_go_on(self) -> bool:
        """Whether `resume --budget` can take up its open verdict. A job's work folder is not kept for that."""
        return self.ran_out_of_time and not self.seat

    @property
    def how_to_go_on(self) -> str:
        return f"kernelhone resume {self.batch or self.id} --budget 10m"


class Store:
    """A folder that keeps files' contents by their SHA-256, and under `work` what is needed only until the end."""

    def __init__(self, repo: Path, folder: Path) -> None:
        self.repo, self.folder = repo, folder
        self.work = folder / "work"
        self.pinned = self.work / "base"
        self.captures = self.work / "captures"

    def store(self, sources: Sources) -> dict[str, str]:
        """Saves the files' contents, and returns their digests."""
        digests = digests_of(sources)
        for file, digest in digests.items():
            path = self.folder / "sources" / digest
            if not path.is_file() or path.read_bytes() != sources[file]:
                atomic.write(path, sources[file])
        return digests

    def share(self, other: "Store", digests: dict[str, str]) -> dict[str, str]:
        """Stores those sources of `other` here too, by hard links where the file system has them."""
        (self.folder / "sources").mkdir(exist_ok=True)
        for file, digest in digests.items():
            try:
                os.link(other.folder / "sources" / digest, self.folder / "sources" / digest)
            except OSError:
                self.store(other.sources({file: digest}))
        return digests

    def sources(self, digests: dict[str, str]) -> Sources:
        """Reads back the contents that have those digests, and checks them."""
        sources = {file: _read_bytes(self.folder / "sources" / digest) for file, digest in digests.items()}
        for file, digest in digests_of(sources).items():
            if digest != digests[file]:
                raise StorageError(
                    f"{self.folder / 'sources' / digests[file]} is damaged: it is not the {file} that was stored",
                    "It was not used. Start another run.",
                )
        return sources

    def make_work_folder(self) -> None:
        """Makes the work folder. Only its owner may read it, since captures and logs may hold a command's keys."""
        make_folder(self.repo, self.work).chmod(0o700)

    def discard(self) -> None:
        """Removes the folder, so that a run which bad input ended leaves no trace."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if not any(self.folder.parent.iterdir()):
            self.folder.parent.rmdir()
        if {path.name for path in (self.repo / FOLDER).iterdir()} <= {".gitignore"}:
            shutil.rmtree(self.repo / FOLDER, ignore_errors=True)


def patch_part(patch: Path, owner: str) -> Path:
    """Where one owner's part is kept, if the patch has several owners. See `Run.owner`."""
    return patch.with_stem(f"{patch.stem}-package-{owner}" if owner else f"{patch.stem}-repository")


class Ledger(Store):
    """One run's folder. A host that works for another machine keeps its copy in a `folder` of its own."""

    def __init__(self, repo: Path, run_id: str, folder: Path | None = None) -> None:
        super().__init__(repo, folder or repo / FOLDER / "runs" / run_id)
        self.run_id = run_id
        self.patch = self.folder / "change.patch"
        self.model_new = self.folder / "model_new.py"
        self.compile_patch = self.folder / "torch_compile.patch"
        self.patched_packages = self.folder / "packages"
        self.checkpoints = self.folder / "checkpoints.sqlite"

    @classmethod
    def create(cls, repo: Path) -> Self:
        while (ledger := cls(repo, secrets.token_hex(3))).folder.exists():
            continue
        ledger.make_work_folder()
        return ledger

    @classmethod
    def find(cls, repo: Path, run_id: str | None) -> Self:
        """Finds the run of that id, or the newest run."""
        files = sorted((repo / FOLDER).glob("runs/*/run.json"), key=lambda file: file.stat().st_mtime_ns)
        known = [file.parent.name for file in files]
        if not known:
            raise InputError(f"{repo} has no runs", "Start one with: kernelhone optimize -- COMMAND")
        if run_id is not None and run_id not in known:
            raise InputError(f"{repo} has no run `{run_id}`", f"Its newest runs are: {', '.join(known[:-11:-1])}.")
        return cls(repo, run_id or known[-1])

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.folder, f"run {self.run_id}")

    def start_over(self, run: Run, seat: str) -> Run:
        """Forgets all but the cost of an attempt that will not be finished. Returns the next attempt, saved."""
        update = {"seat": seat, "attempt": secrets.token_hex(6), "lost_usage": self.usage()}
        for file in (path for pattern in _ATTEMPT_FILES for path in self.folder.glob(pattern)):
            file.unlink()
        self.save_run(fresh := run.afresh().model_copy(update=update))
        return fresh

    def save_run(self, run: Run) -> None:
        save(self.folder / "run.json", redacted(run, _RUN_PROSE))

    def run(self) -> Run:
        return read(self.folder / "run.json", Run)

    def save(self, candidate: Candidate) -> None:
        save(self.folder / "candidates" / f"{candidate.number:04}.json", redacted(candidate, _CANDIDATE_PROSE))

    def candidate(self, number: int) -> Candidate:
        return read(self.folder / "candidates" / f"{number:04}.json", Candidate)

    def save_patch(self, candidate: Candidate, patch: bytes) -> Path:
        """Saves a candidate's patch, and returns the path at which the user will find it."""
        atomic.write(self.folder / (name := f"candidates/{candidate.number:04}.patch"), patch)
        return Ledger(self.repo, self.run_id).folder / name

    def candidates(self) -> list[Candidate]:
        return [read(file, Candidate) for file in sorted(self.folder.glob("candidates/*.json"))]

    def save_conversation(self, conversation: Conversation) -> None:
        site = hashlib.sha256(conversation.site.encode()).hexdigest()[:8]
        save(self.folder / "conversations" / f"{site}-{conversation.line:02}.json", conversation)

    def conversations(self) -> list[Conversation]:
        return [read(file, Conversation) for file in sorted(self.folder.glob("conversations/*.json"))]

    def usage(self) -> Usage:
        lost = self.run().lost_usage if (self.folder / "run.json").exists() else Usage()
        return sum((conversation.usage for conversation in self.conversations()), lost)

    def accumulated(self, before: int | None = None) -> Sources:
        """The edited files after every win so far, or after the wins numbered below `before`."""
        wins = [
            candidate
            for candidate in self.candidates()
            if candidate.is_win and (before is None or candidate.number < before)
        ]
        return self.sources({file: digest for win in wins for file, digest in win.files.items()})

    def as_judged(self, candidate: Candidate) -> Sources:
        """The candidate's files, over those of the wins before it."""
        return self.accumulated(before=candidate.number) | self.sources(candidate.files)


def digests_of(sources: Sources) -> dict[str, str]:
    return {file: hashlib.sha256(content).hexdigest() for file, content in sources.items()}


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{what} is still going in another process") from None
        yield


def make_folder(repo: Path, folder: Path) -> Path:
    """Makes a folder under the repository's `.kernelhone/`, which hides itself from git."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (ignore := repo / FOLDER / ".gitignore").is_file() or ignore.read_bytes() != b"*\n":
            atomic.write(ignore, b"*\n")
    except OSError as error:
        advice = storage.ADVICE if error.errno in storage.FULL else ""
        raise StorageError(f"cannot write the ledger in {repo / FOLDER}: {error.strerror}", advice) from None
    return folder


def redacted(stored: _Stored, fields: set[str] | None = None) -> _Stored:
    """A copy with secret keys hidden, in those fields or in all."""
    shown = stored.model_dump(include=fields)
    if (hidden := redaction.redact_document(shown)) == shown:
        return stored
    return stored.model_validate(stored.model_dump() | hidden)


def save(file: Path, stored: Model) -> None:
    """Writes a model as JSON. Only the owner may read it, since `resume` and `pr` need a command with its keys."""
    atomic.write(file, stored.model_dump_json(indent=1).encode(), private=True)


def _read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {file}: {error.strerror}") from None


def read(file: Path, model: type[_Stored]) -> _Stored:
    try:
        document = json.loads(_read_bytes(file))
        if document.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(
                f"{file} has ledger format {document['format_version']}, and this release reads {FORMAT_VERSION}",
                "Upgrade kernelhone to open it.",
            )
        return model.model_validate(document)
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        advice = "Restore it, or delete the folder of its run, batch or chat and start that again."
        raise StorageError(f"{file} is damaged: {str(error).splitlines()[0]}", advice) from None
