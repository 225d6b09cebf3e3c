"""What the nodes of one run share. All that must outlive the process is in the ledger."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone import storage
from kernelhone.agent.proposers.base import ProposalContext
from kernelhone.agent.proposers.chain import ProposerChain
from kernelhone.agent.proposers.site_access import SiteTester, SourceReader
from kernelhone.agent.time_plan import TimePlan
from kernelhone.errors import StorageError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Profile
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.variants import alternatives
from kernelhone.ledger import Ledger, Run
from kernelhone.manifest import Manifest
from kernelhone.records import Candidate
from kernelhone.sandbox.repo.workspace import Workspaces
from kernelhone.sandbox.requests import Executor
from kernelhone.skills.loader import Skill


@dataclass
class Context:
    ledger: Ledger
    run: Run
    workspaces: Workspaces
    executor: Executor
    proposer: ProposerChain
    all_skills: list[Skill]
    log: Callable[[str], None]
    # The moment up to which the run's time is in its `spent_s`.
    counted_until: float
    open_workers: WorkerPool | None = None
    # An earlier run's profile, whose captures this run has been given.
    given_profile: Profile | None = None
    _granted_s: float = field(init=False)
    _views: dict[str, SiteView] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self._granted_s = max(0, self.left_s())

    @property
    def profile(self) -> Profile:
        assert self.run.profile
        return self.run.profile

    @property
    def is_timed(self) -> bool:
        return self.profile.device.can_time and self.run.timed

    @property
    def workers(self) -> WorkerPool:
        if self.open_workers is None:
            roots = [symbol for site in self.profile.sites for symbol in (site.root, site.reference) if symbol]
            roots += [rival for root in roots for rival in alternatives(Codebase(self.workspaces.base), root)]
            self.open_workers = WorkerPool(self.executor, self.profile.interpreter, roots)
        return self.open_workers

    def site_view(self, site_id: str) -> SiteView:
        best, policy = self.workers.current_best(self.ledger.accumulated()), self.run.settings.policy
        view = self._views.get(site_id)
        if not (view and view.host_runs.worker is best.compiler and view.policy == policy):
            view = SiteView.of(best, self.workers, self.profile.site(site_id), self.profile.device, policy)
        self._views[site_id] = view
        return view

    def proposal_context(self, site_id: str, skill_names: list[str]) -> ProposalContext:
        site_view = self.site_view(site_id)
        reader = SourceReader(self.ledger, self.run.copied_packages(self.run.packages))
        best = self.workers.current_best(self.ledger.accumulated())
        return ProposalContext(
            site_view=site_view,
            profile=self.profile,
            skills=[skill for skill in self.all_skills if skill.name in skill_names],
            candidates=[candidate for candidate in self.ledger.candidates() if candidate.site == site_id],
            skips=[skip for skip in self.run.passes if skip.site == site_id],
            user_request=self.run.wish,
            reader=reader,
            tester=SiteTester(site_view, self.profile, self.run, self.workers, best, self.search_is_over),
        )

    def gate_input(self, candidate: Candidate) -> GateInput:
        return GateInput(
            candidate,
            self.ledger.sources(candidate.files),
            self.ledger.accumulated(),
            self.workspaces.base,
            self.profile,
            self.run.settings,
            self.workers,
            covered_elsewhere=self.run.vouched,
            timed=self.run.timed,
            in_batch=bool(self.run.batch),
            log=self.log,
        )

    def close(self) -> None:
        if self.open_workers:
            self.open_workers.close()

    def check_storage(self, failure: str = "") -> None:
        """Raises if the disk, and not the code, may be the cause of a result. Call it before the result is kept."""
        storage.check_output(failure)
        storage.check_room(self.ledger.work)
        for manifest in map(Manifest, [self.ledger.pinned, self.ledger.captures] if failure else []):
            if manifest.file.exists() and (damaged := manifest.damaged(quick=True)):
                raise StorageError(f"{min(damaged)} is damaged", "`kernelhone resume` makes it again, and goes on.")

    def grant(self, time_s: float) -> None:
        """Gives the run that long from now. The time since the last save, as an outside agent thought, is not spent."""
        self.counted_until, self._granted_s = time.monotonic(), time_s
        self.run.settings = self.run.settings.model_copy(update={"budget": self.run.spent_s + time_s})

    def begin_search(self) -> None:
        """Makes the phases share the time that profiling has left."""
        self._granted_s = max(0, self.left_s())

    def save(self) -> None:
        now = time.monotonic()
        self.run.spent_s += now - self.counted_until
        self.counted_until = now
        self.ledger.save_run(self.run)

    def left_s(self) -> float:
        return self.run.settings.budget - self.run.spent_s - (time.monotonic() - self.counted_until)

    def time_plan(self) -> TimePlan:
        return TimePlan(self.run, self.ledger.candidates(), self.left_s(), self._granted_s)

    def search_is_over(self) -> bool:
        return self.time_plan().search_is_over
