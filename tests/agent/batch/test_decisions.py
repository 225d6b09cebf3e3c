"""What a batch makes of its runs' verdicts. The verdicts are scripted, since few of them can arise without a GPU."""

import sys
import threading

import pytest

from kernelhone.agent.batch import runs
from kernelhone.agent.batch.jobs import Journal, settings_for
from kernelhone.batches import BatchStore
from kernelhone.errors import InputError, JobLostError, ModelError
from kernelhone.publish.overview import batch_document, render_batch
from kernelhone.records import Offer
from kernelhone.settings import LOAD_METRIC
from tests.publish import ledgers
from tests.repos import ADD, HEADER, git, replaced, tree, write
from tests.stage import FILES, WARPS, WIDER, staged, workloads


@pytest.fixture
def stage(tmp_path, monkeypatch):
    return staged(tmp_path, monkeypatch)


def results(store):
    return {site["site"].partition(":")[2]: site["result"] for site in batch_document(store)["sites"]}


def why(store, name):
    return next(site for site in batch_document(store)["sites"] if site["site"].endswith(f":{name}"))


def on_branch(store, *words):
    return git(store.repo, *(word.replace("BRANCH", store.batch().branch) for word in words))


def test_each_accepted_change_is_one_commit_and_the_checkout_is_left_alone(stage):
    before, head = tree(stage.repo), git(stage.repo, "rev-parse", "--symbolic-full-name", "HEAD", "HEAD")
    store = stage.batch()
    assert results(store) == dict.fromkeys(("add", "plus", "more"), "accepted")
    log = on_branch(store, "log", "--reverse", "--format=%s", "--name-only", "HEAD..BRANCH").split("\n")
    assert [line for line in log if line] == [
        line for name in ("add", "plus", "more") for line in (f"Speed up {name}: wider blocks", f"{name}.py")
    ]
    assert on_branch(store, "show", "BRANCH:plus.py") == replaced(FILES["plus.py"], *WIDER)
    assert [len(run.offered) for run in stage.ran("verify")] == [3]
    assert {file: text for file, text in tree(stage.repo).items() if not file.startswith(".kernelhone")} == before
    assert git(stage.repo, "rev-parse", "--symbolic-full-name", "HEAD", "HEAD") == head
    assert git(stage.repo, "status", "--porcelain") == ""


def test_time_goes_where_the_gain_can_be_largest(stage):
    stage.batch(workloads=[*workloads(train="add plus"), {"command": "python more", "weight": 8}], batch_budget=1000)
    searches = stage.ran("optimize")
    assert [run.only.name for run in searches] == ["more", "add", "plus"]
    assert searches[0].settings.budget == pytest.approx(700 * 0.8 / 1.4, rel=0.1)


def test_search_that_the_budget_leaves_no_time_for_is_made_by_the_next_batch(stage):
    store = stage.batch(batch_budget=1e-6)
    assert set(results(store).values()) == {"not searched"}
    assert not store.batch().branch
    assert set(results(stage.batch()).values()) == {"accepted"}


def test_no_job_gets_more_time_than_the_batch_has_left(stage):
    stage.batch(workloads=workloads(train="add", serve="add"), batch_budget=200)
    assert stage.ran("verify") and all(run.settings.budget < 200 for run in stage.executed)


def test_offer_of_a_search_is_shown_and_not_committed(stage, monkeypatch):
    offer = Offer(candidate=1, title="coarser", max_error=0.04, worst_error=0.01, alone=None, command="verify it")
    failure = ledgers.failure
    monkeypatch.setattr(ledgers, "failure", lambda *given: failure(*given).model_copy(update={"offer": offer}))
    stage.wins = {"add": []}
    store = stage.batch(workloads=workloads(train="add"))
    assert not store.batch().branch
    assert why(store, "add")["offers"] == [offer.model_dump()]
    assert str(offer) in render_batch(store) and "verify it" in render_batch(store)


@pytest.mark.parametrize("outcome", ["wrong", "rejected", "loses"])
def test_change_must_hold_on_every_workload_that_reaches_it(stage, outcome):
    stage.verdict_for = lambda sites, _: outcome if sites == ["add"] else "accepted"
    store = stage.batch(workloads=workloads(train="add plus", serve="add", other="more"))
    assert results(store) == {"add": "rejected", "plus": "accepted", "more": "accepted"}
    assert why(store, "add")["why"].startswith("on `serve`")
    assert "add.py" not in on_branch(store, "diff", "--name-only", "HEAD", "BRANCH")


def test_workload_that_gains_nothing_does_not_stand_in_the_way(stage):
    stage.verdict_for = lambda sites, _: "inconclusive" if sites == ["add"] else "accepted"
    assert results(stage.batch(workloads=workloads(train="add plus", serve="add")))["add"] == "accepted"


def test_tests_can_refuse_a_change_and_never_earn_one(stage):
    stage.verdict_for = lambda sites, sources: "wrong" if "more" in sites and "add.py" in sources else "accepted"
    store = stage.batch(workloads=workloads(train="add plus", tests="add plus more"))
    assert results(store) == {"add": "rejected", "plus": "accepted", "more": "passed over"}
    on_tests = [run for run in stage.ran("verify") if not run.timed]
    assert {run.settings.test for run in on_tests} == {"python add plus more"}


def test_last_win_is_dropped_where_the_rest_hold(stage):
    stage.wins = {"add": [WIDER, WARPS]}
    stage.verdict_for = lambda sites, sources: (
        "wrong" if len(sites) == 1 and "y + x" in sources["add.py"] else "accepted"
    )
    store = stage.batch(workloads=workloads(train="add plus", serve="add"), site=["add"])
    assert on_branch(store, "show", "BRANCH:add.py") == replaced(ADD, *WIDER)
    assert results(store) == {"add": "accepted", "plus": "passed over"}


def test_changes_that_fail_together_are_added_one_at_a_time(stage):
    stage.verdict_for = lambda _, sources: "wrong" if {"add.py", "plus.py"} <= set(sources) else "accepted"
    store = stage.batch()
    assert results(store) == {"add": "accepted", "plus": "left out", "more": "accepted"}
    assert on_branch(store, "diff", "--name-only", "HEAD", "BRANCH").split() == ["add.py", "more.py"]


def test_gains_too_small_to_show_alone_are_accepted_as_one_change(stage):
    stage.verdict_for = lambda _, sources: "accepted" if len(sources) > 1 else "inconclusive"
    store = stage.batch()
    assert on_branch(store, "log", "--format=%s", "HEAD..BRANCH") == "Speed up 3 Triton operations: add, plus, more\n"


def test_gains_that_never_show_are_not_committed(stage):
    stage.verdict_for = lambda *_: "inconclusive"
    store = stage.batch()
    assert (set(results(store).values()), store.batch().branch, store.patch.exists()) == ({"inconclusive"}, "", False)


def test_changes_to_one_file_are_merged_and_one_that_clashes_is_left_out(tmp_path, monkeypatch):
    text = ADD + "".join(FILES[f"{name}.py"].removeprefix(HEADER) for name in ("plus", "more"))
    stage = staged(tmp_path, monkeypatch, {"ops.py": text})
    stage.wins = {
        "add": [WIDER],
        "plus": [("def plus(x, y):", "def plus(x, y, /):")],
        "more": [("BLOCK=128)", "BLOCK=64)")],
    }
    store = stage.batch()
    assert results(store) == {"add": "accepted", "plus": "accepted", "more": "left out"}
    assert on_branch(store, "show", "BRANCH:ops.py") == replaced(text, *WIDER, *stage.wins["plus"][0])


def test_summary_starts_with_the_result(stage):
    batch = (store := stage.batch()).batch()
    lines = render_batch(store).splitlines()
    assert lines[0] == f"Batch {batch.id}: 3 accepted, on the branch {batch.branch}."
    assert lines[1] == f"The largest gain end to end is {batch.together.deciding.speedup}, on train."
    assert lines[4] == "All the changes together."


def test_second_batch_skips_what_is_unchanged(stage):
    first, second = stage.batch(), stage.batch()
    assert [run.kind for run in stage.executed] == ["profile"]
    assert on_branch(second, "diff", "BRANCH", first.batch().branch) == ""
    write(stage.repo, {"plus.py": FILES["plus.py"] + "\n\nLATER = 1\n"})
    third = stage.batch()
    assert [run.only.name for run in stage.ran("optimize")] == ["plus"]
    assert (why(third, "add")["settled_in"], why(third, "plus")["reopened"]) == (
        first.batch_id,
        "its source has changed",
    )
    stage.batch(is_fresh=True)
    assert len(stage.ran("optimize")) == 3


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({"device": "Another"}, {}, "the device"),
        ({"rows": 64}, {}, "shapes"),
        ({}, {"policy": "exact"}, "settings"),
        ({}, {"max_memory_growth": 0.5}, "settings"),
    ],
)
def test_site_is_reopened_when_a_condition_changes(stage, change, flags, reason):
    stage.verdict_for = lambda *_: "inconclusive"
    stage.batch()
    vars(stage).update(change)
    assert reason in why(stage.batch(**flags), "add")["reopened"]
    assert len(stage.ran("optimize")) == 3


def test_each_workload_of_a_batch_may_be_a_server_and_tests_never_are(stage):
    served = {"command": "add", "name": "served", "client": "load", "ready": "8000"}
    batch = stage.batch(workloads=[served, {"command": "plus", "tests": True}]).batch()
    own, of_tests = (settings_for(batch, workload) for workload in batch.workloads)
    assert (own.client, own.metric) == ("load", LOAD_METRIC)
    batch.settings = own
    assert of_tests.client is None and settings_for(batch, batch.workloads[1]).client is None


def test_site_on_other_shapes_names_the_candidates_that_waited_for_that(stage):
    first = stage.batch(workloads=workloads(train="add"))
    search = first.ledger(why(first, "add")["search"])
    search.save(search.candidates()[0].model_copy(update={"reopen_when": "the rows are fewer"}))
    assert why(stage.batch(workloads=workloads(serve="add")), "add")["reopened"] == (
        "its workloads or their shapes have changed; `drop the tail's mask` was to be tried again when the rows are fewer"
    )


def test_broken_workload_and_lost_job_cost_only_themselves(stage):
    def lose(run):
        if run.only and run.only.name == "plus":
            raise JobLostError("its process was killed by signal 9")

    stage.before_each = lose
    store = stage.batch(workloads=[*workloads(train="add plus", broken="nothing"), {"command": "x", "folder": ".."}])
    assert results(store) == {"add": "accepted", "plus": "not searched"}
    assert {fault.item for fault in store.batch().faults} == {"broken", "x", "plus", "plus.py:plus"}
    stage.before_each = lambda run: None
    assert results(stage.batch(workloads=workloads(train="add plus")))["plus"] == "accepted"


def test_batch_with_no_working_workload_is_bad_input_and_leaves_no_trace(stage):
    with pytest.raises(InputError, match=r"no workload can be run\n  broken: .* status 1"):
        stage.batch(workloads=workloads(broken="nothing"))
    assert not (stage.repo / ".kernelhone").exists()


def test_batch_that_the_model_fails_goes_on_without_repeating_a_run(stage):
    def refuse(run):
        if run.only and run.only.name == "plus":
            raise ModelError("the quota is spent")

    stage.before_each = refuse
    with pytest.raises(ModelError, match="kernelhone resume b"):
        stage.batch()
    store, stage.before_each = BatchStore.find(stage.repo, None), lambda run: None
    failed = stage.ran("optimize")[1].id
    stage.executed.clear()
    runs.resume(store, None, print)
    assert stage.ran("optimize")[0].id == failed
    assert "add" not in [run.only.name for run in stage.ran("optimize")]
    assert not stage.ran("profile")
    assert set(results(store).values()) == {"accepted"}


def test_kill_loses_no_job_however_long_ago_the_batch_was_written(stage, monkeypatch):
    def kill(run):
        if run.only and run.only.name == "more":
            killed.setattr(BatchStore, "save", lambda *_: None)
            raise ModelError("killed")

    stage.before_each = kill
    monkeypatch.setattr(Journal, "save_if_due", lambda _: None)
    with pytest.MonkeyPatch.context() as killed, pytest.raises(ModelError):
        stage.batch()
    store, stage.before_each = BatchStore.find(stage.repo, None), lambda run: None
    assert not any(outcome.settled_in for outcome in store.batch().outcomes)
    started = {run.only.name: run.id for run in stage.ran("optimize")}
    stage.executed.clear()
    runs.resume(store, None, print)
    assert [run.id for run in stage.ran("optimize")] == [started["more"]]
    assert set(results(store).values()) == {"accepted"}


def test_trial_of_anything_that_a_model_wrote_is_isolated_as_a_models(stage):
    stage.proposers = {"plus": "model"}
    stage.batch(workloads=workloads(train="add plus", serve="add plus"))
    assert {(tuple(sorted(run.offered)), run.offered_by) for run in stage.ran("verify")} == {
        (("add.py",), "rules"),
        (("plus.py",), "model"),
        (("add.py", "plus.py"), "model"),
    }


def test_searches_at_once_stay_within_the_one_token_limit(stage, server):
    together = threading.Barrier(3, timeout=60)
    stage.slots, stage.tokens, stage.before_each = 3, 10**9, lambda run: run.only and together.wait()
    stage.batch(model="m", token_limit=90_000)
    limits = [run.settings.token_limit for run in stage.ran("optimize")]
    assert min(limits) > 0
    assert 80_000 < sum(limits) <= 90_000


def test_formatted_source_is_what_is_judged_and_committed_and_far_lines_stay(stage):
    write(stage.repo, {"add.py": ADD + "\n\nUNTIDY  = 1\n", "tidy.py": TIDY})
    git(stage.repo, "commit", "--quiet", "--all", "-m", "Add a line")
    stage.wins = {"add": [("BLOCK=128)", "BLOCK  =256)")]}
    store = stage.batch(workloads=workloads(train="add"), formatter=f"{sys.executable} tidy.py")
    wanted = replaced(ADD, "BLOCK=128)", "BLOCK =256)") + "\n\nUNTIDY  = 1\n"
    (trial,) = stage.ran("verify")
    assert store.ledger(trial.id).sources(trial.offered)["add.py"].decode() == wanted
    assert on_branch(store, "show", "BRANCH:add.py") == wanted


TIDY = (
    "import sys, pathlib\nfor f in map(pathlib.Path, sys.argv[1:]): f.write_text(f.read_text().replace('  =', ' ='))\n"
)


def test_formatter_that_is_missing_or_fails_is_named(stage):
    with pytest.raises(InputError, match="the formatter `no-such-thing` is not installed"):
        stage.batch(formatter="no-such-thing")
    store = stage.batch(formatter="false")
    assert "the formatter `false` failed" in why(store, "add")["why"]
    assert not store.batch().branch


def test_uncommitted_edits_under_a_change_get_a_commit_of_their_own(stage):
    write(stage.repo, {"add.py": "# Mine.\n" + ADD, "notes.md": "Not committed.\n"})
    store = stage.batch(workloads=workloads(train="add"))
    assert on_branch(store, "diff", "--numstat", "HEAD", "BRANCH~") == "1\t0\tadd.py\n"
    assert on_branch(store, "diff", "--numstat", "BRANCH~", "BRANCH") == "1\t1\tadd.py\n"


def test_line_ends_that_git_converts_are_committed_as_git_would(stage):
    git(stage.repo, "config", "core.autocrlf", "true")
    write(stage.repo, {"add.py": ADD.replace("\n", "\r\n").encode()})
    store = stage.batch(workloads=workloads(train="add"))
    assert on_branch(store, "log", "--format=", "--numstat", "HEAD..BRANCH") == "1\t1\tadd.py\n"


def test_commit_message_closes_no_issue_and_calls_nobody(stage):
    stage.title, stage.record = "fixes #12 [skip ci]\n@ann", {"bad_relation": "Closes GH-3, sk-" + "a" * 20}
    text = on_branch(stage.batch(workloads=workloads(train="add")), "log", "-1", "--format=%B", "BRANCH")
    assert text.startswith("Speed up add: fixes # 12 (skip ci) @ ann\n\nCloses GH- 3, [hidden]")


@pytest.mark.parametrize(
    ("title", "subject"),
    [
        ("8 programs per SM in the_backward_pass_of_a_function_with_a_long_name", "Speed up add: 8 programs per SM"),
        (
            "declare the sizes of the rows to be multiples of 4, num_warps=8",
            "Speed up add: declare the sizes of the rows to be multiples of 4",
        ),
        ("x" * 80, "Speed up add"),
    ],
)
def test_long_subject_loses_whole_clauses(stage, title, subject):
    stage.title = title
    assert (
        on_branch(stage.batch(workloads=workloads(train="add")), "log", "-1", "--format=%s", "BRANCH") == subject + "\n"
    )
