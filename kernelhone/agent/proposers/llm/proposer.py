"""The model proposer. Its conversations are kept in the ledger, so a resumed run asks for nothing twice."""

from collections.abc import Callable

from kernelhone.agent.llm.parsing import ModelProposal, Stop, read_reply
from kernelhone.agent.llm.token_budget import SpentError
from kernelhone.agent.llm.tokens import TooLongError
from kernelhone.agent.llm.transport import Transport
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context, tools
from kernelhone.agent.proposers.base import Proposal, ProposalContext
from kernelhone.agent.proposers.edits_to_proposal import View, proposal_from
from kernelhone.agent.proposers.llm.request_pool import RequestPool
from kernelhone.conversations import Conversation, Message
from kernelhone.errors import DraftError
from kernelhone.ledger import OUT_OF_TIME, Ledger, Skip
from kernelhone.records import Candidate, Origin
from kernelhone.settings import Settings
from kernelhone.skills.loader import Skill

NAME = "model"
MAX_TOOL_ROUNDS = 4


def _candidates_from(context: ProposalContext, conversation: Conversation) -> list[Candidate]:
    """The candidates that this conversation has proposed. Its `line` is its number among the site's conversations."""
    return [
        candidate
        for candidate in context.candidates
        if candidate.origin.proposer == NAME and candidate.origin.choice["line"] == conversation.line
    ]


def _latest_in_scope(context: ProposalContext, conversation: Conversation) -> Candidate | None:
    newest_first = reversed(_candidates_from(context, conversation))
    return next((candidate for candidate in newest_first if "scope" in candidate.passed), None)


def _score(context: ProposalContext, conversation: Conversation) -> tuple[bool, bool, float]:
    """Ranks a conversation by its best candidate: a win comes first, then a correct or offered one, then the faster."""
    scores = [
        (candidate.is_win, bool(candidate.correct or candidate.offer), candidate.alone.ratio if candidate.alone else 0)
        for candidate in _candidates_from(context, conversation)
    ]
    return max(scores, default=(False, False, 0))


def _has_replied(conversation: Conversation) -> bool:
    return conversation.messages[-1].role == "assistant"


class ModelProposer:
    """Holds several conversations about each site at once, and turns their replies into proposals."""

    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        all_skills: list[Skill],
        log: Callable[[str], None],
        transport: Transport | None = None,
    ) -> None:
        self._ledger, self._settings, self._all_skills, self._log = ledger, settings, all_skills, log
        self._requests = RequestPool(ledger, settings, log, transport)
        self._conversations = ledger.conversations()

    def close(self) -> None:
        self._requests.close()

    def propose(self, context: ProposalContext) -> Proposal | Skip:
        site_id, conversations = context.site_view.site.id, self._conversations_about(context)
        while not context.tester.out_of_time():
            self._requests.check()
            # Every request that can go out does so first, to be answered while the judge works.
            for conversation in self._idle(conversations):
                self._report_verdict(context, conversation, conversations)
                if not conversation.closed and conversation.messages[-1].role == "user":
                    self._send(conversation)
            if ready := list(filter(_has_replied, self._idle(conversations))):
                # They take turns, so that each has a first candidate before any is dropped.
                furthest_behind = min(ready, key=lambda conversation: len(conversation.replies))
                if proposal := self._act_on_reply(context, furthest_behind):
                    return proposal
            endings = [conversation.closed for conversation in conversations]
            if all(endings):
                return Skip(site=site_id, why="; ".join(dict.fromkeys(endings)))
            if not ready:
                self._requests.wait()
        return Skip(site=site_id, why=f"{OUT_OF_TIME} before the model had finished", ran_out_of_time=True)

    def _idle(self, conversations: list[Conversation]) -> list[Conversation]:
        """The conversations that are open and have no request under way."""
        return [
            conversation
            for conversation in conversations
            if not (conversation.closed or self._requests.busy(conversation))
        ]

    def _conversations_about(self, context: ProposalContext) -> list[Conversation]:
        """Returns the site's conversations, after starting any that it lacks."""
        site = context.site_view.site
        conversations = [conversation for conversation in self._conversations if conversation.site == site.id]
        started = {conversation.line for conversation in conversations}
        if not (missing := sorted(set(range(1, self._settings.drafts + 1)) - started)):
            return conversations
        noun = "conversation" if len(missing) == 1 else "conversations"
        self._log(f"asking the model about {site.root.name}, in {len(missing)} {noun}")
        opening, view = prompt_context.opening(context, self._settings, self._all_skills), View.latest(context.reader)
        for number in missing:
            task = Message(role="user", text=render("task", number=number, request=context.user_request, site=site))
            seen, messages = self._ledger.store(view.sources), [*opening, task]
            conversation = Conversation(site=site.id, line=number, after=view.after, seen=seen, messages=messages)
            conversations.append(conversation)
            self._conversations.append(conversation)
            self._ledger.save_conversation(conversation)
        return conversations

    def _send(self, conversation: Conversation) -> None:
        try:
            self._requests.send(conversation)
        except SpentError as error:
            # Tokens that are reserved for other requests may yet be released.
            if not self._requests.busy():
                self._end(conversation, str(error))
        except TooLongError as error:
            self._end(conversation, f"it does not fit `context_tokens`: {error}")

    def _end(self, conversation: Conversation, why: str) -> None:
        conversation.closed = why
        self._ledger.save_conversation(conversation)

    def _tell(self, conversation: Conversation, text: str, rank: int = 1) -> None:
        conversation.messages.append(Message(role="user", text=text, rank=rank, stub="(an earlier answer)"))
        self._ledger.save_conversation(conversation)

    def _tries_left(self, context: ProposalContext, conversation: Conversation) -> int:
        return 1 + self._settings.repairs - len(_candidates_from(context, conversation)) - len(conversation.refusals)

    def _report_verdict(
        self, context: ProposalContext, conversation: Conversation, conversations: list[Conversation]
    ) -> None:
        """If the last reply has been judged, tells the model what the judge found, or ends the conversation."""
        candidates = _candidates_from(context, conversation)
        last_reply_was_judged = candidates and candidates[-1].origin.choice["reply"] == len(conversation.replies)
        if not (_has_replied(conversation) and last_reply_was_judged):
            return
        better = [other for other in conversations if _score(context, other) > _score(context, conversation)]
        if candidates[-1].is_win and not context.profile.device.can_time:
            self._end(conversation, "its change is correct, and nothing can be timed to build on it")
        elif (tries := self._tries_left(context, conversation)) <= 0:
            self._end(conversation, "the model has had all its tries")
        elif len(better) >= self._settings.kept_drafts:
            self._end(conversation, "other conversations did better")
        else:
            verdict = prompt_context.verdict(context, candidates[-1])
            self._tell(conversation, verdict + "\n\n" + render("again", tries=tries))

    def _view(self, context: ProposalContext, conversation: Conversation, restart: bool) -> View:
        """The source to which the conversation's next edits apply."""
        if not restart and (latest := _latest_in_scope(context, conversation)):
            return View(context.reader.draft_of(latest), latest.number)
        return View(self._ledger.sources(conversation.seen), conversation.after)

    def _act_on_reply(self, context: ProposalContext, conversation: Conversation) -> Proposal | None:
        try:
            match read_reply(conversation.messages[-1]):
                case Stop(why):
                    self._end(conversation, f"the model stopped: {why}")
                case ModelProposal() as reply:
                    position = {"line": conversation.line, "reply": len(conversation.replies)}
                    origin = Origin(proposer=NAME, move=f"line {conversation.line}", choice=position)
                    view = self._view(context, conversation, reply.restart)
                    return proposal_from(context, view, reply.edits, reply.title, reply.record, origin)
                case list() as calls:
                    self._answer(context, conversation, calls)
        except DraftError as error:
            self._log(f"  a reply was refused: {error.cause[:200]}")
            conversation.refusals.append(error.cause)
            if (tries := self._tries_left(context, conversation)) > 0:
                self._tell(conversation, render("refused", why=error) + "\n\n" + render("again", tries=tries))
            else:
                self._end(conversation, f"the model's last reply was refused: {error.cause[:200]}")
        return None

    def _answer(self, context: ProposalContext, conversation: Conversation, calls: list[tools.ToolCall]) -> None:
        if conversation.asks >= MAX_TOOL_ROUNDS or not calls:
            raise DraftError("there is nothing more that it may ask for")
        answers = []
        for call in calls:
            self._log(f"  the model asks for {call}")
            answers.append(tools.answer(context, call, _latest_in_scope(context, conversation), self._all_skills))
        conversation.asks += 1
        self._tell(conversation, "\n\n".join(answers), rank=4)
