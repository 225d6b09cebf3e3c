"""The API and the options that one server accepts. An option that it refuses is not sent to it again."""

import re
from dataclasses import dataclass, field

from kernelhone.agent.llm.api import Api, Document, Prompt
from kernelhone.agent.llm.chat_completions import ChatCompletions
from kernelhone.agent.llm.errors import NoToolsError, RequestFailure
from kernelhone.agent.llm.responses import Responses
from kernelhone.conversations import Message
from kernelhone.settings import Settings

_WANTS_THE_OTHER_API = re.compile(
    r"v1/responses|responses (api|endpoint)|not a chat model|OperationNotSupported|operation is unsupported", re.I
)
_REFUSES_ECHOES = re.compile(
    r"encrypted.content|reasoning_(content|details)|extra_content|item (with id )?'?rs_|invalid .?signature.? in", re.I
)
_REFUSES_TOOLS = re.compile(r"\btools?\b|tool[_ ]choice|function.?(call|declaration)", re.I)
# The words by which a complaint names an option, where they are more than its name.
_NAMED_AS = {"reasoning_effort": "reasoning.effort|thinking", "include": "include|encrypted.content"}
_OPTIONS = ("temperature", "include", "reasoning_effort", "reasoning", "stream_options", "stream")
_BAD_REQUEST = (400, 422)


@dataclass
class ServerCapabilities:
    """Builds requests. None uses `json_schema` or the `developer` role, which servers may silently drop."""

    settings: Settings
    api: Api
    has_changed_api: bool = False
    refused: set[str] = field(default_factory=set)
    ignored_limit: str = ""
    longest_reply: int | None = None

    @classmethod
    def guess(cls, settings: Settings, prefers_responses: bool) -> "ServerCapabilities":
        return cls(settings, Responses() if prefers_responses else ChatCompletions())

    @property
    def echo_key(self) -> str:
        """The key of `Message.echo` for this model and API. No other would understand what is under it."""
        return "" if "echo" in self.refused else f"{self.settings.model} by {self.api.name}"

    def request(self, prompt: Prompt) -> Document:
        messages, settings, streams = prompt.messages, self.settings, "stream" not in self.refused
        if "system" in self.refused and messages[0].role == "system":
            messages = [Message(role="user", text="\n\n".join(first.text for first in messages[:2])), *messages[2:]]
        limits = [name for name in self.api.limit_names if name not in self.refused]
        limits.sort(key=lambda name: name == self.ignored_limit)
        effort = None if settings.reasoning_effort == "auto" else settings.reasoning_effort
        options = self.api.options(prompt.tools, effort, streams) | {"temperature": settings.temperature}
        options |= dict.fromkeys(limits[:1], min(prompt.reply_tokens, self.longest_reply or prompt.reply_tokens))
        given = {name: value for name, value in options.items() if value not in (None, [])} | {"stream": True}
        kept = {name: value for name, value in given.items() if name not in self.refused}
        return self.api.messages(messages, self.echo_key) | kept

    def learn(self, prompt: Prompt, request: Document, failure: RequestFailure) -> bool:
        """Notes what the server complained of, and returns whether the next request will differ in that."""
        complaint, status = failure.words, failure.status
        if failure.is_overflow or not (status in (*_BAD_REQUEST, 404) or "--jinja" in complaint):
            return False
        # Another thread may have changed the API since this request was built.
        if isinstance(self.api, Responses) != ("input" in request):
            return True
        if _WANTS_THE_OTHER_API.search(complaint) and not self.has_changed_api:
            self.api, self.has_changed_api = ChatCompletions() if "input" in request else Responses(), True
            return True
        if status in _BAD_REQUEST and (
            self._lowers_limit(request, complaint) or self._drops(prompt, request, complaint)
        ):
            return True
        if prompt.tools and _REFUSES_TOOLS.search(complaint):
            raise NoToolsError(failure.message)
        return False

    def _lowers_limit(self, request: Document, complaint: str) -> bool:
        limit = next((name for name in self.api.limit_names if name in request and name in complaint), None)
        figures = [int(digits) for digits in re.findall(r"\b\d{3,}\b", complaint)]
        too_large = re.search(r"too large|at most|less than|exceed|maximum|range|<=|>", complaint)
        if limit and too_large and (allowed := [figure for figure in figures if 512 <= figure < request[limit]]):
            self.longest_reply = max(allowed)
            return True
        return False

    def _drops(self, prompt: Prompt, request: Document, complaint: str) -> bool:
        options = [name for name in (*self.api.limit_names, *_OPTIONS) if name in request]
        if (request.get("messages") or request["input"])[0].get("role") == "system":
            options.append("system")
        named = [name for name in options if re.search(rf"\b({_NAMED_AS.get(name, name)})\b", complaint, re.I)]
        if _REFUSES_ECHOES.search(complaint) and any(self.echo_key in message.echo for message in prompt.messages):
            named = ["echo"]
        self.refused.update(named[:1])
        return bool(named)

    def limit_was_ignored(self, request: Document) -> None:
        """Makes the next request give its length limit under another name."""
        self.ignored_limit = next((name for name in self.api.limit_names if name in request), "")
