"""One real profile of a repository, against which many candidates are judged by the product's own gates."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

from kernelhone.evals.judge import gates
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Symbol
from kernelhone.kernels.profiling.profiler import profile_workload
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Ledger, Run, Sources
from kernelhone.records import Candidate, Gate, Origin, Record
from kernelhone.sandbox.executor import LocalExecutor
from kernelhone.sandbox.process import isolation
from kernelhone.sandbox.repo.workspace import Workspaces
from kernelhone.settings import Settings


class JudgeHarness:
    def __init__(self, repo: Path, command: list[str], settings: Settings, proposer: str = "suite") -> None:
        """With the `proposer` "patch", candidates are judged as a user's own diffs are."""
        self.repo, self.ledger, self._proposer = repo, Ledger.create(repo), proposer
        self.run = Run(
            id=self.ledger.run_id,
            kind="optimize",
            command=command,
            cwd=".",
            settings=settings,
            isolation=str(isolation.means()) if settings.isolation else "",
        )
        self.workspaces = Workspaces(self.ledger)
        self.executor = LocalExecutor(self.ledger, self.run, self.workspaces)
        self.code = Codebase(self.workspaces.base)

    @contextlib.contextmanager
    def opened(self, edited: Collection[Symbol] = ()) -> Iterator[Self]:
        """Profiles the repository. As in `verify`, a caller among the `edited` symbols becomes a site."""
        with contextlib.closing(self.executor):
            self.profile, self.workers = profile_workload(
                self.executor, self.code, self.run, set(edited), lambda _: True, lambda _: None
            )
            with contextlib.closing(self.workers):
                yield self

    def case(self, sources: Sources, record: Record | None = None, shrinks: bool = False, **settings: Any) -> GateInput:
        origin, files = Origin(proposer=self._proposer, move="suite"), self.ledger.store(sources)
        candidate = Candidate(number=1, site=None, title="", origin=origin, record=record, diff="", files=files)
        chosen = self.run.settings.model_copy(update=settings)
        return GateInput(candidate, sources, {}, self.workspaces.base, self.profile, chosen, self.workers, shrinks)

    def judge(
        self,
        sources: Sources,
        until: Gate = "correctness",
        record: Record | None = None,
        shrinks: bool = False,
        **settings: Any,
    ) -> Candidate:
        """Runs the gates up to `until`. Given `end_to_end`, it runs the final checks in place of that gate."""
        case = self.case(sources, record, shrinks, **settings)
        candidate = case.candidate
        gates.run_gates(case, until)
        # A correct candidate gets the final checks even if it is no faster, so that a suite sees what they catch.
        if until == "end_to_end" and candidate.correct:
            failure = gates.run_final_checks([candidate], sources, self.workers, self.profile, case.settings.test)
            if failure:
                gates.settle(candidate, failure)
        return candidate
