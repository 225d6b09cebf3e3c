"""Everything that a gate may know about one candidate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kernelhone.evidence import Profile, Site
from kernelhone.kernels.measure.worker_pool import Version, WorkerPool
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Sources
from kernelhone.records import Candidate
from kernelhone.settings import Policy, Settings


@dataclass
class GateInput:
    """One candidate, with the code, the profile and the workers that a gate needs to judge it.

    Correctness is judged against the original base, so that errors cannot add up from one win to the next. Speed is
    judged against the current best: the base with the `accumulated` patch of earlier wins.
    """

    candidate: Candidate
    edited: Sources
    accumulated: Sources
    base: Path
    profile: Profile
    settings: Settings
    workers: WorkerPool
    # Whether a failing probe is shrunk to a small counterexample.
    shrinks: bool = True
    # These two are copied from the run. See `Run.vouched` and `Run.timed`.
    covered_elsewhere: bool = False
    timed: bool = True
    in_batch: bool = False
    log: Callable[[str], None] = lambda _: None
    # The parts of the gate in progress that have not finished. If time runs out, the verdict names them.
    left_to_check: list[str] = field(default_factory=list)

    @functools.cached_property
    def before(self) -> Codebase:
        """The code without the candidate's edits."""
        return Codebase(self.base, self.accumulated)

    @functools.cached_property
    def after(self) -> Codebase:
        """The code with the candidate's edits."""
        return Codebase(self.base, self.accumulated | self.edited)

    @property
    def sites(self) -> list[Site]:
        """The sites that the candidate's edits reach. The scope gate finds them."""
        return [self.profile.site(site_id) for site_id in self.candidate.checked_sites]

    @property
    def current_best(self) -> Version:
        return self.workers.current_best(self.accumulated)

    @property
    def candidate_version(self) -> Version:
        return self.workers.candidate(self.accumulated | self.edited)

    @property
    def may_skip_checks(self) -> bool:
        """Whether it is someone's own diff, who can weigh what was not checked. Our rewrites must pass everything."""
        return not (self.candidate.record or self.in_batch)

    @property
    def policy(self) -> Policy:
        return policy_for(self.candidate, self.settings)


def policy_for(candidate: Candidate, settings: Settings) -> Policy:
    """The numerical policy to judge by. A record that promises the same bits is held to `exact`."""
    return "exact" if candidate.record and "same_bits" in candidate.record.preserved_invariants else settings.policy
