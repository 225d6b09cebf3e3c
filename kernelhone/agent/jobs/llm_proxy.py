"""Forwards a remote job's model requests through the driver, so the host needs neither the key nor a network."""

import contextlib
import itertools
import json
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kernelhone import cancel
from kernelhone.agent.jobs.protocol import JobMessage, ModelReply, ModelRequest
from kernelhone.agent.llm.errors import RequestFailure
from kernelhone.agent.llm.transport import Transport
from kernelhone.errors import JobLostError
from kernelhone.redaction import redact, redact_document, redact_known

Send = Callable[[JobMessage], None]
_FORWARDED_OPTIONS = {"messages", "max_tokens", "max_completion_tokens", "temperature", "stream", "stream_options"}
_FORWARDED_OPTIONS |= {"reasoning_effort", "input", "max_output_tokens", "reasoning", "include"}


class ProxyClient:
    """The host's end of the proxy, which the job uses as its transport."""

    def __init__(self, host: str, prefers_responses: bool, send: Send) -> None:
        self.host, self.prefers_responses, self._send = host, prefers_responses, send
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[ModelReply]] = {}

    def receive(self, reply: ModelReply) -> None:
        if waiting := self._waiting.get(reply.number):
            waiting.put(reply)

    def chunks(self, request: dict[str, Any]) -> Iterator[Any]:
        replies = self._waiting[number := next(self._numbers)] = queue.SimpleQueue()
        self._send(ModelRequest(number=number, request=request))
        try:
            while True:
                cancel.check()
                with contextlib.suppress(queue.Empty):
                    if (reply := replies.get(timeout=0.25)).failure:
                        raise RequestFailure(*reply.failure)
                    if not reply.chunks:
                        return
                    yield from reply.chunks
        finally:
            del self._waiting[number]
            self._send(ModelRequest(number=number, request=None))


class ProxyServer:
    """The driver's end of the proxy. A host can choose neither the server nor the model."""

    def __init__(self, transport: Transport, send: Send) -> None:
        self._transport, self._send = transport, send
        self._active: set[int] = set()

    def receive(self, message: ModelRequest) -> None:
        if message.request is None:
            self._active.discard(message.number)
            return
        self._active.add(message.number)
        request = {name: value for name, value in message.request.items() if name in _FORWARDED_OPTIONS}
        # Any other kind of tool would be run by the server, at the user's cost.
        if functions := [tool for tool in message.request.get("tools", []) if tool.get("type") == "function"]:
            request["tools"] = functions
        if "input" in request:
            request["store"] = False
        threading.Thread(target=self._forward, args=(message.number, request), daemon=True).start()

    def _forward(self, number: int, request: dict[str, Any]) -> None:
        with contextlib.suppress(JobLostError):
            try:
                for chunk in self._transport.chunks(request):
                    if number not in self._active:
                        return
                    self._send(ModelReply(number=number, chunks=[self._redacted(chunk, redact_known)]))
                self._send(ModelReply(number=number))
            except RequestFailure as failure:
                status, body, headers = failure.args
                waits = {name: headers[name] for name in ("retry-after", "retry-after-ms") if name in (headers or {})}
                self._send(ModelReply(number=number, failure=(status, self._redacted(body, redact), waits)))

    def _redacted(self, document: Any, hide: Callable[[str], str]) -> Any:
        """Hides keys, since a server may quote one in an error."""
        return redact_document(json.loads(json.dumps(document, default=str)), hide)
