"""Kernels in an installed package are worked on in a private copy."""

import sys
from pathlib import Path

import pytest

from tests.repos import ADD, RUN_ADD, answer, git, kernelhone, make_repo, replaced, tree, write

pytestmark = pytest.mark.no_gpu
PACKAGE = {"theirs/__init__.py": "from theirs.ops import DEVICE, add\n", "theirs/ops.py": ADD}
MAIN = RUN_ADD.replace("from ops", "from theirs")


@pytest.fixture
def installed(tmp_path):
    write(tmp_path / "site-packages", PACKAGE)
    return tmp_path / "site-packages"


def test_patch_is_against_the_packages_source_and_can_be_used_at_once(tmp_path, installed):
    repo, before = make_repo(tmp_path / "app", {"main.py": MAIN}), tree(installed)
    command = ["--", f"PYTHONPATH={installed}", sys.executable, "main.py"]
    result = answer(kernelhone(repo, "optimize", "--json", *command))
    assert result["verdict"] == "unmeasured" and tree(installed) == before and not git(repo, "status", "--short")
    upstream = make_repo(tmp_path / "upstream", PACKAGE)
    git(upstream, "apply", result["patch"])
    patched = (upstream / "theirs/ops.py").read_text()
    assert patched != ADD and Path(result["packages"], "theirs/ops.py").read_text() == patched

    write(upstream, {"theirs/ops.py": replaced(ADD, "x + y", "x - y")})
    write(repo, {"wrong.patch": git(upstream, "diff")})
    assert answer(kernelhone(repo, "verify", "wrong.patch", "--json", *command))["correct"] is False


def test_checkout_of_the_package_stands_in_for_the_installed_one(tmp_path, installed):
    checkout = make_repo(tmp_path / "checkout", {f"src/{file}": text for file, text in PACKAGE.items()})
    write(tmp_path / "app", {"main.py": MAIN})
    command = ["--", f"PYTHONPATH={installed}", sys.executable, str(tmp_path / "app/main.py")]
    (site,) = answer(kernelhone(checkout, "profile", "--json", *command))["sites"]
    assert site["root"] == {"file": "src/theirs/ops.py", "name": "add"} and site["captures"]
