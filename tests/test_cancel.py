import threading
import time

import pytest

from kernelhone import cancel


def test_steps_run_at_once():
    meeting, met = threading.Barrier(2), []
    cancel.together([lambda: met.append(meeting.wait(30))] * 2)
    assert sorted(met) == [0, 1]


def test_error_of_a_step_is_raised():
    with pytest.raises(ZeroDivisionError):
        cancel.together([lambda: None, lambda: 1 / 0])


def test_cancelling_the_caller_stops_its_steps():
    stop, ended = threading.Event(), []

    def endless():
        stop.set()
        try:
            while True:
                cancel.check()
                time.sleep(0.01)
        finally:
            ended.append(True)

    with cancel.when(stop), pytest.raises(cancel.Cancelled):
        cancel.together([endless, endless])
    assert ended == [True, True]
