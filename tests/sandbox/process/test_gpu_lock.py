import contextlib
import fcntl
import subprocess
import sys
import tempfile
import threading

import pytest

from kernelhone import cancel
from kernelhone.sandbox.process import gpu_leases, gpu_lock
from tests.models import wait_until
from tests.repos import environment

HOLD = "from kernelhone.sandbox.process import gpu_lock\nwith gpu_lock.{}():\n    print(flush=True)\n    input()"


@pytest.fixture(autouse=True)
def own_locks(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@contextlib.contextmanager
def other_run(how="held", **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD.format(how)], env=environment(**variables), **pipes) as process:
        process.stdout.readline()
        yield
        process.kill()


def is_taken(drained=False):
    (given_up := threading.Event()).set()
    try:
        with cancel.when(given_up), gpu_lock.held(drained):
            return False
    except cancel.Cancelled:
        return True


def test_card_is_taken_while_another_run_times_and_free_once_that_is_killed():
    with other_run():
        assert is_taken()
    assert not is_taken()


def test_run_on_another_card_holds_nobody_up():
    with other_run(CUDA_VISIBLE_DEVICES="1,0"):
        assert not is_taken()


def test_holder_does_not_wait_for_itself():
    with gpu_lock.held():
        assert not is_taken()


def test_suspended_holder_is_given_up_on(monkeypatch):
    monkeypatch.setattr(gpu_lock, "_PATIENCE_S", 0.05)
    with other_run(), gpu_lock.held():
        assert not is_taken()


def test_workload_waits_for_a_timing_and_then_shares_the_card(tmp_path):
    wanted = tmp_path / "gpu-1.use.wanted"
    with gpu_leases.served(tmp_path):
        with other_run():
            wanted.touch()
            threading.Event().wait(0.1)
            assert wanted.exists()
        wait_until(wanted.with_suffix(".granted").exists)
        assert not is_taken()


def test_workload_loses_its_share_when_another_run_times(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_leases, "_LEASE_S", 600)
    (wanted := tmp_path / "gpu-1.use.wanted").touch()
    with gpu_leases.served(tmp_path):
        wait_until(wanted.with_suffix(".granted").exists)
        with other_run():
            wait_until(lambda: not wanted.with_suffix(".granted").exists())


def test_workload_has_the_card_alone_only_while_it_renews_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_leases, "_LEASE_S", 600)
    (wanted := tmp_path / "gpu-1.time.wanted").touch()
    with gpu_leases.served(tmp_path):
        wait_until(wanted.with_suffix(".granted").exists)
        assert is_taken()
        monkeypatch.setattr(gpu_leases, "_LEASE_S", 0.05)
        wait_until(lambda: not is_taken())
        assert not wanted.with_suffix(".granted").exists()


def test_untimed_work_that_has_waited_long_gets_an_intermission(monkeypatch):
    monkeypatch.setattr(gpu_lock, "_STARVED_S", 0)
    monkeypatch.setattr(gpu_lock, "_INTERMISSION_S", 600)
    with gpu_lock.used():
        pass
    assert is_taken()
    monkeypatch.setattr(gpu_lock, "_INTERMISSION_S", 1)
    assert not is_taken()


def test_only_a_timing_that_wants_the_card_drained_waits_for_untimed_work():
    with other_run("used"):
        assert (is_taken(), is_taken(drained=True)) == (False, True)
    assert not is_taken(drained=True)


def test_untimed_work_waits_for_a_timing_and_not_for_its_like():
    (given_up := threading.Event()).set()
    with other_run("used"), cancel.when(given_up), gpu_lock.used():
        assert not is_taken()
    with other_run(), cancel.when(given_up), pytest.raises(cancel.Cancelled), gpu_lock.used():
        pass


def test_untimed_work_that_goes_on_is_given_up_on(monkeypatch):
    monkeypatch.setattr(gpu_lock, "_DRAIN_S", 0.05)
    with other_run("used"), gpu_lock.held(drained=True):
        assert not is_taken()


def test_run_that_gives_the_card_up_cannot_take_it_again_ahead_of_one_that_waits(monkeypatch):
    polled, order = threading.Event(), []
    monkeypatch.setattr(gpu_lock, "_POLL_S", 0.2)
    monkeypatch.setattr(gpu_lock, "_QUEUE_S", 600)
    monkeypatch.setattr(cancel, "check", polled.set)

    def time_once():
        with gpu_lock.held():
            order.append("waiting")

    with gpu_lock.held():
        (other := threading.Thread(target=time_once)).start()
        polled.wait()
    with gpu_lock.held():
        order.append("returning")
    other.join()
    assert order == ["waiting", "returning"]


def test_run_that_is_suspended_while_it_waits_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(gpu_lock, "_QUEUE_S", 0.05)
    with contextlib.ExitStack() as stack:
        assert gpu_lock._try_lock(gpu_lock._opened(stack, "queue"), fcntl.LOCK_EX)
        with cancel.within(60), gpu_lock.held():
            assert not gpu_lock._try_lock(gpu_lock._opened(stack, "timing"), fcntl.LOCK_SH)
