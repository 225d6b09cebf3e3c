"""Judges a change on every workload that reaches it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from kernelhone import cache
from kernelhone.agent.batch.jobs import Jobs, OutOfTimeError, new_run, settings_for
from kernelhone.agent.batch.planning import Profiles, device_digest, reach_of, settings_digest
from kernelhone.agent.jobs.handshake import release
from kernelhone.agent.proposers.rules import proposer
from kernelhone.batches import Change, Job, Part, Trial
from kernelhone.evals.judge.stages.microbenchmark import loses
from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.evidence import Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import OUT_OF_TIME, Ledger, Run
from kernelhone.settings import Workload

# A trial goes before every search, so that what has been found is settled first.
_PRIORITY = float("inf")
TRIAL_KEY_PREFIX = "trial "


def part_of(ledger: Ledger, site: Symbol, workload: str, wins: list[int]) -> Part:
    by_model = any(
        candidate.origin.proposer != proposer.NAME for candidate in ledger.candidates() if candidate.number in wins
    )
    return Part(site=site, workload=workload, run=ledger.run_id, wins=wins, by_model=by_model)


def read_trial(workload: str, ledger: Ledger) -> Trial:
    """Reads the result of a finished `verify`, or of a search whose wins are the change."""
    run = ledger.run()
    assert run.verdict
    judged = [candidate for candidate in ledger.candidates() if candidate.is_win or run.kind == "verify"]
    trial = Trial(workload=workload, run=run.id, verdict=run.verdict, reason=run.reason)
    trial.speedup = run.end_to_end.speedup if run.end_to_end else None
    trial.holds = run.verdict != "rejected" and all(candidate.correct for candidate in judged)
    # `verify` only warns a diff's author of a slower shape. A batch has nobody to warn, so it rejects the change.
    timings = (timing for candidate in judged for timing in candidate.timings)
    if loss := next((timing for timing in timings if loses(timing) and not timing.is_unchanged), None):
        slower = f"it is {loss.candidate_us / loss.baseline_us - 1:.0%} slower on {loss.probe}"
        return trial.model_copy(update={"verdict": "rejected", "holds": False, "reason": slower})
    return trial


@dataclass
class CrossChecker:
    jobs: Jobs
    code: Codebase
    profiles: Profiles

    @cached_property
    def _reach(self) -> dict[str, set[Symbol]]:
        return reach_of(self.code, self.profiles)

    def reaching(self, change: Change) -> list[str]:
        sources = self.jobs.journal.store.sources(change.files)
        edited = edited_symbols(self.code, Codebase(self.code.base, sources), list(sources)) | set(change.sites)
        return [name for name, reached in self._reach.items() if reached & edited]

    def footprint(self, roots: list[Symbol], edited: Iterable[str]) -> dict[str, str]:
        sites = [site for profile in self.profiles.values() for site in profile.sites if site.root in roots]
        return self.code.footprint([*roots, *(symbol for site in sites for symbol in site.symbols)], edited)

    def judge(self, change: Change, known: Trial | None = None, covered_elsewhere: bool = False) -> Change:
        """Returns the change with a trial for each workload that reaches it. `known` is a trial that is already made.

        The workload on which the change was found must exercise all of it, unless it is `covered_elsewhere`, by the
        trials of its parts.
        """
        if known and not known.holds:
            return change.model_copy(update={"trials": [known]})
        jobs, futures, trials = self.jobs, {}, [known] if known else []
        title = change.name if len(change.parts) < 3 else f"{len(change.parts)} changes"
        for name in self.reaching(change):
            if known and name == known.workload:
                continue
            workload = jobs.journal.batch.workload(name)
            is_covered = covered_elsewhere or name != change.parts[0].workload
            create = partial(self._create, change, workload, is_covered)
            futures[name] = jobs.submit(
                self._key(change, workload, is_covered), f"{title} on {name}", _PRIORITY, create
            )
        for name, future in futures.items():
            try:
                job = jobs.wait(future)
            except OutOfTimeError:
                job = Job(run="", fault=f"{OUT_OF_TIME} before its turn")
            if job.fault:
                trials.append(Trial(workload=name, verdict="inconclusive", reason=job.fault.rstrip(".")))
            else:
                trials.append(read_trial(name, jobs.journal.store.ledger(job.run)))
        return change.model_copy(update={"trials": trials})

    def _key(self, change: Change, workload: Workload, covered_elsewhere: bool) -> str:
        settings = settings_digest(settings_for(self.jobs.journal.batch, workload))
        where = (self.jobs.client.base_digest, device_digest(self.profiles[workload.name]), release())
        return TRIAL_KEY_PREFIX + cache.digest(
            change.files, workload.model_dump(mode="json"), covered_elsewhere, settings, where
        )

    def _create(self, change: Change, workload: Workload, covered_elsewhere: bool) -> tuple[Ledger, Run]:
        journal = self.jobs.journal
        if (time_s := min(journal.left_s, settings_for(journal.batch, workload).budget)) <= 0:
            raise OutOfTimeError
        by_model = any(part.by_model for part in change.parts)
        fields = {"kind": "verify", "vouched": covered_elsewhere, "offered_by": "model" if by_model else "rules"}
        ledger, run = new_run(journal, workload, {"budget": time_s}, **fields)
        run.offered = ledger.share(journal.store, change.files)
        return ledger, run
