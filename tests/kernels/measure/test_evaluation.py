from kernelhone.errors import WorkerLostError
from kernelhone.kernels.measure.interleaved_timing import TimedVariant
from kernelhone.kernels.tuning.evaluate import Evaluator
from kernelhone.sandbox.protocol import Times

TIMES_US = {None: 100, "early": 80, "slow": 5000, "late": 90}


class Crashing:
    """A worker that forgets what it has warmed up when a variant ends it."""

    def __init__(self):
        self.warm, self.timed = set(), set()

    def warm_up(self, call, variant=None, keeps_choices=False):
        if variant == "crash":
            self.warm.clear()
            raise WorkerLostError("its worker died")
        self.warm.add(variant)
        return Times(device_us=[TIMES_US[variant]], host_us=[1])

    def time(self, call, calls, lead_us, variant):
        assert variant in self.warm
        self.timed.add(variant)
        return Times(device_us=[TIMES_US[variant]] * calls, host_us=[1] * calls)


def test_variant_that_crashes_or_is_far_behind_costs_the_others_nothing():
    worker = Crashing()
    others = [TimedVariant(worker, name) for name in ("early", "crash", "slow", "late")]
    Evaluator(None, worker, None, None)._time_rounds(None, TimedVariant(worker), others)
    assert [min(timing.device_us, default=None) for timing in others] == [80, None, 5000, 90]
    assert worker.timed == {None, "early", "late"}
