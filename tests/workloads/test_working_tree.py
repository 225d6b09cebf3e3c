"""Which of a working tree's files `verify --against` judges."""

import shutil
import sys

import pytest

from tests.repos import ADD, answer, kernelhone, make_repo, replaced, write

pytestmark = pytest.mark.no_gpu
MAIN = "import torch\nfrom ops import add\n\nadd(torch.randn(64), torch.randn(64))\n"


def against_head(repo):
    return kernelhone(repo, "verify", "--against", "HEAD", "--json", "--", sys.executable, "main.py")


def test_edit_that_is_reached_only_through_an_unchanged_file_is_judged(tmp_path):
    files = {"helpers.py": "from inner import same\n", "inner.py": "def same(x):\n    return x\n"}
    repo = make_repo(tmp_path, {"ops.py": ADD, "main.py": MAIN, **files})
    ops = "from helpers import same\n" + replaced(ADD, "return out", "return same(out)")
    write(repo, {"ops.py": ops, "inner.py": "def same(x):\n    return x + 1\n"})
    judged = answer(against_head(repo))
    assert judged["correct"] is False and sorted(judged["files"]) == ["inner.py", "ops.py"]


def test_untracked_file_that_the_baseline_imports_stays_on_both_sides(tmp_path):
    repo = make_repo(tmp_path, {"ops.py": (ops := "import generated\n" + ADD), "main.py": MAIN})
    write(repo, {"ops.py": replaced(ops, "x + y", "y + x"), "generated.py": "VERSION = 1\n"})
    judged = answer(against_head(repo))
    assert judged["correct"] and list(judged["files"]) == ["ops.py"]


def test_file_behind_a_folder_that_became_a_link_is_left_alone(tmp_path):
    repo = make_repo(tmp_path / "repo", {"ops.py": ADD, "main.py": MAIN, "lib/kernel.py": "OLD = 1\n"})
    write(elsewhere := tmp_path / "elsewhere", {"kernel.py": "NEW = 1\n"})
    shutil.rmtree(repo / "lib")
    (repo / "lib").symlink_to(elsewhere)
    assert "no change against HEAD that can be judged" in against_head(repo).stderr
    assert (elsewhere / "kernel.py").read_text() == "NEW = 1\n"
