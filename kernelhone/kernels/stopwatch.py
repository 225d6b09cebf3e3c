"""Times versions of one call against each other, in turns, so that drift falls on all alike."""

import statistics
from dataclasses import dataclass, field

from kernelhone.sandbox.messages import Call, Times
from kernelhone.sandbox.workers import Worker

MAX_LOSS = 1.02
# Differences below this are within the resolution of device events.
RESOLUTION_US = 0.5
_TURN_US = 5000
_MAX_LEAD_US = 20_000


@dataclass(eq=False)
class Contender:
    """Each list has one entry a turn, per call. `clock_us` is by the orchestrator's clock, overheads included."""

    worker: Worker
    variant: str | None = None
    device_us: list[float] = field(default_factory=list)
    host_us: list[float] = field(default_factory=list)
    clock_us: list[float] = field(default_factory=list)
    warm: Times | None = None

    def warm_up(self, call: Call) -> Times:
        self.warm = self.warm or self.worker.warm_up(call, self.variant)
        return self.warm

    @property
    def median_us(self) -> float:
        return statistics.median(self.device_us)


def race(call: Call, contenders: list[Contender], turns: int) -> None:
    host_us = device_us = 0.0
    for contender in contenders:
        warm = contender.warm_up(call)
        host_us, device_us = max(host_us, statistics.median(warm.host_us)), max(device_us, min(warm.device_us))
    lead_us = min(_MAX_LEAD_US, 2 * host_us + 100)
    calls = max(4, min(25, int(_TURN_US / (lead_us + device_us))))
    for turn in range(turns):
        for contender in contenders[:: -1 if turn % 2 else 1]:
            times = contender.worker.time(call, calls, lead_us, contender.variant)
            # A host that stalls past the lead only ever adds time, so the lower quartile is the steadier figure.
            contender.device_us.append(sorted(times.device_us)[calls // 4])
            contender.host_us.append(statistics.median(times.host_us))
            contender.clock_us.append(times.elapsed_s * 1e6 / calls)
