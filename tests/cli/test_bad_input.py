import sys

import pytest

from tests.repos import ADD, kernelhone, make_patch, tree, write

PYTHON = sys.executable
MAIN = ("--", PYTHON, "main.py")
CASES = {
    "no_command": ({}, ["optimize"], "no workload command"),
    "missing_command": ({}, ["profile", "--", "no-such-program"], "command not found"),
    "missing_script": ({}, ["profile", "--", PYTHON, "absent.py"], "absent.py"),
    "failing_command": ({"main.py": "raise ValueError('no data')"}, ["optimize", *MAIN], "ValueError: no data"),
    "no_kernel": ({"main.py": "print(1)"}, ["optimize", "--json", *MAIN], "launched no Triton kernel"),
    "hidden_python": ({}, ["profile", "--", PYTHON, "-I", "-c", "1"], "-I"),
    "package_that_is_not_installed": ({}, ["profile", "--package", "absent", *MAIN], "no such package"),
    "client_without_ready": ({}, ["profile", "--client", "true", *MAIN], "go together"),
    "server_that_exits": ({}, ["profile", "--client", "true", "--ready", "listening", "--", "false"], "before it was ready"),
    "unknown_commit": ({}, ["verify", "--against", "absent", *MAIN], "names no commit"),
    "unchanged_working_tree": ({}, ["verify", "--against", "HEAD", *MAIN], "no change against HEAD"),
    "baseline_that_does_not_compile": (
        {"ops.py": ADD.replace("    mask = ", "    for _ in range(n):\n        offsets = offsets.to(tl.int64)\n    mask = ")},
        ["profile", *MAIN],
        "does not compile",
    ),
    "endless_workload": ({"main.py": "while True: pass", "kernelhone.toml": "workload_timeout = 1"}, ["profile", *MAIN], "time limit"),
    "bad_flag": ({}, ["optimize", "--budget", "soon", *MAIN], "--budget"),
    "bad_settings_file": ({"kernelhone.toml": "policy = 3"}, ["optimize", *MAIN], "kernelhone.toml"),
    "bad_skill": ({"skills/ours/SKILL.md": "text"}, ["optimize", "--skills", "skills", *MAIN], "SKILL.md"),
    "metric_that_is_never_printed": ({}, ["optimize", "--metric", r"(\d+) ms", "--metric-goal", "lower", *MAIN], "--metric"),
    "missing_patch": ({}, ["verify", "absent.patch", *MAIN], "cannot read the patch"),
    "empty_patch": ({"a.patch": "\n"}, ["verify", "a.patch", *MAIN], "is empty"),
    "prose_for_a_patch": ({"a.patch": "Make it faster.\n"}, ["verify", "a.patch", *MAIN], "does not apply"),
    "reference_that_is_not_there": ({}, ["optimize", "--reference", "ops.py:absent", *MAIN], "names no function"),
    "probe_that_is_not_one": ({"a.patch": "x"}, ["verify", "a.patch", "--probe", "{}", *MAIN], "is not a probe"),
    "missing_folder": ({}, ["profile", "--repo", "absent", *MAIN], "not a folder"),
    "nothing_to_resume": ({}, ["resume"], "has no runs"),
    "nothing_to_report": ({}, ["report", "abc"], "has no runs"),
    "unknown_sample": ({}, ["demo", "absent"], "gated_norm"),
}  # fmt: skip


def assert_refused(folder, arguments, cause):
    before, entries = tree(folder), set(folder.iterdir())
    result = kernelhone(folder, *arguments)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert cause in result.stderr.partition("error: ")[2]
    assert "Traceback" not in result.stderr
    assert (tree(folder), set(folder.iterdir())) == (before, entries)


@pytest.mark.parametrize(("files", "arguments", "cause"), CASES.values(), ids=CASES)
def test_bad_input_exits_2_with_its_cause_and_changes_nothing(add_repo, files, arguments, cause):
    write(add_repo, files)
    assert_refused(add_repo, arguments, cause)


def test_patch_for_another_base_is_refused(add_repo):
    patch = make_patch(add_repo, "ops.py", "x + y", "y + x")
    write(add_repo, {"ops.py": ADD.replace("x + y", "x * y")})
    assert_refused(add_repo, ["verify", patch, *MAIN], "does not apply")


def test_folder_outside_git_is_refused(tmp_path):
    assert_refused(tmp_path, ["profile", *MAIN], "not in a git repository")


@pytest.mark.cold
def test_old_triton_is_refused(add_repo):
    write(add_repo, {"triton/__init__.py": "__version__ = '3.4.0'"})
    assert_refused(add_repo, ["profile", *MAIN], "Triton 3.4.0, but kernelhone needs")
