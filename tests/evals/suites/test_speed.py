import json
import re
import signal
import subprocess

import pytest

from kernelhone.errors import InputError, WorkerLostError
from kernelhone.evals.suites.speed.results import Machine, Measurement, Optimized, Row, Setup, SpeedResults, Sweep
from kernelhone.evals.suites.speed.scores import Figure, score
from kernelhone.evals.suites.speed.steps import Steps
from kernelhone.evals.suites.speed.store import open_table
from kernelhone.evals.suites.speed.suite import evaluate
from kernelhone.evals.suites.speed.table import render
from kernelhone.evals.suites.speed.workloads import CONCH, GROUPS, HOST_BOUND, LIGER, WORKLOADS, Package, choose
from kernelhone.evidence import Device
from kernelhone.sandbox.repo import patches
from kernelhone.settings import load_settings
from tests.conftest import has_gpu
from tests.repos import answer, command, environment, kernelhone, replaced

needs_conch = pytest.mark.skipif(not CONCH.installed(), reason="needs conch-triton-kernels")
needs_liger = pytest.mark.skipif(not LIGER.installed(), reason="needs liger-kernel")
SETUP = Setup(gpu="a GPU", torch="2", triton="3", python="3", cores=2, kernelhone="digest", settings={})
ACCEPTED = Optimized(verdict="accepted", reason="", changes=["a change"], took_s=60)
SILU = "conch_silu_and_mul"


def measured(uuid="one", **times_us):
    fields = {name: "" if field.annotation is str else 1 for name, field in Device.model_fields.items()}
    machine = Machine(device=Device(**fields | {"ceilings": None}), card=uuid)
    sweep = Sweep(timed=5, failed=1, chosen=["num_warps=2 in kernel"])
    return Row(
        outcome=ACCEPTED, measurement=Measurement(machine=machine, least_bytes=1, times_us=times_us, sweep=sweep)
    )


def test_default_is_the_seventeen_and_the_refusal_and_nothing_held_out():
    assert [workload.name for workload in choose([])] == [
        *GROUPS["liger"],
        *GROUPS["conch"],
        HOST_BOUND,
        *GROUPS["samples"],
    ]
    assert (len(GROUPS["liger"]), len(GROUPS["conch"])) == (10, 7)
    assert set(GROUPS["five"]) < set(GROUPS["liger"])
    assert [len(GROUPS[group]) for group in ("fla", "colossalai", "flashnn", "held_out")] == [10] * 4


def test_unknown_name_is_answered_with_every_workload_but_the_held_out():
    with pytest.raises(InputError) as raised:
        choose(["nothing"])
    listed = set(re.findall(r"\w+", str(raised.value)))
    assert set(WORKLOADS) - listed == set(GROUPS["held_out"])


def test_workloads_run_once_each_in_the_order_given():
    names = [workload.name for workload in choose(["conch_nf4", "conch"])]
    assert names[0] == "conch_nf4" and sorted(names) == sorted(GROUPS["conch"])


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--only", "nothing"], {}, "there is no workload or group `nothing`"),
        (["--results", "file/results"], {}, "cannot write results in file/results"),
        ([], {"KERNELHONE_MODEL": "m"}, "grades only the built-in proposer"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(tmp_path, arguments, variables, words):
    (tmp_path / "file").touch()
    result = kernelhone(tmp_path, "eval", "speed", *arguments, **variables)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_means_are_geometric_and_leave_the_refusal_out():
    rows = {
        "liger_geglu": measured(shipped=8, kernelhone=2, sweep=8, torch_compile=4),
        "liger_swiglu": measured(shipped=8, kernelhone=8, sweep=2),
        "liger_rope": Row(failure="it could not be optimized"),
        HOST_BOUND: measured(shipped=100, kernelhone=1),
    }
    means = score(SpeedResults(setup=SETUP, rows=rows)).means
    assert list(means) == ["suite", "liger", "five"]
    assert means["suite"]["kernelhone"] == Figure(value=2, rows=2, of=17)
    assert means["five"]["kernelhone_over_sweep"].value == pytest.approx(1)
    assert means["liger"]["kernelhone_over_torch_compile"] == Figure(value=2, rows=1, of=10)


def test_table_owns_up_to_missing_rows_failures_and_a_second_gpu():
    rows = {
        "liger_geglu": measured(shipped=8, kernelhone=2, sweep=4),
        "liger_swiglu": measured("another", shipped=8, kernelhone=8, sweep=8),
        "liger_rope": Row(failure="it could not be optimized: why"),
        "liger_dyt": Row(outcome=ACCEPTED),
    }
    text = render(SpeedResults(setup=SETUP, rows=rows))
    assert "8.0 4.0 2.00× 2.0 4.00× – – accepted" in " ".join(text.split())
    assert "2.000× (only 2 of 17)" in text and "The rows come from 2 GPUs" in text
    assert "liger_geglu: the sweep chose num_warps=2 in kernel (5 timed, 1 failed)" in text
    assert "liger_rope: it could not be optimized: why" in text and "liger_dyt: it was interrupted" in text


@pytest.fixture
def table(tmp_path):
    table = open_table(tmp_path, SETUP, {}, print)
    table.results.rows[SILU], table.results.packages["used"] = Row(outcome=ACCEPTED), "1"
    table.save()
    return table


@pytest.mark.parametrize(
    ("changed", "packages", "why"),
    [
        ({"gpu": "another"}, {"used": "1"}, "gpu a GPU, not another"),
        ({"kernelhone": "edited"}, {"used": "1"}, "kernelhone digest, not edited"),
        ({"settings": {"budget": 60}}, {"used": "1"}, "settings {}, not {'budget': 60}"),
        ({}, {"used": "2"}, "used 1, not 2"),
    ],
)
def test_another_setup_starts_a_new_table_and_keeps_the_old(tmp_path, table, changed, packages, why):
    logged = []
    other = open_table(tmp_path, SETUP.model_copy(update=changed), packages, logged.append)
    assert (other.folder.name, other.results.rows) == ("2", {}) and why in logged[0]
    other.results.packages = packages
    other.save()
    assert open_table(tmp_path, SETUP, {"used": "1", "unused": "3"}, print) == table


def test_table_of_another_format_is_left_alone(tmp_path, table):
    (file := table.folder / "results.json").write_text('{"format_version": 99}')
    assert open_table(tmp_path, SETUP, {}, print).folder.name == "2"
    assert file.read_text() == '{"format_version": 99}'


def test_damaged_table_is_named(tmp_path, table):
    (table.folder / "results.json").write_text("{")
    with pytest.raises(InputError, match=r"results\.json is damaged"):
        open_table(tmp_path, SETUP, {}, print)


def test_missing_package_fails_its_row_with_the_command_that_installs_it(tmp_path, monkeypatch):
    assert Package("no_such_package", "no-such-package", "1", "liger").installed() is None
    monkeypatch.setattr(Package, "installed", lambda _: None)
    row = evaluate([SILU], tmp_path, {}, print).results.rows[SILU]
    assert row == Row(failure="it needs: pip install --no-deps conch-triton-kernels==1.3")


def measure_patched(folder, file, *edit):
    repo = WORKLOADS[SILU].make_repo(folder / "repo")
    before = (repo / file).read_text()
    patch = patches.diff({file: before.encode()}, {file: replaced(before, *edit).encode()})
    (folder / "change.patch").write_bytes(patch)
    return Steps(WORKLOADS[SILU], has_gpu(), folder, folder).measure(ACCEPTED, load_settings(folder, {}))


@needs_conch
def test_patch_that_changes_the_results_gets_no_time(tmp_path):
    with pytest.raises(WorkerLostError, match="with the patch, the results differ"):
        measure_patched(tmp_path, "conch/kernels/activation/silu_and_mul.py", "tl.sigmoid(", "2 * tl.sigmoid(")


@needs_conch
def test_patch_that_edits_the_workload_gets_no_time(tmp_path):
    with pytest.raises(InputError, match="does not apply to the package"):
        measure_patched(tmp_path, "workloads/conch.py", "size(4096, 4)", "1")


@needs_conch
@pytest.mark.no_gpu
def test_interrupted_row_goes_on_from_its_last_finished_step(tmp_path):
    arguments = ["eval", "speed", "--only", SILU]
    with subprocess.Popen(
        command(*arguments), cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("comparing results" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
    folder = tmp_path / ".kernelhone" / "speed" / "1"
    stopped = json.loads((folder / "results.json").read_text())["rows"][SILU]
    assert (stopped["outcome"]["verdict"], stopped["measurement"]) == ("unmeasured", None)

    row = answer(kernelhone(tmp_path, *arguments, "--json"))["rows"][SILU]
    assert row["outcome"] == stopped["outcome"]
    assert (row["failure"], row["measurement"]["caveat"], row["measurement"]["times_us"]) == ("", "", {})

    again = kernelhone(tmp_path, *arguments)
    assert "already in" in again.stderr and "Nothing was timed" in again.stdout
    assert again.stdout == (folder / "table.txt").read_text()


@needs_liger
@pytest.mark.gpu
def test_on_a_gpu_a_replayed_graph_is_profiled_and_every_version_is_timed(tmp_path):
    document = answer(kernelhone(tmp_path, "eval", "speed", "--only", "liger_layer_norm", "--budget", "60s", "--json"))
    row = document["rows"]["liger_layer_norm"]
    assert not row["failure"]
    assert set(row["measurement"]["times_us"]) == {"shipped", "sweep", "kernelhone", "torch_compile", "roofline"}
    assert row["measurement"]["sweep"]["timed"] >= 2
    profile = json.loads((tmp_path / document["folder"] / "liger_layer_norm" / "run.json").read_text())["profile"]
    assert (profile["uses_graphs"], profile["clock"]["mode"]) == (True, "steps")


@needs_liger
@pytest.mark.gpu
def test_on_a_gpu_the_host_bound_workload_is_refused_and_scores_one(tmp_path):
    row = evaluate([HOST_BOUND], tmp_path, {}, print).results.rows[HOST_BOUND]
    assert "the host is the limit" in row.outcome.reason and row.speedup("kernelhone") == 1


@needs_conch
@pytest.mark.no_gpu
def test_rows_that_run_at_once_share_one_table_which_says_so(tmp_path):
    result = kernelhone(tmp_path, "eval", "speed", "--only", SILU, "--only", "conch_int8", "--jobs", "2")
    rows = json.loads((tmp_path / ".kernelhone" / "speed" / "1" / "results.json").read_text())["rows"]
    assert [(row["outcome"]["jobs"], row["failure"], bool(row["measurement"])) for row in rows.values()] == [
        (2, "", True)
    ] * 2
    assert "Up to 2 rows ran at once" in result.stdout
    assert result.stderr.index("conch_int8: optimizing") < result.stderr.index(f"{SILU}: saved")
