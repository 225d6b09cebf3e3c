"""Times versions of one call against each other, in turns, so that drift falls on all alike."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.protocol import Call, Times
from kernelhone.sandbox.worker_client import Worker

MAX_LOSS = 1.02
# Differences below this are within the resolution of device events.
RESOLUTION_US = 0.5
_TURN_US = 5000
_MAX_LEAD_US = 20_000
# A turn that is this much slower than its variant's best met someone else's work on the device.
_DISTURBED = 1.25
_CLEAR_GAIN = 1.05
_TURNS_TO_BE_CLEAR = 2


@dataclass(eq=False)
class TimedVariant:
    """One version and its timings.

    Each list has one entry for each turn, which is the time of one call. `clock_us` is by the orchestrator's clock,
    overheads included. If `keeps_choices` is set, autotuners take their latest choices and do not choose anew.
    """

    worker: Worker
    variant: str | None = None
    keeps_choices: bool = False
    device_us: list[float] = field(default_factory=list)
    host_us: list[float] = field(default_factory=list)
    clock_us: list[float] = field(default_factory=list)
    warm: Times | None = None

    def warm_up(self, call: Call) -> Times:
        self.warm = self.warm or self.worker.warm_up(call, self.variant, self.keeps_choices)
        return self.warm

    @property
    def median_us(self) -> float:
        return statistics.median(self.device_us)

    def take_turn(self, call: Call, calls: int, lead_us: float) -> None:
        times = self.worker.time(call, calls, lead_us, self.variant)
        # A host that stalls past the lead only ever adds time, so the lower quartile is the steadier figure.
        self.device_us.append(sorted(times.device_us)[calls // 4])
        self.host_us.append(statistics.median(times.host_us))
        self.clock_us.append(times.elapsed_s * 1e6 / calls)

    def drop_disturbed_turn(self) -> bool:
        if (worst_us := max(self.device_us)) <= min(self.device_us) * _DISTURBED + RESOLUTION_US:
            return False
        turn = self.device_us.index(worst_us)
        del self.device_us[turn], self.host_us[turn], self.clock_us[turn]
        return True


def clearly_gains(pair: list[TimedVariant]) -> bool:
    """Whether the second's slowest turn is so far ahead of the first's fastest that more turns would show no loss."""
    old, new = (variant.device_us for variant in pair)
    return len(new) >= _TURNS_TO_BE_CLEAR and max(new) * _CLEAR_GAIN < min(old)


def time_interleaved(
    call: Call,
    variants: list[TimedVariant],
    turns: int,
    is_over: Callable[[list[TimedVariant]], bool] = lambda _: False,
    has_lead: bool = True,
) -> None:
    """Times the variants in alternating order, and then repeats the turns that were disturbed.

    With a lead, the GPU spins before each call, so that the host has queued the call's work by the time that it starts.
    """
    with gpu_lock.held():
        warm = [variant.warm_up(call) for variant in variants]
        lead_us = min(_MAX_LEAD_US, 2 * max(statistics.median(times.host_us) for times in warm) + 100)
        call_us = [min(times.device_us) for times in warm]
        # A long call varies little, so that one or two will do.
        fewest = max(1, min(4, int(4 * _TURN_US / (min(call_us) + 1))))
        calls = max(fewest, min(25, int(_TURN_US / (lead_us + max(call_us)))))
        lead_us = lead_us if has_lead else 0
        for turn in range(turns):
            for variant in reversed(variants) if turn % 2 else variants:
                variant.take_turn(call, calls, lead_us)
            if is_over(variants):
                break
        for variant in variants * turns:
            if variant.drop_disturbed_turn():
                variant.take_turn(call, calls, lead_us)
