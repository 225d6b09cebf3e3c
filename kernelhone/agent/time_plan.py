"""Divides what is left of a run's budget, so that each phase leaves what the later ones need."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from kernelhone import cancel
from kernelhone.evals.judge.stages.end_to_end import expected_s
from kernelhone.evals.judge.statistics import LOOKS
from kernelhone.ledger import Run
from kernelhone.records import Candidate

_FIRST_LOOK, _SECOND_LOOK = sorted(LOOKS)[:2]
_SANITIZER_S = 15
# Nothing says how long the user's tests take, so this share of the budget is left for them.
_TEST_SHARE = 0.2
# A proposal needs at least this long to get its guard and pass the gates. It gets a share of the budget in this range.
_JUDGING_S, _MIN_JUDGING_SHARE, _MAX_JUDGING_SHARE = 60, 0.1, 0.25
# Until something is found, the search gets this share of the budget, whatever the later phases need.
_LEAST_SEARCH_SHARE = 0.5


@dataclass(frozen=True)
class TimePlan:
    """The deadlines as of now. `granted_s` is the time that this command or call had after profiling."""

    run: Run
    candidates: list[Candidate]
    left_s: float
    granted_s: float

    @property
    def search_is_over(self) -> bool:
        """Whether it is too late for another attempt to get its verdict."""
        return self.left_s <= self._after_search_s

    @property
    def can_judge_another(self) -> bool:
        """Whether a draft that needs no more work could still get its verdict."""
        return self._until_judging_s(1 / 2) > 0

    def proposing(self) -> AbstractContextManager[None]:
        """The deadline for proposing. A round of tuning is optional, and may overrun the search a little."""
        return cancel.within(self.left_s - self._held_s, self._until_judging_s(1 / 3))

    def tuning(self) -> AbstractContextManager[None]:
        """The deadline for tuning a candidate, which is judged as it was written if that does not finish."""
        return cancel.within(self._until_judging_s(1 / 2), self._until_judging_s(1 / 4))

    def judging(self) -> AbstractContextManager[None]:
        """The deadline for a gate. Its optional evidence also leaves what this candidate would need as a win."""
        return cancel.within(self.left_s - self._held_s, self.left_s - max(self._held_s, self._final_s(_FIRST_LOOK)))

    def concluding(self) -> AbstractContextManager[None]:
        """The deadline for the final checks and the end-to-end gate."""
        return cancel.within(self.left_s, self.left_s - self._tests_and_pairs_s(_FIRST_LOOK))

    def _until_judging_s(self, share: float) -> float:
        """The time until the search is over and that share of the time for judging has gone too."""
        return self.left_s - self._after_search_s + share * self._judging_s

    def _tests_and_pairs_s(self, pairs: int) -> float:
        run = self.run
        assert run.profile
        tests_s = _TEST_SHARE * self.granted_s if run.settings.test else 0
        return tests_s + (expected_s(run.profile, pairs) if run.profile.device.can_time and run.timed else 0)

    def _final_s(self, pairs: int) -> float:
        """What one patch needs for its final checks and that many pairs. An outside agent has a call for those."""
        profile = self.run.profile
        assert profile
        checks_s = 2 * profile.wall_s + (_SANITIZER_S if profile.device.can_time else 0)
        return 0 if self.run.receives else checks_s + self._tests_and_pairs_s(pairs)

    @property
    def _held_s(self) -> float:
        """What the search must leave for the wins that it has, and for its offers."""
        has_win = any(candidate.is_win for candidate in self.candidates)
        has_offer = any(candidate.offer for candidate in self.candidates)
        for_wins_s = self._final_s(_SECOND_LOOK) if has_win else 0
        offers = has_offer + any(site.compiled_speedup for site in self.run.profile.sites) if self.run.profile else 0
        return for_wins_s + offers * self._final_s(_FIRST_LOOK)

    @property
    def _judging_s(self) -> float:
        return min(max(_JUDGING_S, _MIN_JUDGING_SHARE * self.granted_s), _MAX_JUDGING_SHARE * self.granted_s)

    @property
    def _after_search_s(self) -> float:
        if self._held_s:
            return self._held_s + self._judging_s
        return min(self._final_s(_SECOND_LOOK) + self._judging_s, (1 - _LEAST_SEARCH_SHARE) * self.granted_s)
