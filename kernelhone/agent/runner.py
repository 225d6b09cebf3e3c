"""Opens one run's workers, proposers and checkpointed graph, and drives that graph."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelhone import storage
from kernelhone.agent import nodes
from kernelhone.agent.context import Context
from kernelhone.agent.llm.transport import Transport
from kernelhone.agent.proposers.base import Proposer
from kernelhone.agent.proposers.chain import ProposerChain, proposers_for
from kernelhone.ledger import Ledger, Run
from kernelhone.manifest import check_base
from kernelhone.sandbox.executor import LocalExecutor
from kernelhone.sandbox.repo.workspace import Workspaces
from kernelhone.skills.loader import read_skills

_MAX_GRAPH_STEPS = 100_000


@contextlib.contextmanager
def tracing(enabled: bool) -> Iterator[None]:
    """Keeps LangGraph from sending traces to LangSmith unasked, as it would whenever the environment names a key."""
    import langsmith

    with langsmith.tracing_context(enabled=None if enabled else False):
        yield


@dataclass
class GraphRunner:
    context: Context
    graph: Any

    @property
    def _config(self) -> dict[str, Any]:
        return {"configurable": {"thread_id": self.context.run.id}, "recursion_limit": _MAX_GRAPH_STEPS}

    def advance(self) -> bool:
        """Runs the graph from its last finished step, and returns whether it stopped to wait for a candidate."""
        return self._invoke(None if self.graph.checkpointer.get(self._config) else {"site": None})

    def submit(self, number: int) -> None:
        """Gives a candidate's number to a graph that waits for one. The number 0 sends it on to its verdict."""
        from langgraph.types import Command

        self._invoke(Command(resume=number))

    def finish(self) -> None:
        if self.advance():
            self.submit(0)

    def _invoke(self, graph_input: Any) -> bool:
        with tracing(self.context.run.settings.tracing):
            return "__interrupt__" in self.graph.invoke(graph_input, self._config, durability="sync")


@contextlib.contextmanager
def opened(
    ledger: Ledger,
    run: Run,
    log: Callable[[str], None],
    proposer: Proposer | None = None,
    transport: Transport | None = None,
) -> Iterator[GraphRunner]:
    """Opens a run whose ledger the caller has locked. A `transport` replaces the direct connection to the model."""
    began = time.monotonic()
    with storage.named_faults(ledger.work), contextlib.ExitStack() as stack:
        workspaces = Workspaces(ledger)
        check_base(ledger)
        executor = stack.enter_context(contextlib.closing(LocalExecutor(ledger, run, workspaces)))
        all_skills = read_skills(run.settings.skills)
        chain = ProposerChain([proposer]) if proposer else None
        chain = chain or stack.enter_context(proposers_for(ledger, run, all_skills, log, transport))
        context = Context(ledger, run, workspaces, executor, chain, all_skills, log, began)
        stack.callback(context.close)
        nodes.repair_captures(context)
        # LangGraph takes seconds to import, which bad input should not have to wait for.
        from kernelhone.agent import checkpoints
        from kernelhone.agent.graph import build_graph

        saver = stack.enter_context(checkpoints.opened(ledger.checkpoints, run.id, log))
        yield GraphRunner(context, build_graph(context).compile(checkpointer=saver))
    # What is in memory may never have reached the disk.
    if run.finished and ledger.run().finished:
        _clear_work(ledger, run)


def _clear_work(ledger: Ledger, run: Run) -> None:
    """Keeps what `resume` needs. Captures can take gigabytes, so they stay only for a change that awaits a verdict."""
    if not run.can_go_on:
        shutil.rmtree(ledger.work, ignore_errors=True)
    elif not any(candidate.is_win or candidate.left_for_later for candidate in ledger.candidates()):
        shutil.rmtree(ledger.captures, ignore_errors=True)
