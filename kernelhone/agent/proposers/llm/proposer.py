"""The model proposer. Its conversations are kept in the ledger, so a resumed run asks for nothing twice.

Its tool loop is a subgraph of the run's graph, and so is checkpointed after each call:

    ask ⇄ act → a candidate for the judge
     └→ every conversation of the site waits for the server, or has ended
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypedDict

from kernelhone.agent.llm.token_budget import SpentError
from kernelhone.agent.llm.tokens import TooLongError
from kernelhone.agent.llm.transport import Transport
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.base import Proposal, ProposalContext
from kernelhone.agent.proposers.llm.recording import Recording
from kernelhone.agent.proposers.llm.request_pool import RequestPool
from kernelhone.agent.proposers.llm.turn import Turn
from kernelhone.agent.proposers.tools.workbench import Workbench, new_work
from kernelhone.conversations import Conversation, Message
from kernelhone.errors import DraftError
from kernelhone.ledger import Ledger
from kernelhone.settings import Settings
from kernelhone.skills.loader import Skill

MAX_SITES_AT_ONCE = 3


class LoopState(TypedDict):
    # The conversation whose reply is being acted on.
    line: int | None


class ModelProposer:
    """Holds several conversations about each of several sites at once. It never waits for the server.

    A replay keeps to the order of its recording, and so holds a reply back until there are as many candidates as there
    were then. Where nobody else has anything left to propose, a caller passes infinity for `candidates`.
    """

    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        all_skills: list[Skill],
        log: Callable[[str], None],
        transport: Transport | None = None,
    ) -> None:
        self._ledger, self._settings, self._all_skills, self._log = ledger, settings, all_skills, log
        self._recording = Recording(settings.replay) if settings.replay else None
        self.requests = RequestPool(ledger, settings, log, transport)
        self._conversations = ledger.conversations()

    def close(self) -> None:
        self.requests.close()

    def _about(self, site_id: str) -> list[Conversation]:
        return [conversation for conversation in self._conversations if conversation.site == site_id]

    def may_start(self, site_id: str, candidates: float) -> bool:
        """Whether the site lacks conversations, and its turn has come."""
        others = {conversation.site for conversation in self._conversations if not conversation.closed} - {site_id}
        is_due = not self._recording or self._recording.began_after(site_id) <= candidates
        return len(self._about(site_id)) < self._settings.drafts and len(others) < MAX_SITES_AT_ONCE and is_due

    def has_work(self, site_id: str, candidates: float) -> bool:
        """Whether a conversation about the site can take a step now."""
        return bool(self._idle(site_id, candidates)) or any(
            ended.closed and ended.best for ended in self._about(site_id)
        )

    def has_unsubmitted(self, site_id: str) -> bool:
        return any(conversation.best for conversation in self._about(site_id))

    def endings(self, site_id: str) -> str:
        """Why the site's conversations ended. It is empty until they all have."""
        endings = [conversation.closed for conversation in self._about(site_id)]
        has_ended = endings and all(endings) and not self.has_unsubmitted(site_id)
        return "; ".join(dict.fromkeys(endings)) if has_ended else ""

    def abandon(self, site_id: str, why: str) -> None:
        """Frees the place of a site that the run has given up."""
        for conversation in self._about(site_id):
            conversation.closed, conversation.best = conversation.closed or why, None

    def _idle(self, site_id: str, candidates: float) -> list[Conversation]:
        def is_due(conversation: Conversation) -> bool:
            reply = self._recording and self._recording.next_reply(conversation)
            return conversation.has_unread_reply or not reply or reply.after <= candidates

        at_rest = [conversation for conversation in self._about(site_id) if not self.requests.busy(conversation)]
        return [conversation for conversation in at_rest if not conversation.closed and is_due(conversation)]

    def start(self, context: ProposalContext) -> None:
        site = context.site_view.site
        started = {conversation.line for conversation in self._about(site.id)}
        missing = sorted(set(range(1, self._settings.drafts + 1)) - started)
        noun = "conversation" if len(missing) == 1 else "conversations"
        self._log(f"asking the model about {site.root.name}, in {len(missing)} {noun}")
        uses_tools = self.requests.takes_tools
        opening = prompt_context.opening(context, self._settings, self._all_skills, uses_tools)
        for number in missing:
            task = Message(role="user", text=render("task", number=number, request=context.user_request, site=site))
            work = new_work(context, self._ledger)
            conversation = Conversation(
                **dict(work),
                site=site.id,
                line=number,
                messages=[*opening, task],
                uses_tools=uses_tools,
                began_after=work.after,
            )
            self._conversations.append(conversation)
            self._ledger.save_conversation(conversation)
            if not self._recording:
                self._send(conversation)

    def propose(self, context: ProposalContext, candidates: float) -> Proposal | None:
        """Goes on with the site's conversations until one submits a draft, or none has a reply to act on."""
        site_id, submitted = context.site_view.site.id, list[Proposal]()

        def ask(_: LoopState) -> LoopState:
            self.requests.check()
            if context.tester.out_of_time():
                return {"line": None}
            # Every request that can go out does so first, to be answered while the GPU works.
            for conversation in self._idle(site_id, candidates):
                if not conversation.has_unread_reply:
                    self._send(conversation)
            ready = [conversation for conversation in self._idle(site_id, candidates) if conversation.has_unread_reply]
            # They take turns, so that each has a first candidate before any is dropped.
            return {"line": min(ready, key=lambda conversation: len(conversation.replies)).line if ready else None}

        def act(state: LoopState) -> LoopState:
            # After a kill, the ledger may be one step ahead of the checkpoint.
            for conversation in self._idle(site_id, candidates):
                if conversation.line == state["line"] and conversation.has_unread_reply:
                    submitted.extend(filter(None, [self._turn(context, conversation).take()]))
                    self._ledger.save_conversation(conversation)
            return {"line": None if submitted else state["line"]}

        _tool_loop(ask, act).invoke({"line": None})
        return next(iter(submitted), None) or self._best_unsubmitted(context)

    def _turn(self, context: ProposalContext, conversation: Conversation) -> Turn:
        bench = Workbench(context, conversation, self._ledger, self._all_skills)
        return Turn(bench, conversation, self._settings, self._log)

    def _best_unsubmitted(self, context: ProposalContext) -> Proposal | None:
        """A gain that a try has shown is not lost because its conversation ended, or time ran out."""
        drafted = [conversation for conversation in self._about(context.site_view.site.id) if conversation.best]
        for conversation in sorted(drafted, key=lambda other: (other.best or other.draft).rank):
            turn = self._turn(context, conversation)
            with contextlib.suppress(DraftError):
                is_over = conversation.closed or context.tester.out_of_time()
                if is_over and (proposal := turn.bench.best_unsubmitted(turn.origin(reply=0))):
                    return proposal
        return None

    def _send(self, conversation: Conversation) -> None:
        if self._recording:
            reply = self._recording.next_reply(conversation)
            conversation.messages += [reply.model_copy(deep=True)] if reply else []
            conversation.closed = "" if reply else "the recording has no more replies"
        else:
            if conversation.uses_tools and not self.requests.takes_tools:
                prompt_context.use_text_protocol(conversation)
            try:
                return self.requests.send(conversation)
            except SpentError as error:
                conversation.closed = str(error)
            except TooLongError as error:
                conversation.closed = f"it does not fit `context_tokens`: {error}"
        return self._ledger.save_conversation(conversation)


def _tool_loop(ask: Any, act: Any) -> Any:
    # LangGraph takes seconds to import, which bad input should not have to wait for.
    from langgraph.graph import END, START, StateGraph

    graph = StateGraph(LoopState)
    graph.add_node("ask", ask)
    graph.add_node("act", act)
    graph.add_edge(START, "ask")
    graph.add_conditional_edges("ask", lambda state: "act" if state["line"] else END, ["act", END])
    graph.add_conditional_edges("act", lambda state: "ask" if state["line"] else END, ["ask", END])
    return graph.compile()
