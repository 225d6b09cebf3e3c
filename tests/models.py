"""A scripted OpenAI-compatible server on loopback, and replies for it to give."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-scripted-0123456789abcdefghij"
RECORD = {
    "observed_mapping": "One program adds 128 values.",
    "evidence_scope": "The captured call.",
    "assumptions": [],
    "preconditions": [],
    "bad_relation": "Programs are small.",
    "preserved_invariants": ["semantic"],
    "degrees_of_freedom": ["block"],
    "changed_relation": "Programs are larger.",
    "predicted_evidence": [{"metric": "launches", "relation": "==", "value": 1}],
    "predicted_effect": {"metric": "device_time", "ratio": 1.2, "scope": "all calls"},
    "new_cost": "Registers.",
    "verification": ["probes"],
    "guard_and_fallback": "None.",
    "falsifier": {"metric": "launches", "relation": ">", "value": 3},
}


def block(document):
    return f"```json\n{json.dumps(document)}\n```\n"


def candidate(*pairs, file="ops.py", title="an edit", restart=False, **record):
    passages = "".join(
        f"<<<<<<< OLD\n{old}\n=======\n{new}\n>>>>>>> NEW\n" for old, new in zip(pairs[::2], pairs[1::2], strict=True)
    )
    proposal = {"title": title, "record": RECORD | record, "restart": restart}
    return f"Here it is.\n\n{block(proposal)}\n```python file={file}\n{passages}```\n"


STOP = block({"stop": "that is all"})


@dataclass
class Calls:
    """A reply that calls tools, each given as its name and its arguments."""

    calls: list

    def __init__(self, *calls):
        self.calls = [(name, given if isinstance(given, str) else json.dumps(given)) for name, given in calls]


HYPOTHESIS = (
    "hypothesis",
    {
        "title": "an idea",
        "record": {
            name: RECORD[name]
            for name in ("bad_relation", "changed_relation", "new_cost", "guard_and_fallback", "falsifier")
        }
        | {"predicted_effect": {"ratio": 1.2}},
    },
)


def edit(old, new, file="ops.py", **more):
    return "edit", {"edits": [{"file": file, "old": old, "new": new}], **more}


@dataclass
class Raw:
    """A whole response. A list is sent as the events of a stream, in which a callable is called between them."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


def error(status, message, code=None, **headers):
    return Raw(
        status,
        {"error": {"message": message, "code": code}},
        {name.replace("_", "-"): value for name, value in headers.items()},
    )


def delta(content, finish=None):
    return {"choices": [{"index": 0, "delta": {"content": content}, "finish_reason": finish}]}


def completion(content, finish="stop", usage=None):
    return Raw(
        200, {"choices": [{"index": 0, "message": {"content": content}, "finish_reason": finish}], "usage": usage}
    )


class Server(ThreadingHTTPServer):
    """Each request takes the script's next entry: a text, `Calls`, a `Raw`, or a function that gives one."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.paths, self.keys = [], [], [], set()
        self.variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{self.server_port}/v1", "OPENAI_API_KEY": KEY}

    def told(self, number):
        """All that a request holds after the model's latest reply."""
        request, texts = self.requests[number], []
        for item in reversed(request.get("messages") or request["input"]):
            if item.get("role") not in ("user", "tool") and item.get("type") != "function_call_output":
                break
            texts.insert(0, item.get("content") or item["output"])
        return "\n\n".join(texts)


def _pieces(text):
    return [text[start : start + 40] for start in range(0, len(text), 40)]


def _chat_stream(entry, number, prompt_tokens):
    text, calls = ("", entry.calls) if isinstance(entry, Calls) else (entry, [])
    events = list(map(delta, _pieces(text)))
    for index, (name, arguments) in enumerate(calls):
        first = {"id": f"call_{number}_{index}", "function": {"name": name}, "extra_content": {"signature": number}}
        parts = [first, *({"function": {"arguments": piece}} for piece in _pieces(arguments))]
        events += [{"choices": [{"index": 0, "delta": {"tool_calls": [part | {"index": index}]}}]} for part in parts]
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(text) // 4,
        "prompt_tokens_details": {"cached_tokens": 7},
    }
    return [*events, delta("", "tool_calls" if calls else "stop"), {"choices": [], "usage": usage}]


def _responses_stream(entry, number, prompt_tokens):
    text, calls = ("", entry.calls) if isinstance(entry, Calls) else (entry, [])
    output = [{"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": f"thought {number}"}]
    output += (
        [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}] if text else []
    )
    for index, (name, arguments) in enumerate(calls):
        output.append(
            {"type": "function_call", "call_id": f"call_{number}_{index}", "name": name, "arguments": arguments}
        )
    usage = {"input_tokens": prompt_tokens, "output_tokens": 50, "input_tokens_details": {"cached_tokens": 7}}
    deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in _pieces(text)]
    return [
        *deltas,
        {"type": "response.completed", "response": {"status": "completed", "output": output, "usage": usage}},
    ]


def _unanswered(request):
    """The ids of the calls that have no answer, and of the answers that have no call. Real servers refuse either."""
    items = request.get("messages") or request["input"]
    called = {call["id"] for item in items for call in item.get("tool_calls", [])}
    called |= {item["call_id"] for item in items if item.get("type") == "function_call"}
    answered = {
        item.get("tool_call_id") or item["call_id"] for item in items if "tool_call_id" in item or "output" in item
    }
    return called ^ answered


def _has_malformed_call(request):
    """Whether a call's arguments are no JSON object, which llama.cpp and vLLM refuse."""
    items = request.get("messages") or request["input"]
    calls = [call["function"] for item in items for call in item.get("tool_calls", [])]
    calls += [item for item in items if item.get("type") == "function_call"]
    try:
        return not all(isinstance(json.loads(call["arguments"]), dict) for call in calls)
    except ValueError:
        return True


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.paths.append(self.path)
        self._send(Raw(404, {}))

    def do_POST(self):
        self.server.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not self.path.partition("?")[0].endswith(("/chat/completions", "/responses")):
            return self._send(Raw(404, {}))
        self.server.requests.append(request := json.loads(body))
        self.server.keys.add(self.headers["authorization"] or self.headers["api-key"])
        assert not _unanswered(request)
        if _has_malformed_call(request):
            return self._send(error(400, "Unterminated string starting at: line 1 column 10"))
        entry = self.server.script.pop(0) if self.server.script else self._stop(request)
        entry = entry(request) if callable(entry) else entry
        if not isinstance(entry, Raw):
            stream = _responses_stream if "input" in request else _chat_stream
            entry = Raw(200, stream(entry, len(self.server.requests), len(body) // 4))
        with contextlib.suppress(ConnectionError):
            return self._send(entry)

    def _stop(self, request):
        return Calls(("stop", {"stop": "that is all"})) if "tools" in request else STOP

    def _send(self, raw):
        self.send_response(raw.status)
        kind = "text/event-stream" if isinstance(raw.body, list) else "application/json"
        for name, value in ({"content-type": kind} | raw.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if not isinstance(raw.body, list):
            self.wfile.write(raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode())
            return
        for event in raw.body:
            if callable(event):
                event()
            else:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
