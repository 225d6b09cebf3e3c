import json
import sys

import pytest

import kernelhone
from kernelhone import api
from kernelhone.settings import load_settings
from kernelhone.skills.loader import read_skills
from tests import repos
from tests.models import RECORD
from tests.repos import answer, make_patch, write

WORKLOAD = [sys.executable, "main.py"]


@pytest.mark.no_gpu
def test_script_can_optimize_and_is_told_that_nothing_was_timed(add_repo):
    lines = []
    result = kernelhone.optimize(
        WORKLOAD, repo=add_repo, settings=kernelhone.Settings(policy="exact"), progress=lines.append
    )
    assert (result.verdict, result.speedup, result.apply()) == ("unmeasured", None, False)
    assert b"add_kernel[" in result.patch.read_bytes() and "running the workload" in lines and "Verdict" in str(result)
    with pytest.raises(kernelhone.InputError, match="no GPU"):
        kernelhone.benchmark(WORKLOAD, repo=add_repo)


@pytest.mark.gpu
def test_benchmark_times_each_captured_call(add_repo):
    (timing,) = kernelhone.benchmark(WORKLOAD, repo=add_repo)
    assert (timing.site, timing.inputs, timing.calls) == ("ops.py:add", "float32[512]", 5)
    assert timing.device_us > 0 and timing.host_us > 0


def test_named_caller_becomes_the_site(add_repo):
    twice = "\n\ndef twice(x):\n    return add(x, x) * 2\n\n\ndef unused(x):\n    return x\n"
    write(
        add_repo,
        {"ops.py": repos.ADD + twice, "main.py": "import torch, ops\nops.twice(torch.randn(64, device=ops.DEVICE))\n"},
    )
    (site,) = kernelhone.profile("main.py", repo=add_repo, settings=kernelhone.Settings(site=["twice"])).sites
    assert (site.id, [kernel.name for kernel in site.kernels], len(site.captures)) == (
        "ops.py:twice",
        ["add_kernel"],
        1,
    )
    with pytest.raises(kernelhone.InputError, match="--site unused cannot be a site: no call of it was seen"):
        kernelhone.profile("main.py", repo=add_repo, settings=kernelhone.Settings(site=["unused"]))


def test_record_is_held_against_its_patch(add_repo, tmp_path):
    patch = make_patch(add_repo, "ops.py", "BLOCK=128", "BLOCK=128, num_warps=2")
    record = RECORD | {"falsifier": {"metric": "num_warps", "relation": "<", "value": 1, "of_baseline": True}}
    assert (
        "falsifier holds"
        in kernelhone.verify(patch, WORKLOAD, record=kernelhone.Record(**record), repo=add_repo).reason
    )
    write(tmp_path, {"record.json": "\ufeff" + json.dumps(record)})
    result = repos.kernelhone(add_repo, "verify", patch, "--record", "../record.json", "--json", "--", *WORKLOAD)
    assert (result.returncode, answer(result)["gate"], answer(result)["record"]["status"]) == (
        1,
        "falsifier",
        "rejected",
    )


@pytest.mark.parametrize(
    ("text", "words"), [("{", "as JSON"), ('{"new_cost": ""}', "`observed_mapping`: Field required")]
)
def test_bad_record_is_refused(add_repo, text, words):
    write(add_repo, {"record.json": text})
    result = repos.kernelhone(add_repo, "verify", "change.patch", "--record", "record.json", "--", *WORKLOAD)
    assert result.returncode == 2 and words in result.stderr


def test_skills_install_for_another_agent_and_spare_an_edited_one(tmp_path):
    assert repos.kernelhone(tmp_path, "skills", "--install", "their skills").returncode == 0
    folder = tmp_path / "their skills"
    assert {skill.name for skill in read_skills(folder)} == {skill.name for skill in read_skills(None)} | {"kernelhone"}
    mine = folder / "kernelhone" / "SKILL.md"
    assert "falsifier" in mine.read_text()
    mine.write_text("mine")
    assert "--force" in repos.kernelhone(tmp_path, "skills", "--install", "their skills").stderr
    assert mine.read_text() == "mine"


def test_defaults_that_follow_a_setting_do_not_override_the_repositorys_file(tmp_path):
    write(tmp_path, {"kernelhone.toml": 'budget = "2m"'})
    request = api._request("optimize", WORKLOAD, None, tmp_path, kernelhone.Settings(model="m"))
    assert load_settings(tmp_path, request.flags).budget == 120
