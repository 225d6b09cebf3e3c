"""Finds races in the loads and stores of an interpreted launch, whose programs run in turn and so never collide."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime import guarded_memory

_MAX_ELEMENTS = 1 << 24


@dataclass
class _Load:
    program: int
    addresses: Any
    lowest: int
    highest: int


@dataclass
class _Store:
    program: int
    addresses: Any
    bits: Any


@dataclass
class _Log:
    loads: list[_Load] = field(default_factory=list)
    stores: list[_Store] = field(default_factory=list)
    # Each program's number, by its index in the grid.
    programs: dict[tuple[int, ...], int] = field(default_factory=dict)
    elements: int = 0
    # Programs that take locks or count arrivals may share plain memory safely.
    locked: bool = False


_log: _Log | None = None
_collected_loads: list[Any] | None = None


@contextlib.contextmanager
def collecting_loads() -> Iterator[list[Any]]:
    """Yields a list that receives the addresses of every load inside the block."""
    global _collected_loads
    _collected_loads = []
    try:
        yield _collected_loads
    finally:
        _collected_loads = None


def note(kind: str, program: tuple[int, ...], addresses: Any, bits: Any) -> None:
    if kind == "load" and _collected_loads is not None:
        _collected_loads.append(addresses)
    arena = guarded_memory.current_arena()
    if arena is None or _log is None:
        return
    if kind == "lock":
        _log.locked = True
        return
    if not addresses.size:
        return
    if kind == "load":
        ends = int(addresses.min()), int(addresses.max())
        arena.note_read(ends)
    _log.elements += addresses.size
    if _log.elements > _MAX_ELEMENTS:
        return
    number = _log.programs.setdefault(program, len(_log.programs))
    if kind == "load":
        _log.loads.append(_Load(number, addresses, *ends))
    else:
        _log.stores.append(_Store(number, addresses, bits))


def _integers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _joined(arrays: list[Any]) -> torch.Tensor:
    return torch.cat([torch.from_numpy(array) for array in arrays])


def _program_of_each_address(accesses: list[_Load] | list[_Store]) -> torch.Tensor:
    counts = _integers([access.addresses.size for access in accesses])
    return _integers([access.program for access in accesses]).repeat_interleave(counts)


def _loads_near(stored: torch.Tensor, loads: list[_Load]) -> list[_Load]:
    """The loads whose range of addresses includes a stored one. Most read only inputs, and cannot race."""
    starts = torch.searchsorted(stored, _integers([load.lowest for load in loads]))
    ends = torch.searchsorted(stored, _integers([load.highest for load in loads]), right=True)
    return [load for load, is_near in zip(loads, (starts < ends).tolist(), strict=True) if is_near]


def _has_race(log: _Log) -> bool:
    """Whether two programs store different bits at one address, or one loads what another stores."""
    if log.locked or len(log.programs) < 2 or not log.stores:
        return False
    stored, order = _joined([store.addresses for store in log.stores]).sort(stable=True)
    is_repeat, loads = stored.diff() == 0, _loads_near(stored, log.loads)
    if not loads and not is_repeat.any():
        return False
    writers, bits = _program_of_each_address(log.stores)[order], _joined([store.bits for store in log.stores])[order]
    if (is_repeat & (writers.diff() != 0) & (bits.diff() != 0)).any():
        return True
    if not loads:
        return False
    loaded, readers = _joined([load.addresses for load in loads]), _program_of_each_address(loads)
    # Programs ran in turn, so if an address has other writers than its reader, the first or the last is one.
    first_and_last = (torch.searchsorted(stored, loaded), torch.searchsorted(stored, loaded, right=True) - 1)
    positions = (position.clamp(0, len(stored) - 1) for position in first_and_last)
    return any(bool(((stored[at] == loaded) & (writers[at] != readers)).any()) for at in positions)


@contextlib.contextmanager
def one_launch() -> Iterator[None]:
    global _log
    log = _log = _Log()
    try:
        yield
    finally:
        _log = None
    if (arena := guarded_memory.current_arena()) and _has_race(log):
        arena.saw_race = True
