import pytest

from kernelhone.sandbox.worker.record.cupti import Event, summarize


@pytest.mark.parametrize(("queued_before_ns", "idle_us"), [(0, 27), (4000, 15), (50_000, 0)])
def test_gap_is_idle_only_until_the_host_has_queued_the_next_kernel(queued_before_ns, idle_us):
    starts = range(100_000, 180_000, 10_000)
    events = [Event(start, 1000, "kernel", start - queued_before_ns) for start in starts]
    summary = summarize(events, [], {"kernel"})
    assert (summary["busy_us"], summary["idle_us"]) == (3, idle_us)
