import json

import pytest

from kernelhone.errors import InputError
from kernelhone.ledger import FORMAT_VERSION, Ledger, Run
from kernelhone.settings import Settings
from tests.repos import git


@pytest.fixture
def ledger(add_repo):
    ledger = Ledger.create(add_repo)
    settings = Settings(shapes=["8=16"])
    ledger.save_run(Run(id=ledger.run_id, kind="optimize", command=["true"], cwd=".", settings=settings))
    return ledger


def test_ledger_hides_from_git(ledger):
    assert git(ledger.repo, "status", "--porcelain") == ""


def test_run_is_read_back_with_its_format_version(ledger):
    run = Ledger.find(ledger.repo, None).run()
    assert (run.format_version, run.settings.shapes) == (FORMAT_VERSION, [{8: 16}])


def test_newer_format_is_refused(ledger):
    (ledger.folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        ledger.run()


def test_damaged_file_is_named(ledger):
    (ledger.folder / "run.json").write_text("{")
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        ledger.run()


def test_unknown_run_lists_the_known(ledger):
    with pytest.raises(InputError, match=ledger.run_id):
        Ledger.find(ledger.repo, "../elsewhere")


def test_run_cannot_be_entered_twice(ledger):
    with ledger.locked(), pytest.raises(InputError, match="still going"), ledger.locked():
        pass


def test_discarding_a_run_keeps_the_others(ledger):
    Ledger.create(ledger.repo).discard()
    assert Ledger.find(ledger.repo, None).run_id == ledger.run_id
