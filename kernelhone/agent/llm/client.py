"""Gets one reply from OpenAI or a compatible server."""

import dataclasses
import random
import time
from collections.abc import Callable

from kernelhone import cancel
from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.api import TOO_LONG, Api, Document, Prompt, Reply
from kernelhone.agent.llm.capabilities import ServerCapabilities
from kernelhone.agent.llm.errors import RequestFailure
from kernelhone.agent.llm.token_budget import most_usage
from kernelhone.agent.llm.transport import DirectTransport, Transport
from kernelhone.conversations import Message, Usage
from kernelhone.errors import ModelError
from kernelhone.redaction import redact, redact_document, redact_known
from kernelhone.settings import Settings

MAX_TRIES = 6
MAX_WAIT_S = 300
FIRST_WAIT_S = 1.0
Show = Callable[[str], None]


class Client:
    """Sends requests, and retries those that may yet succeed. Several threads may share one client."""

    def __init__(self, settings: Settings, log: Callable[[str], None], transport: Transport | None = None) -> None:
        self._transport, self._settings, self._log = transport or DirectTransport(settings), settings, log
        self.host = self._transport.host
        # Once this is turned off, a request that fails is not sent again.
        self.retries = True
        self._capabilities = ServerCapabilities.guess(settings, self._transport.prefers_responses)

    def complete(
        self, prompt: Prompt, charge_lost: Callable[[Usage], None], show: Show | None = None
    ) -> tuple[Message, Usage]:
        """Returns the model's reply, and what it cost.

        `charge_lost` gets the cost of each try that was billed and gave no reply, and may raise to prevent the next.
        `show` gets the text so far each time that it grows.
        """
        prompt, tries = dataclasses.replace(prompt, messages=list(map(_redacted, prompt.messages))), 0
        while True:
            api, echo_key, reply = self._capabilities.api, self._capabilities.echo_key, Reply()
            request = self._capabilities.request(prompt)
            try:
                self._receive(api, request, reply, prompt.reply_tokens, show)
            except RequestFailure as failure:
                # The server may have reasoned unseen, and gone on to the limit after the connection was lost.
                if reply.usage or reply.length or failure.may_be_billed:
                    charge_lost(reply.usage or most_usage(prompt))
                if not self._capabilities.learn(prompt, request, failure):
                    self._wait(failure, tries := tries + 1)
                if not self.retries:
                    raise ModelError(f"{self.host} failed: {redact(str(failure))}") from None
                continue
            message = Message(role="assistant", text=reply.text, cut=reply.cut, calls=[] if reply.cut else reply.calls)
            usage = self._usage(prompt, reply, charge_lost)
            if echo_key and reply.echo and message.calls:
                message.echo, message.echo_tokens = {echo_key: reply.echo}, usage.reply_tokens
            return _redacted(message), usage

    def _usage(self, prompt: Prompt, reply: Reply, charge_lost: Callable[[Usage], None]) -> Usage:
        if not (reply.usage and reply.usage.prompt_tokens):
            said = tokens.size([Message(role="assistant", text=reply.text, calls=reply.calls)])
            reply_tokens = prompt.reply_tokens if reply.cut else max(said, reply.length // 2)
            return most_usage(dataclasses.replace(prompt, reply_tokens=reply_tokens))
        least = sum(tokens.least(message.text) for message in prompt.messages)
        if (counted := reply.usage.prompt_tokens) < least:
            charge_lost(reply.usage)
            raise ModelError(
                f"{self.host} counted {counted} tokens in a prompt of {least} or more, so it cuts prompts short",
                "Give the server a longer context, or give its real one with --context-tokens.",
            )
        return reply.usage

    def _wait(self, failure: RequestFailure, tries: int) -> None:
        """Waits before the next try, or raises if another try could not help."""
        complaint = redact(str(failure))
        if failure.is_overflow:
            raise ModelError(
                f"{self.host} has a shorter context than {self._settings.context_tokens} tokens: {complaint}",
                "Give its real one with --context-tokens.",
            )
        if not failure.is_transient:
            raise ModelError(f"{self.host} refused the request: {complaint}", failure.advice)
        wait_s = FIRST_WAIT_S * 2 ** (tries - 1) * random.uniform(0.75, 1) if failure.wait_s is None else failure.wait_s
        if tries >= MAX_TRIES or wait_s > MAX_WAIT_S:
            how = f"failed {tries} times" if tries >= MAX_TRIES else f"asks for a wait of {wait_s:.0f} s"
            raise ModelError(f"{self.host} {how}: {complaint}")
        self._log(f"{self.host}: {complaint}; trying again in {wait_s:.0f} s")
        until = time.monotonic() + wait_s
        while self.retries and (left_s := until - time.monotonic()) > 0:
            cancel.check()
            time.sleep(min(0.1, left_s))

    def _receive(self, api: Api, request: Document, reply: Reply, limit: int, show: Show | None) -> None:
        start = time.monotonic()
        for chunk in self._transport.chunks(request):
            cancel.check()
            if not isinstance(chunk, dict) or chunk.get("error") or chunk.get("object") == "error":
                raise RequestFailure(None, chunk)
            shown = reply.text
            try:
                api.read(chunk, reply)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise RequestFailure(None, "its answer is not a model's reply") from None
            if show and reply.text != shown:
                show(redact_known(reply.text))
            # No tokenizer packs this many characters into the limit.
            if reply.length > 8 * limit:
                self._capabilities.limit_was_ignored(request)
                reply.cut = TOO_LONG
                return
            if not reply.is_complete and time.monotonic() - start > self._settings.model_timeout:
                reply.cut = "it took longer than `model_timeout`"
                return
        if not reply.is_complete:
            raise RequestFailure(None, "its answer is not a whole reply")


def _redacted(message: Message) -> Message:
    """What only looks like a key in a reply is the model's own code, since no prompt has shown it one."""
    hide = redact_known if message.role == "assistant" else redact
    calls = [call.model_copy(update={"arguments": hide(call.arguments)}) for call in message.calls]
    echo = {key: redact_document(given, hide) for key, given in message.echo.items()}
    return message.model_copy(update={"text": hide(message.text), "calls": calls, "echo": echo})
