"""What was tuned and timed, kept for later runs and other processes. Losing it costs only time."""

import contextlib
import hashlib
import json
import math
import os
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelhone.evidence import Ceilings, Model

FORMAT_VERSION = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS choices (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS times (name TEXT, key TEXT UNIQUE, value TEXT);
"""


class Measured(Model):
    """One call of a function, with `source` the digest of its code."""

    name: str
    source: str
    device: str
    shapes: list[list[int]]
    item_bytes: list[int]
    time_us: float
    ceilings: Ceilings | None = None
    # For each byte of its arguments.
    traffic: float = 1

    @property
    def stored_bytes(self) -> int:
        return sum(math.prod(shape) * size for shape, size in zip(self.shapes, self.item_bytes, strict=True))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def location() -> Path:
    """Each format has a file of its own, so that releases can share a machine."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return folder / "kernelhone" / f"tuning-{FORMAT_VERSION}.sqlite"


@contextlib.contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    location().parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(location(), timeout=10)) as connection, connection:
        connection.executescript(_TABLES)
        yield connection


def _run(statement: str, *values: str) -> list[str]:
    try:
        with _opened() as connection:
            return [each for (each,) in connection.execute(statement, values)]
    except (sqlite3.Error, OSError) as error:
        warnings.warn(f"the tuning cache {location()} cannot be used: {error}", stacklevel=1)
        return []


def recall(key: str) -> Any:
    return next(map(json.loads, _run("SELECT value FROM choices WHERE key = ?", key)), None)


def remember(key: str, value: Any) -> None:
    _run("REPLACE INTO choices VALUES (?, ?)", key, json.dumps(value))


def note(call: Measured) -> None:
    key = digest(call.name, call.source, call.device, call.shapes, call.item_bytes)
    _run("REPLACE INTO times VALUES (?, ?, ?)", call.name, key, call.model_dump_json())


def times_of(name: str) -> list[Measured]:
    """The newest last."""
    return list(map(Measured.model_validate_json, _run("SELECT value FROM times WHERE name = ? ORDER BY rowid", name)))
