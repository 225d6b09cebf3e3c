"""Requests that run in the background while the GPU works. A reply is in the ledger as soon as it arrives."""

import contextlib
import threading
from collections.abc import Callable

from kernelhone import cancel
from kernelhone.agent.llm.api import Prompt
from kernelhone.agent.llm.client import Client
from kernelhone.agent.llm.errors import NoToolsError
from kernelhone.agent.llm.token_budget import SpentError, allow, most_usage
from kernelhone.agent.llm.transport import Transport
from kernelhone.agent.proposers.tools.calls import schemas
from kernelhone.conversations import Conversation, Message, Usage
from kernelhone.errors import ModelError
from kernelhone.ledger import Ledger
from kernelhone.redaction import redact
from kernelhone.settings import Settings

# The tools' descriptions would take too much of a shorter context.
_LEAST_CONTEXT_FOR_TOOLS = 24_000


def _in_text(message: Message) -> Message:
    """The message for a server that knows nothing of tools."""
    return message.model_copy(update={"role": "user" if message.role == "tool" else message.role, "calls": []})


def prompt_of(conversation: Conversation, settings: Settings, spent: Usage) -> Prompt:
    if conversation.uses_tools:
        return allow(conversation.prompt, settings, spent, schemas())
    return allow(list(map(_in_text, conversation.prompt)), settings, spent)


class RequestPool:
    """Sends each request in a thread of its own. While a conversation is `busy`, only that thread touches it."""

    def __init__(
        self, ledger: Ledger, settings: Settings, log: Callable[[str], None], transport: Transport | None
    ) -> None:
        self._ledger, self._settings, self._log = ledger, settings, log
        self._client = None if settings.replay else Client(settings, log, transport)
        self.takes_tools = settings.model_tools and settings.context_tokens >= _LEAST_CONTEXT_FOR_TOOLS
        # Conversations by their site and number: those with a request, and those that wait for the others to end.
        self._sent: set[tuple[str, int]] = set()
        self._held_back: set[tuple[str, int]] = set()
        self._failures: list[Exception] = []
        self._lock, self._arrived, self._closed = threading.Lock(), threading.Event(), threading.Event()
        if self._client:
            log(f"the model is {settings.model}, at {self._client.host}")

    def busy(self, conversation: Conversation) -> bool:
        with self._lock:
            return (conversation.site, conversation.line) in self._sent | self._held_back

    def send(self, conversation: Conversation) -> None:
        """Starts the conversation's next request. It raises `SpentError` if the caps will never allow that."""
        with self._lock:
            if self._failures:
                self._held_back.add((conversation.site, conversation.line))
                return
            try:
                prompt = prompt_of(conversation, self._settings, self._ledger.usage())
            except SpentError:
                if not self._sent:
                    raise
                self._held_back.add((conversation.site, conversation.line))
                return
            # If this process is killed, the request may be billed all the same.
            conversation.usage += most_usage(prompt)
            self._ledger.save_conversation(conversation)
            self._sent.add((conversation.site, conversation.line))
        # The thread is a daemon, since nothing can wake a thread that waits on a silent server.
        threading.Thread(target=self._request, args=(conversation, prompt), daemon=True).start()

    def _request(self, conversation: Conversation, prompt: Prompt) -> None:
        assert self._client
        reserved, replies, cost = most_usage(prompt), [], Usage()

        def charge_lost(usage: Usage) -> None:
            with self._lock:
                self._record(conversation, [], usage)
                spent = self._ledger.usage() - reserved
            if prompt_of(conversation, self._settings, spent).reply_tokens < prompt.reply_tokens:
                raise SpentError

        with cancel.when(self._closed), contextlib.suppress(cancel.Cancelled):
            try:
                reply, cost = self._client.complete(prompt, charge_lost)
                replies = [reply.model_copy(update={"rank": 2, "stub": "(an earlier reply)"})]
            except NoToolsError as error:
                self._log(f"{self._client.host} takes no tools, so replies will be read as text: {redact(str(error))}")
                self.takes_tools = False
            except SpentError:
                # The conversation is sent again within what is left, or ends.
                pass
            except Exception as error:
                self._failures.append(error)
                self._client.retries = False
                if len(self._failures) == 1 and len(self._sent) > 1:
                    self._log(f"waiting for the replies under way, since {redact(str(getattr(error, 'cause', error)))}")
                # A request that the server refused has cost nothing.
                cost = Usage() if isinstance(error, ModelError) else reserved
            with self._lock:
                self._record(conversation, replies, cost - reserved)
                self._sent.remove((conversation.site, conversation.line))
                self._held_back.clear()
            self._arrived.set()

    def _record(self, conversation: Conversation, replies: list[Message], usage: Usage) -> None:
        if not self._closed.is_set():
            conversation.messages += replies
            conversation.usage += usage
            self._ledger.save_conversation(conversation)

    def check(self) -> None:
        """Raises if the run was cancelled or if a request has failed and the others, which are paid for, have ended."""
        cancel.check()
        if self._failures and not self._sent:
            raise self._failures[0]

    def wait(self) -> None:
        """Waits until a reply arrives, or for a fifth of a second at most."""
        self._arrived.wait(0.2)
        self._arrived.clear()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
