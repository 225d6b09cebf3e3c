"""A batch on real Triton, from `init` to its branch."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from kernelhone.agent.batch.workloads import draft
from kernelhone.batches import BatchStore
from tests.models import wait_until
from tests.repos import ADD, ROOT, answer, command, environment, git, kernelhone, make_repo, write
from tests.shop import FILES


@pytest.mark.slow
@pytest.mark.no_gpu
def test_interrupted_batch_resumes_to_a_branch_and_the_next_skips_its_sites(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/warm_site"), prepend=":")
    repo = make_repo(tmp_path / "a shop", FILES)
    assert "Benchmarks: 3. Test files: 1." in kernelhone(repo, "init").stdout
    with subprocess.Popen(command("batch", "--jobs-per-gpu", "2"), cwd=repo, env=environment(), stderr=subprocess.PIPE, text=True) as process:  # fmt: skip
        next(line for line in process.stderr if "checking it" in line)
        # Forks of the warm parents are no children of the batch, so they are known by their folder.
        children = [child for child in psutil.process_iter(["cwd"]) if (child.info["cwd"] or "").startswith(str(repo))]
        children += psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children))
    assert "is not finished" in kernelhone(repo, "report").stdout
    assert "is not finished" in kernelhone(repo, "pr").stderr

    resumed = kernelhone(repo, "resume", "--json")
    result = answer(resumed)
    assert "resumes on" in resumed.stderr
    assert {kernel["name"]: kernel["reached"] for kernel in result["kernels"]} == {
        "add_kernel": True, "plus_kernel": True, "tested_kernel": True, "idle_kernel": False,
    }  # fmt: skip
    assert [fault["item"] for fault in result["faults"]] == ["ops/old.py", "bench_broken.py"]
    assert [site["result"] for site in result["sites"]] == ["unmeasured", "unmeasured", "passed over"]
    assert [trial["workload"] for trial in result["sites"][0]["change"]["trials"]] == ["bench add.py", "test_ops.py"]
    assert len(result["together"]["trials"]) == 3
    assert git(repo, "log", "--format=%s", f"..{result['branch']}").count("Unmeasured change to") == 2
    committed = subprocess.check_output(["git", "show", f"{result['branch']}:ops/größe.py"], cwd=repo)
    assert committed == FILES["ops/größe.py"].replace(b"BLOCK=128", b"BLOCK=512").replace(b"n, 128", b"n, 512")
    assert {pull["action"] for pull in answer(kernelhone(repo, "pr", "--json"))["pull_requests"]} == {"skipped"}
    assert kernelhone(repo, "report", "--html", str(tmp_path / "report.html")).returncode == 0
    assert "Search of plus" in (tmp_path / "report.html").read_text()

    plus = BatchStore.find(repo, None).batch().workload("bench_plus.py")
    write(repo, {"kernelhone.toml": draft([plus], "")})
    again = kernelhone(repo, "batch", "--json")
    assert [site["settled_in"] for site in answer(again)["sites"]] == [result["batch_id"]]
    assert "candidate" not in again.stderr


def test_init_keeps_settings_that_are_there_and_its_draft_loads(tmp_path):
    from kernelhone.settings import load_settings

    repo = make_repo(
        tmp_path / "repo", FILES | {"pyproject.toml": "[tool.black]\n", 'bench "q" é.py': FILES["bench_plus.py"]}
    )
    drafted = answer(kernelhone(repo, "init", "--json"))
    settings = load_settings(repo, {})
    assert [workload.command for workload in settings.workloads] == [
        workload["command"] for workload in drafted["workloads"]
    ]
    assert (settings.formatter, len(settings.workloads)) == ("black --quiet", 5)
    refused = kernelhone(repo, "init")
    assert (refused.returncode, (repo / "kernelhone.toml").read_text()) == (2, drafted["text"])
    (repo / "kernelhone.toml").unlink()
    write(repo, {"pyproject.toml": "[tool.kernelhone]\nbudget = '1m'\n"})
    assert "pyproject.toml already holds settings" in kernelhone(repo, "init").stderr
    write(repo, {"pyproject.toml": kernelhone(repo, "init", "--print").stdout})
    assert len(load_settings(repo, {}).workloads) == 5


def test_init_finds_training_example_and_benchmark_scripts(tmp_path):
    from kernelhone.agent.batch.workloads import discover
    from kernelhone.kernels.source.inventory import take_inventory
    from kernelhone.settings import load_settings

    main = "import ops\nif __name__ == '__main__':\n    "
    files = {
        "ops.py": ADD,
        "train.py": f"import training.setup\n{main}p.add_argument('--steps'); p.add_argument('rest', nargs='*')",
        "training/setup.py": "import ops\nlogging.basicConfig()",
        "scripts/go.py": f"{main}dist.init_process_group(); optimizer.zero_grad()",
        "finetune.py": f"{main}p.add_argument('data'); p.add_argument('-m', '--model', required=True)",
        "examples/quick.py": "import ops\nprint(ops.add)",
        "examples/unrelated.py": "print(1)",
        "scripts/speed.py": f"{main}triton.testing.do_bench(run)",
        "constraints.py": f"{main}run()",
        "test_ops.py": "import ops",
    }
    repo = make_repo(tmp_path / "repo", files)
    drafted = answer(kernelhone(repo, "init", "--print", "--json"))
    assert [(workload["name"], workload["kind"]) for workload in drafted["workloads"]] == [
        ("scripts/go.py", "training"), ("train.py", "training"), ("examples/quick.py", "example"),
        ("scripts/speed.py", "benchmark"), ("test_ops.py", "test"),
    ]  # fmt: skip
    assert 'required arguments: `data`, `--model`\n# [[workloads]]\n# name = "finetune.py"' in drafted["text"]
    assert "Training scripts: 3. Examples: 1. Benchmarks: 1. Test files: 1." in kernelhone(repo, "init").stdout
    assert load_settings(repo, {}).workloads[0].command.endswith("-m torch.distributed.run --standalone scripts/go.py")
    unasked = discover(repo, take_inventory(repo)[0])
    assert [workload.name for workload in unasked] == ["scripts/speed.py", "test_ops.py"]


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ("", [], "no test file or benchmark script that imports one"),
        ("", ["--budget", "soon"], "bad setting --budget: expected a duration"),
        ("", ["--workload", "python 'a"], "bad setting --workload"),
        ("[[workloads]]\ncomand = 'x'", [], "of entry 1"),
        ("workloads = ['a', 'a']", [], "two are called `a`"),
        ("[[workloads]]\ncommand = 'x'\nmetric = '('", [], "not a regular expression"),
        (f"workloads = {json.dumps(list(map(str, range(1001))))}", [], "at most 1000"),
        ("#" * (1 << 20) + "\n", [], "larger than 1 MB"),
        ("", ["--backend", "ssh", "--workload", "x"], "needs --host"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_bad_input_is_named_and_leaves_no_trace(tmp_path, settings, flags, cause):
    repo = make_repo(tmp_path / "repo", {"ops.py": ADD, "kernelhone.toml": settings})
    done = kernelhone(repo, "batch", *flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (repo / ".kernelhone").exists()


def test_batch_of_a_newer_format_is_refused_and_kept(add_repo):
    store = BatchStore.create(add_repo)
    write(store.folder, {"batch.json": '{"format_version": 99}', "started": "now"})
    assert "Upgrade kernelhone" in kernelhone(add_repo, "report", store.batch_id).stderr
    assert "has no batch `b000000`" in kernelhone(add_repo, "pr", "b000000").stderr


@pytest.mark.parametrize(("typed", "offered"), [("kernelhone ba", "batch"), ("kernelhone pr --dry", "--dry-run")])
def test_shell_completes_commands_and_flags(add_repo, typed, offered):
    variables = {"_KERNELHONE_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert kernelhone(add_repo, **variables).stdout.split() == [offered]


def test_help_imports_no_slow_library(add_repo):
    done = subprocess.run([sys.executable, "-X", "importtime", *command("--help")[1:]], env=environment(), capture_output=True, text=True)  # fmt: skip
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"pydantic", "langgraph", "git", "httpx", "jinja2", "numpy"})
