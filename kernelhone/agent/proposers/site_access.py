"""All that a proposer may do: read versions of the source, and compile, check and time them on a site's calls."""

from collections.abc import Callable, Collection
from pathlib import Path

from kernelhone.agent import memory
from kernelhone.agent.tune_candidate import CandidateTuner
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.memory import max_growth_bytes
from kernelhone.evidence import Probe, Profile
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.worker_pool import Version, WorkerPool, call_of
from kernelhone.kernels.rewrites.change import Change, Config
from kernelhone.kernels.tuning.evaluate import Evaluator, Variant
from kernelhone.kernels.tuning.guard_selection import GuardSelection, Tuned
from kernelhone.kernels.tuning.quick_check import QuickCheck
from kernelhone.kernels.tuning.search import Search
from kernelhone.ledger import Ledger, Run, Sources
from kernelhone.records import Candidate, Origin, Record
from kernelhone.sandbox.protocol import OperationTime, Outcome


class SourceReader:
    """Reads the versions of the source that a run has stored. It cannot write to the ledger."""

    def __init__(self, ledger: Ledger, copied_packages: Collection[str] = ()) -> None:
        self._ledger, self.copied_packages = ledger, copied_packages

    @property
    def repo(self) -> Path:
        return self._ledger.repo

    def identity(self) -> str:
        """The name under which the repository's lessons are kept."""
        return memory.identity(self.repo, self._ledger.run())

    def candidate_count(self) -> int:
        """The number of the run's candidates, at all sites."""
        return len(self._ledger.candidates())

    def wins_after(self, number: int) -> list[Candidate]:
        """The wins, at any site, that came after the candidate of that number."""
        return [candidate for candidate in self._ledger.candidates()[number:] if candidate.is_win]

    def accumulated(self, before: int | None = None) -> Sources:
        """The files that the wins have changed: all the wins, or those before the candidate of that number."""
        return self._ledger.accumulated(before)

    def edited_by(self, candidate: Candidate) -> Sources:
        return self._ledger.sources(candidate.files)

    def as_judged(self, candidate: Candidate) -> Sources:
        return self._ledger.as_judged(candidate)

    def draft_of(self, candidate: Candidate) -> Sources:
        return self._ledger.sources(candidate.draft)


class SiteTester:
    """Compiles, checks and times versions of one site."""

    def __init__(
        self,
        site_view: SiteView,
        profile: Profile,
        run: Run,
        workers: WorkerPool,
        current_best: Version,
        out_of_time: Callable[[], bool],
    ) -> None:
        self._site_view, self._site, self._profile, self._run = site_view, site_view.site, profile, run
        self._workers, self._current_best = workers, current_best
        self.out_of_time = out_of_time

    def case(self, edited: Sources, record: Record | None) -> GateInput:
        """Those edits to the current best as the judge's checks take them, though they are no candidate yet."""
        origin, run = Origin(proposer="a draft", move=""), self._run
        draft = Candidate(number=0, site=self._site.id, title="", origin=origin, record=record, diff="", files={})
        base = self._site_view.code.base
        return GateInput(draft, edited, self._current_best.sources, base, self._profile, run.settings, self._workers)

    def tune(self, case: GateInput, draft: Sources) -> tuple[Sources, str]:
        """The files that tuning changes in the draft, and a description of what it did."""
        return CandidateTuner(case, self.out_of_time, self._run.screening).tune(draft)

    def operation_times(self) -> list[OperationTime]:
        """The tensor operations of the heaviest call that take time on the GPU, the longest first."""
        return self._current_best.runner.operation_times(call_of(self._site, Probe(capture=self._site.captures[0].id)))

    def search(
        self, tried: dict[Change, list[Variant[Change]]], rules_out: Callable[[Change, Config], bool]
    ) -> list[Variant[Change]]:
        """Times configs of the rewrites that are the keys of `tried`, and adds each new variant to its list there."""
        worker = self._current_best.runner
        evaluator = Evaluator(self._workers, worker, self._site_view, self._run.screening)
        check = QuickCheck(self._workers, worker, max_growth_bytes(self._profile, self._run.settings))
        return Search[Change](evaluator, self.out_of_time, rules_out, tried, check).run(list(tried))

    @property
    def whole_us(self) -> float | None:
        """The time against which a saving counts: the workload's, or the site's if the user asked for this site."""
        if not (self._site.cost and self._site.share):
            return None
        is_named = self._run.settings.site or self._run.only
        return self._site.cost.device_us / (1 if is_named else self._site.share)

    def choose_guard(self, variants: list[Variant[Change]], lost_on: list[Probe]) -> Tuned | str:
        """Returns the variant to propose with the guard under which it gains, or the reason why there is none."""
        shapes = self._run.settings.shapes
        return GuardSelection(self._workers, self._current_best.runner, shapes, lost_on).settle(variants)

    def run_script(self, name: str, files: Sources) -> Outcome:
        """Runs a script with the workload's Python, in a workspace that also holds those files."""
        return self._workers.executor.check([self._profile.interpreter.executable, name], files)
