"""A batch as it is stored. Its runs are in the ledger with all other runs, and it holds their ids."""

import secrets
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from kernelhone import atomic, cache, redaction
from kernelhone.errors import InputError
from kernelhone.evidence import Model, Symbol
from kernelhone.ledger import FOLDER, FORMAT_VERSION, Ledger, Store, locked, read, save
from kernelhone.records import Candidate, Interval, Offer, Verdict
from kernelhone.settings import Settings, Workload

Condition = Literal["code", "shapes", "device", "settings", "release"]


class ListedKernel(Model):
    """One `@triton.jit` function, with the workloads that launch it or a kernel that calls it."""

    name: str
    file: str
    line: int
    workloads: list[str] = []


class LostItem(Model):
    """A file, a workload, a job or a host that was lost to the batch."""

    item: str
    why: str


class Job(Model):
    """One run of a batch. If `fault` is set, the run cannot be finished, and `fault` says why."""

    run: str
    fault: str = ""


class _JobFile(Model):
    key: str
    job: Job


class Trial(Model):
    """The result of judging a change on one workload. The change `holds` if it is correct there, and no slower."""

    workload: str
    run: str = ""
    verdict: Verdict
    reason: str
    holds: bool = False
    speedup: Interval | None = None


class Part(Model):
    """The winning candidates of one search that went into a change."""

    site: Symbol
    workload: str
    run: str
    wins: list[int]
    by_model: bool


class Change(Model):
    """The edits that become one commit. `base`, `files` and `footprint` map files to the SHA-256 of their contents."""

    parts: list[Part]
    base: dict[str, str]
    files: dict[str, str]
    footprint: dict[str, str]
    trials: list[Trial] = []

    @property
    def sites(self) -> list[Symbol]:
        return [part.site for part in self.parts]

    @property
    def name(self) -> str:
        return ", ".join(site.name for site in self.sites)

    @property
    def holds(self) -> bool:
        return bool(self.trials) and all(trial.holds for trial in self.trials)

    @property
    def deciding(self) -> Trial:
        """The trial that decides the verdict: one that the change failed, or else the one with the best result."""

        def weight(trial: Trial) -> tuple[bool, bool, bool, float]:
            ratio = trial.speedup.ratio if trial.speedup else 0
            return not trial.holds, trial.verdict in ("accepted", "rejected"), trial.verdict != "unmeasured", ratio

        return max(self.trials, key=weight)

    @property
    def verdict(self) -> Verdict:
        trial = self.deciding
        return trial.verdict if trial.holds or trial.verdict == "inconclusive" else "rejected"

    @property
    def reason(self) -> str:
        return f"on `{self.deciding.workload}`: {self.deciding.reason}"


class SiteOutcome(Model):
    """What became of one site. A later batch reuses the outcome while its `conditions` are the same."""

    site: Symbol
    workloads: list[str]
    # The workload on which the site is searched: the one that has the most to gain from it.
    home: str = ""
    # The expected gain: the weighted sum of the shares of the workloads' time that it could save.
    promise: float = 0
    conditions: dict[Condition, str] = {}
    search: str = ""
    change: Change | None = None
    offers: list[Offer] = []
    why: str = ""
    # The budget of its search, if the search ran out of time.
    cut_short_s: float | None = None
    settled_in: str = ""
    reopened: str = ""

    @property
    def needs_search(self) -> bool:
        return bool(self.home) and not self.settled_in


class Batch(Model):
    format_version: int = FORMAT_VERSION
    id: str
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    settings: Settings
    workloads: list[Workload]
    formatter: str = ""
    # The commit that was checked out. The base is the working tree, which may differ from it.
    head: str | None
    is_fresh: bool = False
    spent_s: float = 0
    # No search starts once this much is spent.
    search_until_s: float
    # No job goes on once this much is spent.
    until_s: float | None = None
    jobs: dict[str, Job] = {}
    # The run that profiled each workload.
    surveys: dict[str, str] = {}
    kernels: list[ListedKernel] = []
    faults: list[LostItem] = []
    outcomes: list[SiteOutcome] = []
    # The changes that hold together, in the order of their commits.
    changes: list[Change] = []
    together: Change | None = None
    # By site, why a change that holds alone is not among them.
    left_out: dict[str, str] = {}
    branch: str = ""
    finished: bool = False
    # Set if the batch only wraps one `optimize` for publishing. Such a batch is not listed among the others.
    adopted: Literal["", "as measured", "to be formatted"] = ""

    def model_post_init(self, _: Any) -> None:
        lines = [
            line
            for workload in self.workloads
            for line in (workload.command, workload.name, workload.client, workload.ready)
        ]
        redaction.remember_commands(*self.settings.commands, *lines)

    def workload(self, name: str) -> Workload:
        return next(workload for workload in self.workloads if workload.name == name)


class BatchStore(Store):
    def __init__(self, repo: Path, batch_id: str) -> None:
        super().__init__(repo, repo / FOLDER / "batches" / batch_id)
        self.batch_id = batch_id
        self.file = self.folder / "batch.json"
        self.patch = self.folder / "change.patch"

    @classmethod
    def create(cls, repo: Path) -> Self:
        """Makes the folder of a new batch. A batch's id is longer than a run's, so one argument can name either."""
        while (store := cls(repo, f"b{secrets.token_hex(3)}")).folder.exists():
            continue
        store.make_work_folder()
        return store

    @classmethod
    def every(cls, repo: Path) -> list[Self]:
        """All batches, the newest last. The order is by the `started` file, which publishing does not rewrite."""
        files = sorted((repo / FOLDER).glob("batches/*/started"), key=lambda file: file.read_bytes())
        return [cls(repo, file.parent.name) for file in files if file.with_name("batch.json").exists()]

    @classmethod
    def find(cls, repo: Path, batch_id: str | None) -> Self:
        if not (known := cls.every(repo)):
            raise InputError(f"{repo} has no batches", "Start one with: kernelhone batch")
        if not (found := [store for store in known if batch_id in (None, store.batch_id)]):
            newest = ", ".join(store.batch_id for store in known[:-11:-1])
            raise InputError(f"{repo} has no batch `{batch_id}`", f"Its newest batches are: {newest}.")
        return found[-1]

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.folder, f"batch {self.batch_id}")

    def save(self, batch: Batch) -> None:
        save(self.file, batch)
        if not ((mark := self.folder / "started").exists() or batch.adopted):
            atomic.write(mark, batch.started.isoformat(timespec="microseconds").encode())

    def save_job(self, key: str, job: Job) -> None:
        """Saves a job in a file of its own, since writing the whole batch for each job would take quadratic time."""
        save(self.folder / "jobs" / f"{cache.digest(key)}.json", _JobFile(key=key, job=job))

    def batch(self) -> Batch:
        batch = read(self.file, Batch)
        kept = (read(file, _JobFile) for file in sorted(self.folder.glob("jobs/*.json")))
        batch.jobs |= {entry.key: entry.job for entry in kept}
        return batch

    def ledger(self, run_id: str) -> Ledger:
        return Ledger(self.repo, run_id)

    def wins(self, change: Change) -> list[Candidate]:
        return [
            candidate
            for part in change.parts
            for candidate in self.ledger(part.run).candidates()
            if candidate.number in part.wins
        ]
