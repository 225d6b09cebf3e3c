"""Writes calls to the folder of captures, within `capture_limit_gb`."""

from __future__ import annotations

import glob
import os
import shutil
from dataclasses import dataclass, field
from typing import Any

from .. import job
from ..runtime.compile_time import recording_graph
from . import cuda_graphs
from .serialize import NotCapturableError, Serialized


def _new_id() -> str:
    # A later run adds to the same folder, and may have the same process ids.
    return os.urandom(6).hex()


def free_bytes() -> float:
    # The workload's other processes write here too.
    used_bytes = sum(map(os.path.getsize, glob.glob(os.path.join(glob.escape(job.JOB["captures"]), "*/*/*.bin"))))
    return float(job.JOB["capture_limit_bytes"] - used_bytes)


@dataclass
class SavedCall:
    """A call on disk. Its parts are the call itself and its incoming gradients. `number` counts the site's calls."""

    number: int = 0
    calls: int = 0
    id: str = field(default_factory=_new_id)
    global_names: list[str] = field(default_factory=list)
    parts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    stored_bytes: int = 0
    failure: str = ""

    def save(self, part: str, value: object, limit_bytes: float) -> None:
        """Saves a part now, or at some replays of the CUDA graph that is being recorded."""
        try:
            serialized = Serialized(value, limit_bytes)
        except NotCapturableError as error:
            self.failure = str(error)
            return
        if not recording_graph():
            self.write(part, serialized)
            return
        replays = 0

        def write_late_values() -> None:
            nonlocal replays
            replays += 1
            if replays in (1, 4, 16, 64):
                self.write(part, serialized)

        cuda_graphs.on_each_replay(write_late_values)

    def write(self, part: str, serialized: Serialized) -> None:
        folder = os.path.join(job.JOB["captures"], self.id, part)
        self.stored_bytes += 0 if part in self.parts else serialized.stored_bytes
        self.parts[part] = serialized.tensors
        # The workload must not see this error: it might catch it, and go on with half a capture.
        try:
            serialized.write(folder)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            self.failure = f"its capture cannot be written in {folder}: {error.strerror}"

    def remove(self) -> None:
        shutil.rmtree(os.path.join(job.JOB["captures"], self.id), ignore_errors=True)
        self.calls = 0

    @property
    def is_usable(self) -> bool:
        return bool(self.calls and "call" in self.parts and not self.failure)

    def describe(self) -> dict[str, Any]:
        """A `protocol.CapturedGroup`."""
        described = {"id": self.id, "calls": self.calls, "number": self.number, "global_names": self.global_names}
        return described | {"tensors": self.parts["call"]}
