"""A Chat Completions server whose replies come from files, so that a model with no API can answer real requests.

    python -m benchmarks.relay FOLDER PORT &
    OPENAI_BASE_URL=http://127.0.0.1:PORT/v1 KERNELHONE_MODEL_TIMEOUT=1h kernelhone optimize --model relayed -- ...

Each conversation gets a folder. Turn N's request is written to `N.request.md`, without what earlier turns have shown,
and is answered once `N.reply.toml` exists. That holds one `[[call]]` table for each call, with a `name` and a table of
`arguments`. The run keeps the replies, for `--replay`.
"""

import argparse
import functools
import hashlib
import json
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from kernelhone import atomic

Document = dict[str, Any]
_POLL_S = 0.2


def _news(request: Document) -> str:
    """The messages since the last reply. Before any reply, the tools come first."""
    messages = request["messages"]
    start = max((number + 1 for number, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    tools = [] if start else [f"<<tool>>\n{json.dumps(tool['function'])}" for tool in request.get("tools", [])]
    return "\n\n".join([*tools, *(f"<<{message['role']}>>\n{message['content']}" for message in messages[start:])])


def _calls(reply: Path) -> list[Document]:
    """Waits for the reply. One that cannot be read is left for its author to mend, with the reason beside it."""
    while True:
        try:
            return [
                {"function": {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}}
                for call in tomllib.loads(reply.read_text(encoding="utf-8"))["call"]
            ]
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError) as error:
            reply.with_suffix(".error").write_text(repr(error), encoding="utf-8")
        time.sleep(_POLL_S)


class Relay(BaseHTTPRequestHandler):
    def __init__(self, folder: Path, *arguments: Any) -> None:
        self._folder = folder
        super().__init__(*arguments)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        opening = next(message["content"] for message in request["messages"] if message["role"] == "user")
        (folder := self._folder / hashlib.sha256(opening.encode()).hexdigest()[:8]).mkdir(parents=True, exist_ok=True)
        turn = 1 + len(list(folder.glob("*.request.md")))
        atomic.write(folder / f"{turn}.request.md", _news(request).encode())
        message = {"role": "assistant", "content": "", "tool_calls": _calls(folder / f"{turn}.reply.toml")}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls"}]}).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int)
    options = parser.parse_args()
    ThreadingHTTPServer(("127.0.0.1", options.port), functools.partial(Relay, options.folder)).serve_forever()


if __name__ == "__main__":
    main()
