"""The messages between the driver and a job process. Each is one line of JSON."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from kernelhone.agent.jobs.handshake import LINE_PREFIX
from kernelhone.ledger import Run

# What a host may write in the driver's copy of a ledger.
LEDGER_FILE = re.compile(
    r"run\.json|(change|torch_compile)(-repository|-package-\w+)?\.patch|model_new\.py"
    r"|(candidates|conversations)/[\w-]+\.\w+|sources/\w{64}"
)


class JobMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    def line(self) -> bytes:
        return LINE_PREFIX + self.model_dump_json().encode() + b"\n"


class JobPayload(JobMessage):
    """All that a remote job needs except the base, which it asks for if its host has none under `digest`."""

    digest: str
    # The offered sources and the user's skills, by their paths in the ledger.
    files: dict[str, bytes]
    # The driver's Python. Where a command names it, the host uses its own.
    python: str
    model_host: str = ""
    prefers_responses: bool = False


class JobRequest(JobMessage):
    kind: Literal["job"] = "job"
    run: Run
    repo: Path
    base: Path
    gpu: str | None
    slot_index: int
    payload: JobPayload | None


class ArchiveRequest(JobMessage):
    kind: Literal["archive_request"] = "archive_request"


class ArchiveChunk(JobMessage):
    """A part of the base's archive. An empty chunk is the last."""

    kind: Literal["archive_chunk"] = "archive_chunk"
    data: bytes


class Progress(JobMessage):
    """A line for the log. A remote job also lists its ledger's files, with the contents of those that changed."""

    kind: Literal["progress"] = "progress"
    log_line: str = ""
    files: dict[str, bytes | None] = {}


class Ended(JobMessage):
    """A job's last message. If the job failed, it holds the parts of the `InputError`."""

    kind: Literal["ended"] = "ended"
    cause: str = ""
    advice: str = ""
    by_model: bool = False
    by_storage: bool = False


class ModelRequest(JobMessage):
    """A request for the model. If `request` is None, it cancels the request with the same number."""

    kind: Literal["model_request"] = "model_request"
    number: int
    request: dict[str, Any] | None


class ModelReply(JobMessage):
    """One chunk of a streamed reply, or the reply's end. `failure` holds the arguments of a `RequestFailure`."""

    kind: Literal["model_reply"] = "model_reply"
    number: int
    chunks: list[Any] = []
    failure: tuple[int | None, Any, dict[str, str]] | None = None


_AnyMessage = Annotated[
    JobRequest | ArchiveRequest | ArchiveChunk | Progress | Ended | ModelRequest | ModelReply,
    Field(discriminator="kind"),
]
_READER: TypeAdapter[JobMessage] = TypeAdapter(_AnyMessage)


def read(text: bytes) -> JobMessage:
    return _READER.validate_json(text)
