"""Shares a batch's time, tokens and money among its searches."""

import threading
from dataclasses import dataclass
from typing import Any

from kernelhone.agent.batch.jobs import Journal, OutOfTimeError
from kernelhone.batches import SiteOutcome
from kernelhone.conversations import Usage

# The share of a batch's time that goes to searches. The rest is for judging what they found.
SEARCH_SHARE = 0.7
# A shorter search would be all start-up.
_MIN_SEARCH_S = 90


def search_key(outcome: SiteOutcome) -> str:
    return f"search {outcome.site}"


@dataclass(frozen=True)
class _Reservation:
    tokens: int
    money: float


class Budget:
    def __init__(self, journal: Journal, slot_count: int) -> None:
        self._journal, self._slot_count, self._lock = journal, slot_count, threading.Lock()
        outcomes = journal.batch.outcomes
        self._expected_gains = {outcome.site: outcome.promise for outcome in outcomes if outcome.needs_search}
        self._spent = Usage()
        self._reserved: dict[str, _Reservation] = {}
        for outcome in outcomes:
            if not (job := journal.batch.jobs.get(search_key(outcome))):
                continue
            if outcome.settled_in:
                self._spent += journal.store.ledger(job.run).usage()
            elif run := journal.stored(job):
                self._hold(outcome, run.settings.token_limit, run.settings.cost_limit or 0)

    def _share(self, outcome: SiteOutcome) -> float:
        return outcome.promise / sum((self._expected_gains | {outcome.site: outcome.promise}).values())

    def time_s(self, outcome: SiteOutcome) -> float:
        """The time for a site's search: its share, by expected gain, of the time that all slots have left."""
        batch = self._journal.batch
        left_s = batch.search_until_s - self._journal.spent_s
        return min(
            max(_MIN_SEARCH_S, left_s * self._slot_count * self._share(outcome)), batch.settings.site_budget, left_s
        )

    def reserve(self, outcome: SiteOutcome) -> dict[str, Any]:
        """Returns the limits of a site's search. No other search gets what this one may spend, until `release`."""
        settings = self._journal.batch.settings
        with self._lock:
            if (time_s := self.time_s(outcome)) <= 0:
                raise OutOfTimeError
            # Split evenly, a small limit would buy no site a single reply. So the first sites get at least this.
            share = max(self._share(outcome), 1 / (2 * self._slot_count))
            reserved_tokens = sum(reservation.tokens for reservation in self._reserved.values())
            reserved_money = sum(reservation.money for reservation in self._reserved.values())
            tokens = int(share * max(0, settings.token_limit - self._spent.tokens - reserved_tokens))
            money = share * max(0, (settings.cost_limit or 0) - (self._spent.cost(settings) or 0) - reserved_money)
            self._hold(outcome, tokens, money)
        return {"budget": time_s, "token_limit": tokens, "cost_limit": settings.cost_limit and money}

    def _hold(self, outcome: SiteOutcome, tokens: int, money: float) -> None:
        self._expected_gains = {site: gain for site, gain in self._expected_gains.items() if site != outcome.site}
        self._reserved[str(outcome.site)] = _Reservation(tokens, money)

    def release(self, outcome: SiteOutcome, usage: Usage) -> None:
        with self._lock:
            self._hold(outcome, 0, 0)
            self._spent += usage
