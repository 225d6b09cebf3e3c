"""Kernels in an installed package are worked on in a private copy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelhone.agent import runs
from kernelhone.agent.batch.from_run import adopt
from kernelhone.errors import InputError
from kernelhone.evidence import Package
from kernelhone.ledger import digests_of
from kernelhone.publish.summary import render_summary
from kernelhone.sandbox.repo import packages, patches
from tests.publish import ledgers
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


@pytest.mark.parametrize("names_its_path", [True, False])
def test_printed_steps_deliver_a_change_to_both_a_package_and_the_repository(tmp_path, names_its_path):
    before = {"theirs/__init__.py": b"N = 1\n", "src/ops.py": b"N = 1\n"}
    after = dict.fromkeys(before, b"N = 2\n")
    main = "import ops, os, theirs\nprint(ops.N, theirs.N, os.environ['NOTE'])\n"
    repo = make_repo(tmp_path / "app", {"src/ops.py": "N = 1\n", "main.py": main})
    upstream = make_repo(tmp_path / "upstream", {"theirs/__init__.py": "N = 1\n"})
    path, package = f"src:{upstream}", Package(copied_from=str(upstream / "theirs"))
    command = [*([f"PYTHONPATH={path}"] if names_its_path else []), "NOTE=a b", sys.executable, "-B", "main.py"]
    fields = {"command": command, "packages": {"theirs": package}, "base": digests_of(before)} | ledgers.timed()
    ledger = ledgers.save(repo, [ledgers.win(1, "layer_norm", "both", files=digests_of(after))], **fields)
    ledger.store(before), ledger.store(after), ledger.patch.write_bytes(patches.diff(before, after))
    packages.write_parts(ledger.patch, ledger.run(), before, after)
    packages.write_patched(upstream, [package], after, ledger.patched_packages)

    def follow(step, folder):
        (line,) = [line for line in render_summary(ledger).splitlines() if line.startswith(step)]
        variables = os.environ | {"PYTHONPATH": "" if names_its_path else path}
        return subprocess.check_output(line.partition(": ")[2], shell=True, cwd=folder, env=variables, text=True)

    follow("Apply the part in your own code", repo)
    assert follow("To use it now", repo) == "2 2 a b\n"
    follow("To send it upstream", upstream)
    assert git(upstream, "status", "--short") == " M theirs/__init__.py\n"

    git(repo, "checkout", ".")
    assert runs.apply(ledger) and git(repo, "status", "--short") == " M src/ops.py\n"
    assert "The change to theirs is needed too" in render_summary(ledger, applied=True)
    with pytest.raises(InputError, match=r"(?s)change-package-theirs\.patch.*change-repository\.patch"):
        adopt(ledger, is_dry=True)
