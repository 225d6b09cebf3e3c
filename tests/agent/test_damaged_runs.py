import sqlite3
import sys

import pytest

from kernelhone.agent import checkpoints, runner, runs
from kernelhone.agent.proposers.base import Proposal
from kernelhone.errors import CodeError, StorageError
from kernelhone.evals.judge import gates
from kernelhone.ledger import Ledger, Skip
from kernelhone.manifest import Manifest
from kernelhone.records import Origin
from tests.publish import ledgers
from tests.repos import ADD


class Commuting:
    def propose(self, context):
        return Proposal(
            "commute", Origin(proposer="script", move="edit"), None, {"ops.py": ADD.replace("x + y", "y + x").encode()}
        )


@pytest.mark.no_gpu
def test_run_survives_a_full_disk_in_a_worker_and_then_damage_to_all_its_work(add_repo, monkeypatch):
    def meet_a_full_disk(case):
        raise CodeError("OSError: [Errno 28] No space left on device")

    with monkeypatch.context() as full, pytest.raises(StorageError, match="No space left"):
        full.setitem(gates.GATES, "correctness", meet_a_full_disk)
        runs.start(
            runs.Request("optimize", add_repo, [sys.executable, "main.py"], {"isolation": False}), print, Commuting()
        )
    ledger, logged = Ledger.find(add_repo, None), []
    assert ledger.candidate(1).is_pending
    for file in [*ledger.captures.rglob("*.bin"), ledger.pinned / "ops.py", ledger.checkpoints]:
        file.write_bytes(b"junk" * 5)
    run = ledger.run()
    # Nothing more is proposed, and the candidate under way must still be finished.
    run.passes.append(Skip(site=ledger.candidate(1).site, why="that was all"))
    ledger.save_run(run)
    runs.resume(add_repo, None, None, logged.append)
    assert [candidate.ruling.verdict for candidate in ledger.candidates()] == ["unmeasured"]
    assert sum("made again" in line for line in logged) == 2 and ledger.patch.exists()


def stopped(repo, candidates):
    profile = ledgers.interpreted()
    ledger = ledgers.save(repo, candidates, profile=profile, command=[sys.executable, "main.py"])
    ledger.captures.mkdir()
    (ledger.captures / "0.bin").write_bytes(b"tensor")
    Manifest(ledger.captures).record()
    return ledger


def test_search_does_not_reopen_after_the_verdict_when_the_checkpoints_are_lost(add_repo):
    ledger = stopped(add_repo, [ledgers.win(1, "layer_norm", "wider blocks")])
    with runner.opened(ledger, ledger.run(), print, proposer=object()) as graph_runner:
        graph_runner.finish()
    assert (ledger.run().verdict, len(ledger.candidates()), ledger.run().passes) == ("accepted", 1, [])


def test_capture_that_is_damaged_during_a_run_is_no_verdict(add_repo, monkeypatch):
    ledger = stopped(add_repo, [ledgers.candidate(1, "layer_norm", "wider blocks")])

    def read_the_capture(case):
        (ledger.captures / "0.bin").write_bytes(b"")
        raise CodeError("EOFError: Ran out of input")

    monkeypatch.setitem(gates.GATES, "correctness", read_the_capture)
    with (
        pytest.raises(StorageError, match=r"0\.bin is damaged"),
        runner.opened(ledger, ledger.run(), print) as graph_runner,
    ):
        graph_runner.finish()
    assert ledger.candidate(1).is_pending


def test_checkpoint_that_cannot_be_decoded_is_dropped(tmp_path):
    file, logged = tmp_path / "checkpoints.sqlite", []
    with checkpoints.opened(file, "a", logged.append) as saver:
        saver.setup()
    with sqlite3.connect(file) as connection:
        connection.execute("INSERT INTO checkpoints VALUES ('a', '', '1', NULL, 'msgpack', x'c1', '{}')")
    connection.close()
    with checkpoints.opened(file, "a", logged.append) as saver:
        assert saver.get({"configurable": {"thread_id": "a"}}) is None
    assert len(logged) == 1
