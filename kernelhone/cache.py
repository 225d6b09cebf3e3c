"""The tuning cache: what was tuned and timed, kept for later runs and other processes. Losing it costs only time."""

import contextlib
import hashlib
import json
import math
import os
import sqlite3
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kernelhone.evidence import Ceilings, Model

FORMAT_VERSION = 1
_MAX_LESSONS = 2000
_Row = TypeVar("_Row")
_TABLES = """
CREATE TABLE IF NOT EXISTS choices (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS times (name TEXT, key TEXT UNIQUE, value TEXT);
CREATE TABLE IF NOT EXISTS lessons (device TEXT, key TEXT UNIQUE, value TEXT);
"""


class Measured(Model):
    """The time of one call of a function. `source` is the digest of the function's code."""

    name: str
    source: str
    device: str
    shapes: list[list[int]]
    item_bytes: list[int]
    time_us: float
    ceilings: Ceilings | None = None
    # The bytes that the call moves for each byte of its arguments.
    traffic: float = 1

    @property
    def stored_bytes(self) -> int:
        return sum(math.prod(shape) * size for shape, size in zip(self.shapes, self.item_bytes, strict=True))


class Lesson(Model):
    """How one candidate fared. `traits` describe its site. `idea`, `outcome` and `diff` may quote its code."""

    repo: str
    device: str
    site: str
    traits: list[str]
    # The built-in rewrites that it used.
    rewrites: list[str]
    is_win: bool
    speedup: float | None
    idea: str
    outcome: str
    diff: str


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def location() -> Path:
    """The cache's file. Each format has a file of its own, so that releases can share a machine."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return folder / "kernelhone" / f"tuning-{FORMAT_VERSION}.sqlite"


@contextlib.contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    location().parent.mkdir(parents=True, exist_ok=True)
    # Lessons hold the user's code.
    with contextlib.suppress(OSError):
        location().touch()
        location().chmod(0o600)
    with contextlib.closing(sqlite3.connect(location(), timeout=10)) as connection, connection:
        connection.executescript(_TABLES)
        yield connection


def _run(statement: str, *values: str) -> list[str]:
    try:
        with _opened() as connection:
            return [value for (value,) in connection.execute(statement, values)]
    except (sqlite3.Error, OSError) as error:
        warnings.warn(f"the tuning cache {location()} cannot be used: {error}", stacklevel=1)
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            # The next use makes a new one.
            with contextlib.suppress(OSError):
                location().unlink()
        return []


def _readable(rows: list[str], parse: Callable[[str], _Row]) -> Iterator[_Row]:
    """Parses the rows and skips the damaged ones, which are replaced when they are measured again."""
    for row in rows:
        with contextlib.suppress(ValueError, TypeError):
            yield parse(row)


def recall(key: str) -> Any:
    """The value that `remember` stored under the key, or None."""
    return next(_readable(_run("SELECT value FROM choices WHERE key = ?", key), json.loads), None)


def remember(key: str, value: Any) -> None:
    _run("REPLACE INTO choices VALUES (?, ?)", key, json.dumps(value))


def note(call: Measured) -> None:
    """Stores a call's time, in place of any earlier time of the same call."""
    key = digest(call.name, call.source, call.device, call.shapes, call.item_bytes)
    _run("REPLACE INTO times VALUES (?, ?, ?)", call.name, key, call.model_dump_json())


def times_of(name: str) -> list[Measured]:
    """The stored times of a function, with the newest last."""
    rows = _run("SELECT value FROM times WHERE name = ? ORDER BY rowid", name)
    return list(_readable(rows, Measured.model_validate_json))


def keep_lesson(lesson: Lesson) -> None:
    key = digest(lesson.repo, lesson.device, lesson.site, lesson.idea)
    _run("REPLACE INTO lessons VALUES (?, ?, ?)", lesson.device, key, lesson.model_dump_json())
    _run(f"DELETE FROM lessons WHERE rowid <= (SELECT MAX(rowid) FROM lessons) - {_MAX_LESSONS}")


def lessons_on(device: str) -> list[Lesson]:
    """The lessons that were learned on that GPU, with the newest first."""
    rows = _run("SELECT value FROM lessons WHERE device = ? ORDER BY rowid DESC", device)
    return list(_readable(rows, Lesson.model_validate_json))
