"""Acts on a model's latest reply, one call at a time, and decides when its conversation ends."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.parsing import read_reply, whole_text
from kernelhone.agent.llm.token_budget import room
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.base import Proposal
from kernelhone.agent.proposers.tools import calls
from kernelhone.agent.proposers.tools.workbench import Workbench
from kernelhone.conversations import Conversation, Message, ToolCall
from kernelhone.errors import DraftError
from kernelhone.records import Candidate, Origin
from kernelhone.settings import Settings

NAME = "model"
# From this share of the room for turns on, the model is asked for its notes.
_NEARLY_FULL = 0.7
_FEW_TURNS = 5


@dataclass
class Turn:
    """One step of a conversation. The caller saves the conversation afterwards."""

    bench: Workbench
    conversation: Conversation
    settings: Settings
    log: Callable[[str], None]

    def origin(self, **position: int) -> Origin:
        line = self.conversation.line
        return Origin(proposer=NAME, move=f"line {line}", choice={"line": line, **position})

    def take(self) -> Proposal | None:
        """Answers the next call, or returns the candidate that it submits. The call is then answered by the verdict."""
        conversation = self.conversation
        reply = conversation.replies[-1]
        try:
            if not conversation.pending_calls:
                reply.calls = self._calls_in_text(reply)
        except DraftError as error:
            self._refuse(error, None)
            return None
        call, *later = conversation.pending_calls
        if (position := len(reply.calls) - len(later) - 1) == 0:
            reply.after = self.bench.context.reader.candidate_count()
        origin = self.origin(reply=len(conversation.replies), **({"call": position} if position else {}))
        try:
            if position >= calls.MAX_CALLS_IN_A_REPLY:
                raise DraftError(f"a reply may make {calls.MAX_CALLS_IN_A_REPLY} calls")
            return self._carry_out(call, origin)
        except DraftError as error:
            if call.name == "submit":
                self._refuse(error, call)
            else:
                self._tell(call, f"Not available: {error}")
            return None

    def _calls_in_text(self, reply: Message) -> list[ToolCall]:
        conversation = self.conversation
        if conversation.uses_tools:
            whole_text(reply)
            if any(earlier.calls for earlier in conversation.replies):
                raise DraftError("the reply calls no tool. If nothing more is worth trying, call `stop`")
            # The server has dropped the tools without a word, or the model cannot use them.
            prompt_context.use_text_protocol(conversation)
        return read_reply(reply)

    def _carry_out(self, call: ToolCall, origin: Origin) -> Proposal | None:
        match arguments := calls.read_call(call):
            case calls.StopCall():
                self.conversation.closed = f"the model stopped: {' '.join(arguments.stop.split())[:300]}"
            case calls.SubmitCall():
                judged = (candidate for candidate in self._own_candidates() if candidate.origin == origin)
                if not (candidate := next(judged, None)):
                    return self.bench.proposal(arguments, origin)
                self._tell(
                    call, f"{self.bench.verdict(candidate)}\n\n{render('again', tries=self._tries_left())}", rank=1
                )
                self.conversation.closed = self._ending_after(candidate) or self.conversation.closed
            case _:
                site, asked = self.conversation.site.rpartition(":")[2], str(arguments).splitlines()[0][:100]
                self.log(f"  {site}, conversation {self.conversation.line}: {asked}")
                self.conversation.asks += 1
                self._tell(call, self.bench.answer(arguments))
        return None

    def _own_candidates(self, line: int | None = None) -> list[Candidate]:
        return [
            candidate
            for candidate in self.bench.context.candidates
            if candidate.origin.proposer == NAME and candidate.origin.choice["line"] == (line or self.conversation.line)
        ]

    def _tries_left(self) -> int:
        return 1 + self.settings.repairs - len(self._own_candidates()) - len(self.conversation.refusals)

    def _score(self, line: int) -> tuple[bool, bool, float]:
        """Ranks a conversation by its best candidate: first a win, then a correct or offered one, then the faster."""
        scores = [
            (own.is_win, bool(own.correct or own.offer), own.alone.ratio if own.alone else 0)
            for own in self._own_candidates(line)
        ]
        return max(scores, default=(False, False, 0))

    def _ending_after(self, candidate: Candidate) -> str:
        if candidate.is_win and not self.bench.context.profile.device.can_time:
            return "its change is correct, and nothing can be timed to build on it"
        if self._tries_left() <= 0:
            return "the model has had all its tries"
        own = self._score(self.conversation.line)
        better = [line for line in range(1, self.settings.drafts + 1) if self._score(line) > own]
        return "other conversations did better" if len(better) >= self.settings.kept_drafts else ""

    def _refuse(self, error: DraftError, call: ToolCall | None) -> None:
        self.log(f"  a reply was refused: {error.cause[:200]}")
        self.conversation.refusals.append(error.cause)
        if (tries := self._tries_left()) > 0:
            refusal = render("refused", why=error, is_one_call=bool(call) and self.conversation.uses_tools)
            self._tell(call, refusal + "\n\n" + render("again", tries=tries), rank=1)
        else:
            self.conversation.closed = f"the model's last reply was refused: {error.cause[:200]}"

    def _tell(self, call: ToolCall | None, text: str, rank: int = 4) -> None:
        conversation = self.conversation
        if call and not conversation.uses_tools and call.name != "submit":
            text = f"## The answer to `{call.name}`\n\n{text}"
        message = Message(role="tool" if call else "user", text=text, rank=rank, stub="(an earlier answer)")
        message.answers = call.id if call else ""
        conversation.messages.append(message)
        if conversation.pending_calls:
            return
        if (turns := self.settings.turns - len(conversation.replies)) <= 0:
            conversation.closed = f"the model has had its {self.settings.turns} turns (`turns`)"
        news = self.bench.news()
        reminder = render("reminders", turns=turns if turns <= _FEW_TURNS else 0, is_nearly_full=self._make_room())
        message.text = "\n\n".join(filter(None, [text, news, reminder]))

    def _make_room(self) -> bool:
        """Once the context is full, replaces earlier turns by the notes. Returns whether notes are now due."""
        conversation = self.conversation
        messages = conversation.messages
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        opening_end, start = conversation.dropped[0] or replies[0], conversation.dropped[1] or replies[0]
        whole = room(self.settings, calls.schemas() if conversation.uses_tools else [])
        filled = tokens.size(messages[start:]) / max(whole - tokens.size(messages[:opening_end]), whole / 3)
        has_noted = any(call.name == "note" for call in messages[replies[-1]].calls)
        if filled < (_NEARLY_FULL if has_noted else 1) or replies[-1] <= start + 1:
            return filled >= _NEARLY_FULL and not has_noted
        first_shown = self.bench.context.reader.accumulated(before=conversation.began_after + 1)
        diff = self.bench.diff(first_shown, self.bench.store.sources(conversation.draft.files))
        notes = render("notes", work=conversation, diff=diff, candidates=self._own_candidates())
        messages.insert(replies[-1], Message(role="user", text=notes, rank=1))
        conversation.dropped = (opening_end, replies[-1])
        return False
