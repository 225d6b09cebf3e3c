"""What the orchestrator can ask of the executor, which runs the user's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernelhone.evidence import Interpreter, Symbol
from kernelhone.ledger import Sources
from kernelhone.sandbox.protocol import Call, Captures, InstalledPackage, Outcome, TimedRun
from kernelhone.sandbox.worker_client import Worker
from kernelhone.settings import Settings


@dataclass(frozen=True)
class Pairing:
    """How to time pairs of runs. There is one pair for each entry of `candidate_first`.

    If `take_turns` is set, all the runs start together and only one steps at a time.
    """

    mode: str
    stops: list[int]
    take_turns: bool
    candidate_first: list[bool]
    # The candidate's files without the hooks that time it.
    patch: Sources | None = None
    ranks: int = 1
    counts_compilation: bool = False


@dataclass(frozen=True)
class Inspection:
    """A worker that runs under a tool such as ncu. It answers the request that `ask` names for each of the calls."""

    tool: list[str]
    ask: str
    calls: list[Call]
    variables: dict[str, str]


@dataclass(frozen=True)
class Instrumented:
    """The files of a run whose calls are recorded. `launch_sites` need no hook in the source."""

    sources: Sources
    site_ids: list[str]
    launch_sites: list[str]
    # The edited files without the hooks.
    patch: Sources


class Executor(Protocol):
    # The pinned source, and the settings of the run.
    base: Path
    settings: Settings

    def trace(self, eager: bool = False, finds_fusions: bool = False) -> Outcome:
        """Runs the unmodified workload. `eager` turns torch.compile off, and `finds_fusions` watches each operation."""

    def let_the_workload_finish(self) -> None:
        """Turns `stop_after` off for every later run."""

    def pin(self, name: str, package: InstalledPackage) -> None:
        """Makes an installed package part of the base, for every later process."""

    def capture(self, marked: Instrumented, confined: bool) -> Outcome:
        """Runs the workload with its sites and loops instrumented, and keeps the captures."""

    def captured(self) -> list[Captures]:
        """The reports of the latest `capture`, or none if they are lost."""

    def summarize(self, marked: Instrumented, wanted: dict[str, list[int]] | None = None) -> Outcome:
        """Runs an instrumented workload for the summaries of its calls.

        A run of the baseline may be given `wanted`: by site, the numbers of the calls to add to the captures.
        """

    def run_workload(self, sources: Sources) -> Outcome:
        """Runs the workload as its user would, on the base with `sources` laid over it."""

    def check(self, command: list[str], sources: Sources) -> Outcome:
        """Runs another command, such as the repository's tests, on the base with `sources` laid over it."""

    def prepare(self, interpreter: Interpreter) -> None:
        """Starts the fork servers in the background, so that the first worker is ready sooner."""

    def worker(self, interpreter: Interpreter, roots: list[Symbol], sources: Sources, offline: bool = False) -> Worker:
        """A fresh worker on the base with `sources` laid over it. An `offline` one can only compile."""

    def inspect(self, interpreter: Interpreter, roots: list[Symbol], sources: Sources, how: Inspection) -> Outcome:
        """Runs a worker under a tool, on the base with `sources` laid over it."""

    def variant(self, sources: Sources, stale: Sequence[Symbol] = ()) -> str:
        """A name under which a warm worker can switch to these files, and build the `stale` symbols again."""

    def time_pairs(self, baseline: Sources, candidate: Sources, pairing: Pairing) -> list[tuple[TimedRun, TimedRun]]:
        """Times the workload in pairs. Each pair holds the baseline's run and then the candidate's."""

    def close(self) -> None:
        """Ends every process that the executor started."""
