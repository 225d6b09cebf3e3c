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


def wait_for_ever():
    while True:
        cancel.check()
        time.sleep(0.01)


def test_steps_keep_the_callers_deadline():
    left = []
    with cancel.within(1000):
        cancel.together([lambda: left.append(cancel.left_s())])
    assert 0 < left[0] <= 1000


def test_inner_block_cannot_extend_a_deadline():
    with cancel.within(0.02), cancel.within(1000), pytest.raises(cancel.OutOfTime):
        wait_for_ever()


@pytest.mark.parametrize(("usual_s", "optional_s"), [(0.02, 100), (100, 0.02)])
def test_optional_work_ends_at_its_allowance_or_where_required_work_needs_the_time(usual_s, optional_s):
    with cancel.within(400, optional_s):
        with cancel.optional(usual_s) as allowance:
            wait_for_ever()
        cancel.check()
    assert allowance.ran_out


def test_optional_work_does_not_hide_the_deadline():
    with cancel.within(0.02), pytest.raises(cancel.OutOfTime), cancel.optional(100):
        wait_for_ever()
