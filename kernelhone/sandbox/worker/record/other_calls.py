"""Chooses which of a site's calls to keep beside the captures that are timed. The judge replays these as they were."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

# The first calls that differ at all in a size or a number are kept. After those, a call needs a new trait.
MAX_SIGNATURES = 48
# A call is charged at least this share of the budget, since each one takes time to replay.
_MIN_SHARE = 1 / 512
_LATER_CALLS = frozenset(8**power for power in range(1, 8))


class Chooser:
    """One site's choice, within a budget of bytes."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget_bytes = self.left_bytes = budget_bytes
        self._signatures: set[Hashable] = set()
        self._traits: set[Hashable] = set()

    def charge(self, stored_bytes: int) -> None:
        self.left_bytes -= max(stored_bytes, _MIN_SHARE * self._budget_bytes)

    def room_bytes(self, number: int, signature: Hashable, traits: Iterable[Hashable]) -> float:
        """Notes a call, and returns how many bytes it is worth. Half of the budget is only for new traits."""
        known = len(self._traits)
        self._traits.update(traits)
        is_new_signature = len(self._signatures) < MAX_SIGNATURES and signature not in self._signatures
        if is_new_signature:
            self._signatures.add(signature)
        if len(self._traits) > known:
            return self.left_bytes
        return self.left_bytes - self._budget_bytes / 2 if is_new_signature or number in _LATER_CALLS else 0
