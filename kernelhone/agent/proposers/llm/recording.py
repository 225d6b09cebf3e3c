"""The replies of an earlier run, which stand in for a server."""

import contextlib
import json
from pathlib import Path

from kernelhone import limits
from kernelhone.conversations import Conversation, Message
from kernelhone.errors import InputError
from kernelhone.ledger import read


class Recording:
    """Reads a run's folder, or a copy of its `conversations`."""

    def __init__(self, folder: Path) -> None:
        folder = folder / "conversations" if (folder / "conversations").is_dir() else folder
        if not (files := sorted(folder.glob("*.json"))):
            raise InputError(f"--replay: {folder} holds no conversations", "Give a run's folder, .kernelhone/runs/RUN.")
        self._recorded = {(recorded.site, recorded.line): recorded for recorded in map(_read_conversation, files)}

    def began_after(self, site: str) -> int:
        """How many candidates there were when the model was first asked about the site."""
        return min((recorded.began_after for recorded in self._recorded.values() if recorded.site == site), default=0)

    def next_reply(self, conversation: Conversation) -> Message | None:
        recorded = self._recorded.get((conversation.site, conversation.line))
        return next(iter(recorded.replies[len(conversation.replies) :]), None) if recorded else None


def _read_conversation(file: Path) -> Conversation:
    try:
        content = limits.read_bytes(file, limits.MAX_REPLAY_BYTES)
        # `read` reports a file that is not JSON, but would call one that is nested too deeply damaged too.
        with limits.parsing(), contextlib.suppress(ValueError):
            json.loads(content)
        return read(file, Conversation)
    except (OSError, limits.LimitError) as error:
        raise InputError(f"--replay: cannot read {file}: {getattr(error, 'strerror', error)}") from None
