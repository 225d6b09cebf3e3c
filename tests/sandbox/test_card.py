import contextlib
import subprocess
import sys
import tempfile
import threading

import pytest

from kernelhone import cancel
from kernelhone.sandbox import card
from tests.models import wait_until
from tests.repos import environment

HOLD = "from kernelhone.sandbox import card\nwith card.held():\n    print(flush=True)\n    input()"


@pytest.fixture(autouse=True)
def own_locks(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@contextlib.contextmanager
def other_run(**variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], env=environment(**variables), **pipes) as process:
        process.stdout.readline()
        yield
        process.kill()


def is_taken():
    (given_up := threading.Event()).set()
    try:
        with cancel.when(given_up):
            card.wait()
    except cancel.Cancelled:
        return True
    return False


def test_card_is_taken_while_another_run_times_and_free_once_that_is_killed():
    with other_run():
        assert is_taken()
    assert not is_taken()


def test_run_on_another_card_holds_nobody_up():
    with other_run(CUDA_VISIBLE_DEVICES="1,0"):
        assert not is_taken()


def test_holder_does_not_wait_for_itself():
    with card.held():
        assert not is_taken()


def test_suspended_holder_is_given_up_on(monkeypatch):
    monkeypatch.setattr(card, "_PATIENCE_S", 0.05)
    with other_run(), card.held():
        assert not is_taken()


def test_workload_gets_the_card_in_its_turn_and_keeps_it_while_any_process_has_a_claim(tmp_path):
    first, second = (tmp_path / f"card-{pid}.wanted" for pid in (1, 2))
    with card.lent(tmp_path):
        with other_run():
            first.touch()
            threading.Event().wait(0.1)
            assert first.exists()
        second.touch()
        wait_until(lambda: not first.exists() and not second.exists())
        first.with_suffix(".granted").unlink()
        threading.Event().wait(0.1)
        assert is_taken()
        second.with_suffix(".granted").unlink()
        wait_until(lambda: not is_taken())
