"""What the earlier attempts at a site rule out for the built-in rewrites."""

from dataclasses import dataclass

from kernelhone.evals.judge.stages.microbenchmark import loses
from kernelhone.evidence import Probe
from kernelhone.kernels.constants.places import OPTIONS
from kernelhone.kernels.rewrites.change import Change, Config
from kernelhone.ledger import Skip
from kernelhone.records import Candidate

_MAX_ATTEMPTS = 2
# This stands between the keys of rewrites that are proposed together.
MOVE_SEPARATOR = "; and "
# The key of a skip that covers all the rewrites.
_SEARCH_KEY = "search"


@dataclass
class History:
    """The attempts at one site. A skip holds only until the next win, since the best configs change with the code."""

    site_id: str
    candidates: list[Candidate]
    skips: list[Skip]

    @property
    def wins(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.is_win]

    @property
    def may_combine(self) -> bool:
        """Whether several rewrites may be proposed as one. A failure would not say which is to blame, so not twice."""
        return all(candidate.is_win for candidate in self.candidates if MOVE_SEPARATOR in candidate.origin.move)

    def skip(self, rewrite: Change | None, why: str) -> Skip:
        """Makes the skip of one rewrite, or with None, of the search over all of them."""
        label = rewrite.key if rewrite else "the built-in rewrites"
        if self.wins:
            label += f", after candidate {self._latest_win}"
        return Skip(site=self.site_id, move=label, why=why, key=_key(rewrite), after_win=self._latest_win)

    def was_skipped(self, rewrite: Change | None) -> bool:
        return any(skip.key == _key(rewrite) and skip.after_win == self._latest_win for skip in self.skips)

    def is_open(self, rewrite: Change) -> bool:
        """Whether the rewrite may be tried. After a failure it may, if the failure shows what to do differently."""
        has_just_won = bool(self.wins) and rewrite.key in self.wins[-1].origin.move.split(MOVE_SEPARATOR)
        if has_just_won or self.was_skipped(rewrite):
            return False
        failures = self._failures(rewrite)
        return len(failures) < _MAX_ATTEMPTS and all(map(_is_mendable, failures))

    def lost_on(self, rewrite: Change) -> list[Probe]:
        """The probes on which the rewrite's failed candidates were slower."""
        return [timing.probe for failure in self._failures(rewrite) for timing in filter(loses, failure.timings)]

    def rules_out(self, rewrite: Change, config: Config) -> bool:
        # A config that was only slower on some shape may be tried again under a narrower guard.
        failures = [failure for failure in self._failures(rewrite) if not any(map(loses, failure.timings))]
        # A wrong result means that a size we took to be tunable is not, or that the rewrite's preconditions fail here.
        wrong_configs = [failure.origin.choice for failure in failures if failure.correct is False]
        blamed = {
            name
            for wrong_config in wrong_configs
            for name, value in wrong_config.items()
            if name not in OPTIONS and value != rewrite.current.get(name)
        }
        is_repeated = any(config == failure.origin.choice for failure in failures)
        is_unsound = bool(wrong_configs) and not rewrite.current
        return is_repeated or is_unsound or any(config.get(name) != rewrite.current.get(name) for name in blamed)

    @property
    def _latest_win(self) -> int | None:
        return self.wins[-1].number if self.wins else None

    def _failures(self, rewrite: Change) -> list[Candidate]:
        return [
            candidate for candidate in self.candidates if candidate.origin.move == rewrite.key and not candidate.is_win
        ]


def _key(rewrite: Change | None) -> str:
    return rewrite.key if rewrite else _SEARCH_KEY


def _is_mendable(failure: Candidate) -> bool:
    is_refuted = bool(failure.ruling and failure.ruling.gate == "falsifier")
    return failure.correct is False or is_refuted or any(map(loses, failure.timings))
