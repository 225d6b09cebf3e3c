import sys

import pytest

from kernelhone.errors import InputError
from kernelhone.ledger import Ledger
from kernelhone.sandbox.repo import mirror
from kernelhone.sandbox.repo.command import Command
from kernelhone.sandbox.repo.snapshot import MAX_DATA_FILES, MAX_PINNED_FILE_BYTES
from kernelhone.sandbox.repo.workspace import Workspaces
from tests.repos import tree, write


def test_source_is_pinned_and_data_and_keys_are_not(add_repo):
    data = {f"data/{number}.png": "" for number in range(MAX_DATA_FILES + 1)}
    write(add_repo, data | {"weights.bin": bytes(MAX_PINNED_FILE_BYTES + 1), "env/pyvenv.cfg": "", "env/a.py": ""})
    write(add_repo, {".gitignore": "data\nvendor", "data/get.py": "", "vendor/a/b.py": "", "notes.txt": "", ".env": ""})
    pinned = tree(Workspaces(Ledger.create(add_repo)).base)
    assert set(pinned) == {"ops.py", "main.py", ".gitignore", "notes.txt", "data/get.py", "vendor/a/b.py"}


def test_base_stays_pinned_while_the_checkout_changes(add_repo):
    ledger = Ledger.create(add_repo)
    pinned = Workspaces(ledger).read(["ops.py"])
    write(add_repo, {"ops.py": "changed"})
    assert Workspaces(ledger).read(["ops.py"]) == pinned


def test_nothing_is_written_through_a_link(add_repo, tmp_path):
    write(tmp_path, {"library/tool.py": "mine"})
    (add_repo / "library").symlink_to("../library")
    with pytest.raises(InputError, match="link"):
        mirror.create(Workspaces(Ledger.create(add_repo)), tmp_path / "root", {"library/tool.py": b"theirs"})
    assert (tmp_path / "library/tool.py").read_text() == "mine"


def test_paths_in_the_command_lead_into_the_mirror(add_repo, tmp_path):
    workspace = mirror.create(Workspaces(Ledger.create(add_repo)), tmp_path / "root", {})
    kept = [sys.executable, "--data=../far/data.bin", "./ops.py", "org/model", "/dev/null", "https://example.com/a"]
    command = Command.parse(["env", "A=1", *kept, f"{add_repo}/main.py::test", f"out={tmp_path}/new"], add_repo)
    assert command.variables == {"A": "1"}
    moved = [f"{workspace}/main.py::test", f"out={workspace.parent}/new"]
    assert command.words_in(add_repo, add_repo, workspace) == kept + moved
    assert command.words_in(add_repo, add_repo, add_repo) == command.words


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nnodes=2 --nproc_per_node=2 train.py",
        "python -m torch.distributed.run --nnodes 1:4 train.py",
        "accelerate launch --num_machines 4 train.py",
    ],
)
def test_launch_on_several_machines_is_refused(tmp_path, line):
    with pytest.raises(InputError, match="several machines"):
        Command.parse(line.split(), tmp_path)
