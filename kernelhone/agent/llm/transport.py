"""Carries requests to a model's server. A job on a GPU host passes in a proxy to the machine that holds the key."""

import os
import re
from collections.abc import Iterator
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

from kernelhone.agent.llm.errors import TIMEOUT, RequestFailure
from kernelhone.errors import InputError
from kernelhone.redaction import remember_value
from kernelhone.settings import Settings

_OPENAI = "https://api.openai.com/v1"


class Transport(Protocol):
    host: str
    prefers_responses: bool

    def chunks(self, request: dict[str, Any]) -> Iterator[Any]:
        """Sends a request and yields the pieces of its answer. Raises `RequestFailure` if there is none."""


def address() -> tuple[str, str]:
    """Returns the server's URL and key. Raises if they cannot work."""
    url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    if not (url or key):
        raise InputError(
            "a model was named, but neither OPENAI_API_KEY nor OPENAI_BASE_URL is set",
            "Set the key for OpenAI, or the address of a compatible server.",
        )
    if url and not re.fullmatch(r"https?://([^\s/@]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?", url):
        raise InputError("OPENAI_BASE_URL is not an http or https address", "An example: http://127.0.0.1:8080/v1")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError("OPENAI_API_KEY holds a space, or a character that is not ASCII")
    return url or _OPENAI, key


class DirectTransport:
    """The transport that connects to the server itself."""

    def __init__(self, settings: Settings) -> None:
        import openai

        url, key = address()
        remember_value(key)
        # Azure shows its users a whole endpoint, with the version of the API as a query.
        parts = urlsplit(url)
        path, query = parts.path.rstrip("/"), dict(parse_qsl(parts.query))
        base = parts._replace(path=re.sub(r"/(chat/completions|responses)$", "", path), query="").geturl()
        self.host, self._model = parts.netloc.rpartition("@")[2], settings.model
        self.prefers_responses = base == _OPENAI or path.endswith("/responses")
        # The library would retry an exhausted quota, and a stream that broke would be left to us in any case.
        options: dict[str, Any] = {"api_key": key or "none", "max_retries": 0, "timeout": settings.model_timeout}
        self._openai = (
            openai.AzureOpenAI(base_url=base, api_version=query["api-version"], **options)
            if "api-version" in query
            else openai.OpenAI(base_url=base, default_query=query, **options)
        )
        # On Azure, the Responses API is not under the path of a deployment.
        self._responses = self._openai.with_options(base_url=re.sub(r"/deployments/[^/]+$", "", base)).responses

    def chunks(self, request: dict[str, Any]) -> Iterator[Any]:
        """Yields a stream's pieces, or the whole body as one: a server may answer either way, whichever it is asked."""
        import openai

        endpoint: Any = self._responses if "input" in request else self._openai.chat.completions
        try:
            with endpoint.with_streaming_response.create(model=self._model, **request) as response:
                if "event-stream" in response.headers.get("content-type", ""):
                    yield from (chunk.to_dict(warnings=False) for chunk in response.parse())
                else:
                    yield response.json()
        except openai.APIStatusError as error:
            raise RequestFailure(error.status_code, error.body, error.response.headers) from None
        except openai.APITimeoutError as error:
            was_sent = "Connect" not in type(error.__cause__).__name__
            raise RequestFailure(None, {"message": error.message, "code": TIMEOUT if was_sent else ""}) from None
        except openai.APIConnectionError as error:
            raise RequestFailure(None, f"{error.message.rstrip('.')}: {error.__cause__ or 'no answer'}") from None
        except openai.APIError as error:
            raise RequestFailure(None, error.body or error.message) from None
        except Exception as error:
            # The body is not JSON, or broke off below the library.
            raise RequestFailure(None, f"its answer is not a model's reply: {error}") from None
