"""Reads a server's error: what it says, and whether another try could help."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from typing import Any

_QUOTA = re.compile(
    r"insufficient[_ ](quota|credit|funds|balance)|exceeded your current quota|billing|out of credit", re.I
)
_RATE = re.compile(r"rate_limit|retry in \d|per.?minute", re.I)
_OVERFLOW = re.compile(r"context[ _](length|size|window)|exceed_context|prompt is too long|maximum context", re.I)
_TRANSIENT_STATUSES = (408, 409, 429)
# With these, a gateway has given up on a request that the model may still be answering.
_TIMEOUT_STATUSES = (504, 524)
TIMEOUT = "timeout"
_ADVICE = {
    401: "Check OPENAI_API_KEY.",
    403: "Check that OPENAI_API_KEY may use this model.",
    404: "Check --model, and that OPENAI_BASE_URL ends as the server expects, often in /v1.",
}


class NoToolsError(Exception):
    """The server, or its model, does not take tools."""


class RequestFailure(Exception):
    """A request that got no reply. `status` is None if the connection or the stream broke."""

    def __init__(self, status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, body, headers)
        # Gemini puts its error in a list.
        body = body[0] if isinstance(body, list) and body else body
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {}
        # An error inside a 200 carries its own status, if any.
        stated = str(fields.get("code") or fields.get("status") or "")
        self.status = int(stated) if status is None and re.fullmatch(r"[45]\d\d", stated) else status
        if self.status is None and fields.get("type") == "invalid_request_error":
            self.status = 400
        self.message = " ".join(str(fields.get("message") or error or "no reason was given").split())[:400]
        self.words = " ".join([str(fields.get(name) or "") for name in ("param", "code", "type")] + [self.message])
        self.may_be_billed = fields.get("code") == TIMEOUT or self.status in _TIMEOUT_STATUSES
        # Gemini words every 429 as an exceeded quota, and says only here which quota it was and how long to wait.
        self._details = str(fields.get("details") or "")
        delay = re.search(r"retryDelay\W+(\d+(?:\.\d+)?)s", self._details)
        self.wait_s = float(delay[1]) if delay else _retry_after(headers or {})

    def __str__(self) -> str:
        return f"{self.message} (status {self.status})" if self.status else self.message

    @property
    def is_quota(self) -> bool:
        if "quotaId" in self._details:
            return "PerDay" in self._details or "limit: 0" in self.message
        # A rate limit's message may point at the billing page too.
        return self.status == 402 or (bool(_QUOTA.search(self.words)) and not _RATE.search(self.words))

    @property
    def is_overflow(self) -> bool:
        return self.status == 413 or bool(_OVERFLOW.search(self.words))

    @property
    def is_transient(self) -> bool:
        return not self.is_quota and (self.status is None or self.status >= 500 or self.status in _TRANSIENT_STATUSES)

    @property
    def advice(self) -> str:
        return "The account has no quota or credit left." if self.is_quota else _ADVICE.get(self.status or 0, "")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        try:
            if math.isfinite(wait_s := float(headers[name]) * unit_s):
                return max(0, wait_s)
        except (KeyError, ValueError):
            continue
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else None
