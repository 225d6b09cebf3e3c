"""Searches one site on the workload that has the most to gain, then judges the result on the other workloads."""

from dataclasses import dataclass

from kernelhone import storage
from kernelhone.agent.batch.budget import Budget, search_key
from kernelhone.agent.batch.cross_check import CrossChecker, part_of, read_trial
from kernelhone.agent.batch.jobs import OutOfTimeError, is_unjudged, new_run
from kernelhone.agent.ranking import open_sites
from kernelhone.batches import Change, SiteOutcome
from kernelhone.errors import InputError
from kernelhone.ledger import Ledger, Run
from kernelhone.sandbox.repo.formatter import formatted
from kernelhone.sandbox.repo.workspace import Workspaces

# Wins build on each other, so only the last can be dropped from a change that does not hold.
_MAX_TRIES = 3


@dataclass
class Searcher:
    cross_checker: CrossChecker
    budget: Budget
    workspaces: Workspaces

    def settle(self, outcome: SiteOutcome) -> None:
        """Searches a site and fills in its outcome. If the search is lost or never starts, the next batch makes it."""
        jobs, journal = self.cross_checker.jobs, self.cross_checker.jobs.journal

        def create() -> tuple[Ledger, Run]:
            workload = journal.batch.workload(outcome.home)
            return new_run(journal, workload, self.budget.reserve(outcome), kind="optimize", only=outcome.site)

        try:
            job = jobs.wait(jobs.submit(search_key(outcome), outcome.site.name, outcome.promise, create))
        except OutOfTimeError:
            outcome.why = "the budget ran out before its turn"
            return
        self.budget.release(outcome, (ledger := journal.store.ledger(job.run)).usage())
        try:
            if job.fault:
                raise InputError(job.fault)
            with storage.named_faults(journal.store.work):
                self._conclude(outcome, ledger)
        except InputError as error:
            if type(error) is not InputError:
                raise
            outcome.why = error.cause
            journal.note(str(outcome.site), error.cause)
        journal.log(f"{outcome.site.name}: {outcome.change.verdict if outcome.change else outcome.why}")
        journal.save_if_due()

    def _conclude(self, outcome: SiteOutcome, ledger: Ledger) -> None:
        run, candidates = ledger.run(), ledger.candidates()
        if not run.profile:
            outcome.why = run.reason
            return
        outcome.search, outcome.change, outcome.why = run.id, None, ""
        outcome.offers = [candidate.offer for candidate in candidates if candidate.offer]
        was_cut_short = run.ran_out_of_time or open_sites(run.profile, candidates, run.passes)
        outcome.cut_short_s = run.settings.budget if was_cut_short else None
        wins = [candidate.number for candidate in candidates if candidate.is_win]
        for count in range(len(wins), 0, -1)[:_MAX_TRIES]:
            change = self._judged(outcome, ledger, wins[:count], is_whole=count == len(wins))
            if change.holds or not outcome.change:
                outcome.change = change
            if change.holds:
                break
        if not wins:
            outcome.why = run.reason
        batch = self.cross_checker.jobs.journal.batch
        if outcome.change:
            is_settled = all(trial.run for trial in outcome.change.trials)
        else:
            # A search that was to use the model, and got no tokens, is worth repeating.
            wants_model = batch.settings.uses_model and batch.settings.token_limit
            is_settled = not (wants_model and ledger.usage() == run.lost_usage)
        if is_settled:
            outcome.settled_in = batch.id

    def _judged(self, outcome: SiteOutcome, ledger: Ledger, wins: list[int], is_whole: bool) -> Change:
        journal, found = self.cross_checker.jobs.journal, ledger.accumulated(before=wins[-1] + 1)
        sources = formatted(journal.batch.formatter, self.workspaces, found)
        change = Change(
            parts=[part_of(ledger, outcome.site, outcome.home, wins)],
            base=journal.store.store(self.workspaces.read(list(sources))),
            files=journal.store.store(sources),
            footprint=self.cross_checker.footprint([outcome.site], sources),
        )
        if is_whole and not is_unjudged(ledger.run()):
            own = read_trial(outcome.home, ledger)
            # Several wins were each timed against the one before, and never against the base.
            was_judged_as_it_is = len(wins) == 1 and sources == found
            if was_judged_as_it_is or not own.holds:
                return self.cross_checker.judge(change, own)
        return self.cross_checker.judge(change)
