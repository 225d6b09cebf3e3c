"""Joins the proposers of a run. The rules work while the model's requests are under way."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kernelhone.agent.llm.transport import Transport
from kernelhone.agent.proposers.base import Proposal, ProposalContext, Proposer
from kernelhone.agent.proposers.inductor import InductorProposer
from kernelhone.agent.proposers.llm.proposer import ModelProposer
from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.ledger import Ledger, Run, Skip
from kernelhone.records import Candidate
from kernelhone.skills.loader import Skill


def _wins_at(site_id: str, candidates: list[Candidate]) -> int:
    return sum(candidate.is_win and candidate.site == site_id for candidate in candidates)


@dataclass
class ProposerChain:
    """Each of `proposers` is asked only when those before it have nothing more. The model works beside them."""

    proposers: list[Proposer]
    model: ModelProposer | None = None
    # For each site where the proposers have nothing more, its number of wins at the time. A new win reopens it.
    _exhausted: dict[str, int] = field(default_factory=dict)

    def _is_exhausted(self, site_id: str, candidates: list[Candidate]) -> bool:
        return not self.proposers or self._exhausted.get(site_id) == _wins_at(site_id, candidates)

    def choose(self, site_ids: list[str], candidates: list[Candidate]) -> str | None:
        """The most urgent of the sites, which come best first. If all wait for the model, it waits a moment."""
        if not (model := self.model):
            return site_ids[0]
        model.requests.check()
        counts = {site: math.inf if self._is_exhausted(site, candidates) else len(candidates) for site in site_ids}
        urgent = [
            site for site in site_ids if model.may_start(site, counts[site]) or model.has_work(site, counts[site])
        ]
        urgent += [site for site in site_ids if not self._is_exhausted(site, candidates) or model.endings(site)]
        if not urgent:
            model.requests.wait()
        return next(iter(urgent), None)

    def propose(self, context: ProposalContext) -> Proposal | Skip | None:
        """Makes one attempt, or returns None if the site is to be asked again later."""
        site_id = context.site_view.site.id
        if not (model := self.model):
            return self._ask_in_turn(context)
        is_exhausted = self._is_exhausted(site_id, context.candidates)
        count = math.inf if is_exhausted else context.reader.candidate_count()
        if model.may_start(site_id, count):
            model.start(context)
            return None
        if model.has_work(site_id, count) or context.tester.out_of_time():
            return model.propose(context, count)
        if not is_exhausted:
            outcome = self._ask_in_turn(context)
            if isinstance(outcome, Proposal) or outcome.move:
                return outcome
            # The site stays open, for the model's last draft and for `resume`.
            if outcome.ran_out_of_time:
                return None
            self._exhausted[site_id] = _wins_at(site_id, context.candidates)
        return Skip(site=site_id, why=why) if (why := model.endings(site_id)) else None

    def _ask_in_turn(self, context: ProposalContext) -> Proposal | Skip:
        outcome: Proposal | Skip = Skip(site=context.site_view.site.id, why="no proposer is turned on")
        for proposer in self.proposers:
            outcome = proposer.propose(context)
            has_nothing_more = isinstance(outcome, Skip) and not outcome.move
            if not has_nothing_more:
                break
        return outcome


@contextlib.contextmanager
def proposers_for(
    ledger: Ledger, run: Run, all_skills: list[Skill], log: Callable[[str], None], transport: Transport | None
) -> Iterator[ProposerChain]:
    settings = run.settings
    proposers: list[Proposer] = []
    if settings.rules and not run.wish.text:
        proposers.append(InductorProposer(log) if run.is_problem else BuiltinProposer(log, settings.tuning_cache))
    if not (settings.uses_model and settings.token_limit and run.kind == "optimize" and not run.receives):
        yield ProposerChain(proposers)
        return
    with contextlib.closing(ModelProposer(ledger, settings, all_skills, log, transport)) as model:
        yield ProposerChain(proposers, model)
