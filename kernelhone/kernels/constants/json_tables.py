"""Writes new values into the entry of a JSON table from which a launch got its configuration."""

import json
import math
from collections.abc import Iterator
from typing import Any

from kernelhone.evidence import Launch, Site
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Sources

_INDENTS = (4, 2, "\t", None)


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _objects(inner)


def _entry(table: Any, given: dict[str, Any], rows: int) -> dict[str, Any] | None:
    """The one object that holds the launch's values. Of several, it is the one whose key is nearest the call's rows."""
    fitting = [entry for entry in _objects(table) if entry and all(given.get(name) == entry[name] for name in entry)]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    for owner in _objects(table):
        if owner and all(key.isdecimal() for key in owner):
            nearest: dict[str, Any] = owner[min(owner, key=lambda key: abs(int(key) - rows))]
            if any(entry is nearest for entry in fitting):
                return nearest
    return None


def edited_table(
    code: Codebase, site: Site, launch: Launch, options: dict[str, int], changes: dict[str, int]
) -> Sources:
    """The site's table with those changes, or nothing unless one entry holds them all and the layout can be kept."""
    reaching = (capture for capture in site.captures if launch.kernel in (own.kernel for own in capture.launches))
    # A kernel that an earlier win wrote is in no capture.
    tensors = next(reaching, site.captures[0]).tensors
    rows = math.prod(tensors[0].shape[:-1]) if tensors else 1
    for file in (file for file in site.tables if file.endswith(".json")):
        try:
            table = json.loads(text := code.content(file).decode())
        except ValueError:
            continue
        indents = [indent for indent in _INDENTS if json.dumps(table, indent=indent) == text.rstrip("\n")]
        entry = _entry(table, launch.scalars | launch.constants | options, rows)
        if indents and entry and changes.keys() <= entry.keys():
            entry |= changes
            return {file: (json.dumps(table, indent=indents[0]) + text[len(text.rstrip("\n")) :]).encode()}
    return {}
