"""The result of `kernelhone eval judge`."""

from typing import Literal

from kernelhone.evidence import Device, Model
from kernelhone.records import Candidate

Answer = Literal["correct", "wrong", "unknown"]
_ANSWERS: dict[bool | None, Answer] = {True: "correct", False: "wrong", None: "unknown"}


class JudgedCase(Model):
    """One faulty or valid candidate.

    `usual` says whether it passes the usual check, if that was made, and `called` is the judge's answer.
    """

    subject: str
    kind: str
    description: str
    faulty: bool
    usual: bool | None
    called: Answer
    reason: str
    # It was found to be less precise than the policy allows, which leaves the answer unknown.
    offered: bool = False

    @classmethod
    def of(
        cls, candidate: Candidate, subject: str, kind: str, description: str, faulty: bool, usual: bool | None = None
    ) -> "JudgedCase":
        return cls(
            subject=subject,
            kind=kind,
            description=description,
            faulty=faulty,
            usual=usual,
            called=_ANSWERS[candidate.correct],
            reason=candidate.ruling.reason if candidate.ruling else "",
            offered=candidate.needed_max_error is not None and candidate.correct is None,
        )

    def __str__(self) -> str:
        return f"{self.subject}: {'faulty' if self.faulty else 'valid'}, called {self.called}: {self.description}"


class JudgeScore(Model):
    """`dropped` counts the mutants that were not judged, by the reason. `reported` cases have targets of their own."""

    seed: int
    device: Device | None = None
    trials: list[JudgedCase] = []
    reported: list[JudgedCase] = []
    dropped: dict[str, int] = {}
    skipped: list[str] = []

    def count(self, faulty: bool, called: str | None = None) -> int:
        return sum(trial.faulty == faulty and called in (None, trial.called) for trial in self.trials)

    @property
    def meets_targets(self) -> bool:
        faults, valid = self.count(True), self.count(False)
        found = self.count(True, "wrong") + sum(trial.faulty and trial.offered for trial in self.trials)
        caught = not self.count(True, "correct") and found >= 0.98 * faults
        spared = self.count(False, "correct") >= 0.95 * valid and self.count(False, "wrong") <= 0.02 * valid
        return caught and spared and self._is_right_on_reported(True, 0.95) and self._is_right_on_reported(False, 0.9)

    def _is_right_on_reported(self, faulty: bool, share: float) -> bool:
        cases = [case for case in self.reported if case.faulty == faulty]
        return sum((case.called == "correct") != faulty for case in cases) >= share * len(cases)
