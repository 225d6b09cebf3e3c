"""The check of a pull request, with the real judge except where a test is about what the judge is given."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.action.runner import run_action
from tests.repos import ADD, ROOT, RUN_ADD, git, make_repo, replaced, tree, write

COMMAND = f"{shlex.quote(sys.executable)} main.py"
SWAPPED = replaced(ADD, "x + y", "y + x")
WARM_SITE = str(ROOT / "tests/warm_site")
SCRIPTED_JUDGE = """\
import json, os, pathlib, runpy, sys

if sys.orig_argv[1:4] == ["-P", "-m", "kernelhone"]:
    if sys.orig_argv[4] == "verify":
        given = {"arguments": sys.orig_argv[5:], "folder": os.getcwd(), "script": pathlib.Path("main.py").read_text()}
        print(json.dumps(json.loads(os.environ["RESULT"]) | given), flush=True)
        os._exit({"accepted": 0, "rejected": 1}.get(json.loads(os.environ["RESULT"])["verdict"], 3))
    os._exit(0)
runpy.run_path(os.environ["WARM_SITE"] + "/sitecustomize.py")
"""


def commit(repo, files):
    write(repo, files)
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--allow-empty", "-m", "Edit")


def pull_request(repo, files, depth=2):
    """What actions/checkout leaves: a shallow clone at the merge of the branch into a base that has moved on."""
    git(repo, "checkout", "--quiet", "-b", "theirs")
    commit(repo, files)
    git(repo, "checkout", "--quiet", "-")
    commit(repo, {"later.py": "LATER = 1\n"})
    git(repo, "merge", "--quiet", "--no-ff", "-m", "Merge", "theirs")
    git(repo.parent, "clone", "--quiet", f"--depth={depth}", repo.as_uri(), "the chéckout")
    git(checkout := repo.parent / "the chéckout", "checkout", "--quiet", "--detach")
    return checkout


def check(checkout, event="pull_request", variables=(), **given):
    variables = {"PYTHONPATH": WARM_SITE, **dict(variables)}
    return run_action(checkout, event, variables, **{"mode": "verify", "command": COMMAND} | given)


def scripted_judge(folder, verdict, gate):
    """The variables with which `kernelhone verify` answers at once, and adds what it was given to its result."""
    write(folder / "judge", {"sitecustomize.py": SCRIPTED_JUDGE})
    result = {"run_id": "r", "verdict": verdict, "gate": gate, "reason": "the script says so"}
    return {"PYTHONPATH": str(folder / "judge"), "WARM_SITE": WARM_SITE, "RESULT": json.dumps(result)}


def given_to_the_judge(job):
    reports = Path(job.outputs["reports"])
    return json.loads((reports / "result.json").read_text()), (reports / "judged.patch").read_text()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_kernel_change_is_judged_with_the_bases_workload_tests_and_settings(add_repo):
    others = {
        "main.py": "raise SystemExit(1)\n",
        "kernelhone.toml": "no_such_setting = 1\n",
        "tests/cases.py": "CASES = []\n",
        "<b>*é*.md": "Notes\n",
    }
    checkout = pull_request(add_repo, {"ops.py": SWAPPED} | others)
    before = git(checkout, "rev-parse", "HEAD")
    job = check(checkout)
    assert (job.status, job.outputs["verdict"]) == (0, "unmeasured"), job.log
    assert (
        f"{git(checkout, 'rev-parse', 'HEAD^1')[:12]} with its workload, tests and settings:\n\n<pre>ops.py</pre>"
        in job.summary
    )
    left_out = "&lt;b&gt;*é*.md: not Python\nkernelhone.toml: not Python\nmain.py: the workload's script\ntests/cases.py: a test"
    assert f"<pre>{left_out}</pre>" in job.summary
    assert "+    tl.store(out_ptr + offsets, y + x, mask=mask)" in job.summary
    assert json.loads((Path(job.outputs["reports"]) / "result.json").read_text())["correct"] is True
    assert (git(checkout, "rev-parse", "HEAD"), git(checkout, "status", "--porcelain")) == (before, "")


def test_wrong_kernel_fails_the_check_though_its_pull_request_loosens_the_settings(add_repo):
    loose = 'policy = "fast"\nmax_error = 0.5\n'
    job = check(pull_request(add_repo, {"ops.py": replaced(ADD, "x + y", "(x + y) * 1.01"), "kernelhone.toml": loose}))
    assert (job.status, job.outputs["verdict"]) == (1, "rejected"), job.log
    assert "at gate `correctness`" in job.summary


def test_script_that_holds_the_kernels_is_given_to_the_judge(tmp_path):
    script = ADD + RUN_ADD.replace("from ops import DEVICE, add\n", "")
    repo = make_repo(tmp_path / "repo", {"main.py": script})
    checkout = pull_request(repo, {"main.py": replaced(script, "range(5)", "range(1)")})
    job = check(checkout, variables=scripted_judge(tmp_path, "rejected", "scope"))
    assert (job.status, "`paths` input" in job.summary) == (1, True), job.log
    assert "+for _ in range(1):" in given_to_the_judge(job)[1]


@pytest.mark.parametrize(
    ("verdict", "require_accepted", "status"),
    [("unmeasured", "false", 0), ("unmeasured", "true", 1), ("accepted", "true", 0)],
)
def test_branch_is_judged_from_a_folder_against_a_named_base_and_may_have_to_be_accepted(
    tmp_path, verdict, require_accepted, status
):
    repo = make_repo(tmp_path / "repo", {"src/ops.py": ADD, "src/main.py": RUN_ADD, "setup.py": "NAME = 1\n"})
    git(repo, "branch", "base")
    git(repo, "checkout", "--quiet", "-b", "theirs")
    commit(repo, {"src/ops.py": SWAPPED, "src/main.py": "", "setup.py": "NAME = 2\n"})
    command = f"{shlex.quote(sys.executable)} -m main"
    inputs = {"base": "base", "working_directory": "src", "command": command, "paths": "src\n"}
    job = check(
        repo, "push", scripted_judge(tmp_path, verdict, "end_to_end"), require_accepted=require_accepted, **inputs
    )
    assert (job.status, job.outputs["verdict"]) == (status, verdict), job.log
    given, patch = given_to_the_judge(job)
    assert (given["folder"], given["script"]) == (str(repo / "src"), RUN_ADD)
    assert given["arguments"] == [
        "--against",
        git(repo, "rev-parse", "base").strip(),
        "--json",
        "--",
        sys.executable,
        "-m",
        "main",
    ]
    assert patch == git(repo, "diff", "base", "theirs", "--", "src/ops.py")
    assert "<pre>setup.py: outside `paths`\nsrc/main.py: the workload's script</pre>" in job.summary
    assert git(repo, "branch", "--show-current") == "theirs\n"


def test_pull_request_with_nothing_to_judge_is_skipped(add_repo):
    (add_repo / "ops.py").chmod(0o755)
    job = check(pull_request(add_repo, {f"docs/{number}.md": "" for number in range(300)}), require_accepted="true")
    assert (job.status, job.outputs["verdict"], "and 100 more" in job.summary) == (0, "skipped", True), job.log


def test_broken_workload_is_an_error_that_leaves_the_checkout_as_it_was(add_repo):
    checkout = pull_request(add_repo, {"ops.py": SWAPPED})
    before = tree(checkout)
    job = check(checkout, command="no-such-program $(touch expanded) `touch expanded`")
    assert (job.status, job.outputs["verdict"], "no-such-program" in job.summary) == (2, "", True), job.log
    assert tree(checkout) == before


@pytest.mark.parametrize(
    ("depth", "given", "expected"),
    [
        (1, {}, "fetch-depth: 2"),
        (2, {"variables": {"GITHUB_SHA": "0" * 40}}, "no `ref`"),
        (2, {"base": "origin/absent"}, "fetch-depth: 0"),
        (2, {"command": ""}, "`command` is missing"),
        (2, {"command": "python 'main.py"}, "`command` cannot be read"),
        (2, {"paths": ":(nonsense)src"}, "nonsense"),
        (2, {"mode": "check"}, "must be batch or verify"),
        (2, {"require_accepted": "yes"}, "must be true or false"),
        (2, {"python": "no-such-python"}, "Python 3.11 or later"),
        (2, {"event": "pull_request_target"}, "beside the repository's secrets"),
        (2, {"mode": "batch"}, "does not run on a pull request"),
    ],
)
def test_bad_set_up_is_refused_with_its_cure(add_repo, depth, given, expected):
    checkout = pull_request(add_repo, {"ops.py": SWAPPED}, depth)
    job = check(checkout, **given)
    assert (job.status, expected in job.log, (checkout / ".kernelhone").exists()) == (2, True, False), job.log
