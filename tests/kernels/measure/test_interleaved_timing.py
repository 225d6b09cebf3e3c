import itertools

from kernelhone.kernels.measure.interleaved_timing import TimedVariant, clearly_gains, time_interleaved
from kernelhone.sandbox.protocol import Times


class Scripted:
    def __init__(self, *turns_us):
        self._turns_us = itertools.chain(turns_us, itertools.repeat(turns_us[-1]))

    def warm_up(self, call, variant, keeps_choices):
        return Times(device_us=[100], host_us=[1])

    def time(self, call, calls, lead_us, variant):
        return Times(device_us=[next(self._turns_us)] * calls, host_us=[1] * calls)


def timed_turns(old, new, *more):
    time_interleaved(None, pair := [TimedVariant(Scripted(*old)), TimedVariant(Scripted(*new))], 4, *more)
    return [variant.device_us for variant in pair]


def test_disturbed_turn_is_taken_again_on_either_side():
    assert timed_turns([100, 900, 101], [80, 81, 82, 700, 83]) == [[100, 101, 101, 101], [80, 81, 82, 83]]


def test_variant_that_stays_slow_keeps_its_slow_turns():
    assert timed_turns([100], [50, 200])[1] == [50, 200, 200, 200]


def test_only_a_clear_gain_ends_the_timing_early():
    assert [len(timed_turns([100], [time_us], clearly_gains)[1]) for time_us in (80, 98, 130)] == [2, 4, 4]


def test_host_time_of_a_call_that_synchronizes_is_true_only_without_a_lead():
    class Synchronizing(Scripted):
        def time(self, call, calls, lead_us, variant):
            return Times(device_us=[100] * calls, host_us=[lead_us + 100] * calls)

    for has_lead, host_us in ((True, 202), (False, 100)):
        time_interleaved(None, [timed := TimedVariant(Synchronizing(100))], 1, has_lead=has_lead)
        assert timed.host_us == [host_us]
