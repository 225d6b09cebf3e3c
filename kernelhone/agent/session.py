"""A run that stays open between calls, with its profile and workers. The MCP server and a chat each hold one."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from kernelhone import cancel, storage
from kernelhone.agent import nodes, runs
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.base import ProposalContext
from kernelhone.agent.proposers.tools import calls
from kernelhone.agent.proposers.tools.workbench import Workbench, draft_from, new_work
from kernelhone.conversations import Work
from kernelhone.errors import InputError, SandboxError, StorageError
from kernelhone.evals.judge import gates
from kernelhone.evidence import Profile, Site
from kernelhone.ledger import OUT_OF_TIME
from kernelhone.publish.profile import render_profile
from kernelhone.records import Candidate, GateResult, Origin

NAME = "an outside agent"


class Session:
    """An open run, which is profiled as it opens. `log` may be replaced between calls. Each call has a full budget.

    A `profile` run only answers questions. An `optimize` run also takes an outside agent's candidates, one at a time,
    which go through the usual graph and judge.
    """

    def __init__(self, request: runs.Request, log: runs.Log) -> None:
        self.log, self._finishing = log, False
        self._works: dict[str, Work] = {}
        with contextlib.ExitStack() as stack:
            request = dataclasses.replace(request, receives=request.kind == "optimize")
            self._graph_runner = stack.enter_context(runs.begun(request, lambda line: self.log(line)))
            self._graph_runner.advance()
            self._stack = stack.pop_all()
        self._context = self._graph_runner.context
        self.ledger, self._budget_s = self._context.ledger, self._context.run.settings.budget

    def close(self) -> None:
        """An unfinished run stays in the ledger, and `resume` takes its wins to a verdict."""
        self._stack.close()

    @property
    def profile(self) -> Profile:
        return self._context.profile

    def amend(self, changes: dict[str, Any]) -> None:
        """Replaces settings on which the profile does not depend."""
        self._context.run.settings = self._context.run.settings.model_copy(update=changes)
        self._budget_s = changes.get("budget", self._budget_s)

    def stop_workers(self) -> None:
        """Frees all the GPU memory that the workers hold. They start again when they are next asked."""
        self._context.close()

    def overview(self) -> str:
        run, profile = self._context.run, self._context.profile
        skipped = {skip.site: skip.why for skip in run.passes}
        return render("overview", run=run, profile=render_profile(profile), sites=profile.sites, skipped=skipped)

    def evidence(self, site: str) -> str:
        with self._working():
            context = self._proposal_context(site)
            parts = [message.text for message in prompt_context.source(context)]
            parts += [
                prompt_context.evidence(context, self._context.run.settings),
                prompt_context.callers(context),
                prompt_context.lessons(context, self._context.run.settings),
                render("tried", candidates=context.candidates, skips=[]),
            ]
            return "\n\n".join([*filter(None, parts), render("called_for", skills=context.skills)])

    def brief(self, site: str) -> str:
        """The site's evidence and its own source: enough to explain it, though not to rewrite it."""
        with self._working():
            context = self._proposal_context(site)
            source = [message.text for message in prompt_context.source(context) if not message.rank]
            return "\n\n".join([prompt_context.evidence(context, self._context.run.settings), *source])

    def step(self, site: str, *steps: calls.Step, candidate: int | None = None) -> str:
        """Carries out the calls on the site's draft, or on a candidate's source, and returns the last one's answer."""
        with self._working():
            bench = self._workbench(site, candidate) if candidate else self._own_workbench(site)
            return [bench.answer(step) for step in steps][-1]

    def submit(self, site: str, call: calls.SubmitCall, on: int | None) -> str:
        """Judges the draft. Edits in the call apply instead to the current best, or to the source of candidate `on`."""
        with self._working():
            self._graph_runner.advance()
            bench = self._workbench(site, on) if call.edits or on else self._own_workbench(site)
            proposal = bench.proposal(call, Origin(proposer=NAME, move="submission"))
            self._graph_runner.submit(number := nodes.enter(self._context, bench.context.site_view.site.id, proposal))
            return bench.verdict(self.ledger.candidate(number))

    def _workbench(self, site: str, number: int | None) -> Workbench:
        """A workbench that starts from the current best, or from the candidate of that number."""
        work = new_work(context := self._proposal_context(site), self.ledger)
        if number:
            work.draft = draft_from(context, self.ledger, self._in_scope(site, number))
        return Workbench(context, work, self.ledger, self._context.all_skills)

    def _own_workbench(self, site: str) -> Workbench:
        """The workbench with the site's draft. A draft with no edits of its own follows the wins."""
        bench = self._workbench(site, None)
        work, fresh = self._works.setdefault(self._site(site).id, bench.work), bench.work
        if work.draft.files == work.seen:
            work.draft = work.draft.model_copy(update={"files": fresh.seen, "after": fresh.after})
        work.seen, work.after = fresh.seen, fresh.after
        return dataclasses.replace(bench, work=work)

    def finish(self) -> None:
        if not self.ledger.run().finished:
            self._finishing = False
            with self._working():
                self._finishing = True
                self._graph_runner.finish()
            self.close()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        context = self._context
        if self._finishing:
            raise InputError(f"run {context.run.id} has gone to its verdict", "Ask for that, or profile again.")
        context.grant(self._budget_s)
        try:
            with storage.named_faults(self.ledger.work), cancel.within(self._budget_s):
                yield
        except cancel.OutOfTime:
            raise InputError(f"{OUT_OF_TIME} for this call", "Start again with a larger --budget.") from None
        except StorageError:
            # What the workers learned while the disk was failing cannot be trusted.
            context.close()
            context.open_workers = None
            raise
        except KeyboardInterrupt:
            # A worker's answer to this request would be taken for its answer to the next.
            context.close()
            raise
        except cancel.Cancelled:
            context.close()
            pending = [candidate for candidate in self.ledger.candidates() if candidate.is_pending]
            for candidate in pending:
                gate = next(gate for gate in gates.GATES if gate not in candidate.passed)
                candidate.reopen_when, candidate.was_cancelled = "it is submitted again", True
                gates.settle(candidate, GateResult(verdict="inconclusive", gate=gate, reason="it was cancelled"))
                self.ledger.save(candidate)
            raise
        except SandboxError as error:
            raise InputError(f"the site cannot be replayed: {error}") from None

    def _site(self, name: str) -> Site:
        sites = self._context.profile.sites
        if len(found := [site for site in sites if name in (site.id, site.root.name)]) != 1:
            raise InputError(f"`{name}` does not name one site", f"The sites: {', '.join(site.id for site in sites)}.")
        if not found[0].captures:
            raise InputError(f"`{name}` has no captured call: {found[0].caveat or 'it was not named'}")
        return found[0]

    def _proposal_context(self, name: str) -> ProposalContext:
        site_id = self._site(name).id
        skills = nodes.load_skills(self._context, site_id) if self._context.run.receives else []
        return self._context.proposal_context(site_id, skills)

    def _in_scope(self, name: str, number: int) -> Candidate:
        for candidate in self.ledger.candidates():
            if (candidate.number, candidate.site) == (number, self._site(name).id) and "scope" in candidate.passed:
                return candidate
        raise InputError(f"`{name}` has no candidate {number} that passed the scope gate")
