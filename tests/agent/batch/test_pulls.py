"""`kernelhone pr` on a real Gitea and on the scripted GitHub, after a batch whose verdicts are scripted."""

import contextlib
import json
import re
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from kernelhone.agent.batch.publishing import PublishOptions, publish
from kernelhone.errors import ForgeError, InputError
from kernelhone.evidence import Package
from kernelhone.ledger import digests_of
from kernelhone.publish import frame
from kernelhone.publish.forges import Remote, connect
from kernelhone.records import GateResult, Origin
from kernelhone.settings import Settings
from tests import forges
from tests.publish import ledgers
from tests.repos import ADD, answer, git, kernelhone, replaced, tree, write
from tests.stage import WARPS, WIDER, staged, workloads


@pytest.fixture(scope="module")
def gitea():
    with forges.running_gitea() as server:
        yield server


@dataclass
class Hosted:
    stage: object
    server: object
    name: str
    token: str
    variable: str

    def publish(self, **options):
        results = publish(self.stage.repo, None, PublishOptions(**options), {}, self.stage.logged.append)
        return {result.name: result for result in results}

    def action(self, **options):
        return self.publish(**options)["add"].action

    def pulls(self):
        return self.server.pulls(self.name)

    def show(self, branch, file="add.py"):
        with self.clone(branch, pushes=False) as folder:
            return (folder / file).read_text()

    @contextlib.contextmanager
    def clone(self, branch, pushes=True):
        """A person's, whose edits are then committed and pushed."""
        folder = self.stage.repo.parent / f"clone{len(list(self.stage.repo.parent.iterdir()))}"
        source = self.server.path(self.name) if hasattr(self.server, "path") else self.server.clone_url(self.name)
        git(folder.parent, "clone", "--quiet", "--branch", branch, str(source), folder.name)
        yield folder
        if pushes:
            git(folder, "commit", "--quiet", "--all", "--allow-empty", "-m", "A person's work")
            self.server.push(folder, self.name, f"+HEAD:refs/heads/{branch}")


@pytest.fixture(params=["gitea", "github"])
def hosted(request, tmp_path, monkeypatch):
    forges.forget_logins(monkeypatch, tmp_path)
    stage = staged(tmp_path, monkeypatch)
    with contextlib.ExitStack() as stack:
        if request.param == "gitea":
            server, variable = request.getfixturevalue("gitea"), "GITEA_TOKEN"
            name, token = server.repository(user := server.user(), stage.repo), server.token(user)
        else:
            server, variable = stack.enter_context(forges.scripted_github()), "GH_ENTERPRISE_TOKEN"
            server.repository(name := "ann/kernels", stage.repo)
            token = forges.TOKEN
        monkeypatch.setenv(variable, token)
        git(stage.repo, "remote", "add", "origin", server.clone_url(name))
        yield Hosted(stage, server, name, token, variable)


def one_change(stage, **flags):
    return stage.batch(workloads=workloads(train="add", tests="add"), **flags)


def test_each_change_gets_a_pull_request_with_the_measured_source_and_a_rerun_adds_none(hosted):
    hosted.stage.batch(workloads=workloads(train="add plus"))
    first = hosted.publish(is_draft=True)
    assert [result.action for result in first.values()] == ["opened", "opened"]
    assert hosted.show(first["add"].branch) == replaced(ADD, *WIDER)
    assert "BLOCK=128" in hosted.show(first["add"].branch, "plus.py")
    for pull in hosted.pulls():
        assert pull["draft"]
        assert re.findall(r"^## (.+)", pull["body"], re.MULTILINE) == ["Summary", "Scope", "Validation"]
    hosted.stage.batch(workloads=workloads(train="add plus"))
    assert [result.action for result in hosted.publish().values()] == ["unchanged", "unchanged"]
    assert len(hosted.pulls()) == 2
    everything = [*tree(hosted.stage.repo).values(), (hosted.stage.repo / ".git/config").read_bytes()]
    assert not any(hosted.token.encode() in content for content in [*everything, "".join(hosted.stage.logged).encode()])


def test_better_change_updates_its_pull_request_and_keeps_what_people_wrote(hosted):
    one_change(hosted.stage)
    branch = hosted.publish()["add"].branch
    hosted.server.edit(hosted.name, 1, title="Faster add", body=f"Above.\r\n{hosted.pulls()[0]['body']}\r\nBelow.")
    hosted.stage.wins, hosted.stage.title = {"add": [WIDER, WARPS]}, "another way"
    one_change(hosted.stage, is_fresh=True)
    assert hosted.action() == "updated"
    (pull,) = hosted.pulls()
    assert (pull["title"], pull["body"][:6], pull["body"][-6:]) == ("Faster add", "Above.", "Below.")
    assert "another way" in pull["body"]
    assert "wider blocks" not in pull["body"]
    assert hosted.show(branch) == replaced(ADD, *WIDER, *WARPS)


def test_closed_pull_request_stays_closed(hosted):
    one_change(hosted.stage)
    branch = hosted.publish()["add"].branch
    hosted.server.close(hosted.name, 1)
    hosted.stage.wins = {"add": [WARPS]}
    one_change(hosted.stage, is_fresh=True)
    assert "was closed" in hosted.publish()["add"].why
    assert [pull["state"] for pull in hosted.pulls()] == ["closed"]
    assert hosted.show(branch) == replaced(ADD, *WIDER)


@pytest.mark.parametrize("amends", [False, True], ids=["a commit", "an amendment"])
def test_persons_work_on_the_branch_is_never_overwritten(hosted, amends):
    one_change(hosted.stage)
    branch = hosted.publish()["add"].branch
    with hosted.clone(branch, pushes=not amends) as folder:
        write(folder, {"notes.md": "Mine.\n"})
        if amends:
            git(folder, "commit", "--quiet", "--all", "--amend", "--no-edit")
            hosted.server.push(folder, hosted.name, f"+HEAD:refs/heads/{branch}")
    hosted.stage.wins = {"add": [WARPS]}
    one_change(hosted.stage, is_fresh=True)
    assert "a person's commits" in hosted.publish()["add"].why
    assert (hosted.show(branch, "notes.md"), hosted.show(branch)) == ("Mine.\n", replaced(ADD, *WIDER))


def test_base_that_changed_under_the_site_is_judged_again_and_only_once(hosted):
    stage = hosted.stage
    one_change(stage)
    with hosted.clone("main") as folder:
        write(folder, {"notes.md": "Far from it.\n"})
    stage.executed.clear()
    branch = hosted.publish()["add"].branch
    assert not stage.executed
    with hosted.clone("main") as folder:
        write(folder, {"add.py": replaced(ADD, *WARPS)})
    assert "would first be judged again" in hosted.publish(is_dry=True)["add"].why
    assert (hosted.action(), hosted.action()) == ("updated", "unchanged")
    pushed = hosted.show(branch)
    assert pushed == replaced(ADD, *WARPS, *WIDER)
    assert [run.offered for run in stage.executed] == [digests_of({"add.py": pushed.encode()})] * 2


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (WARPS, "judged again it is rejected"),
        (("BLOCK=128)", "BLOCK=32)"), "the same lines"),
        (WIDER, "already has it"),
    ],
)
def test_change_that_no_longer_stands_on_the_base_is_not_published(hosted, edit, why):
    one_change(hosted.stage)
    hosted.stage.verdict_for = lambda *_: "rejected"
    with hosted.clone("main") as folder:
        write(folder, {"add.py": replaced(ADD, *edit)})
    assert why in hosted.publish()["add"].why
    assert hosted.pulls() == []


def test_together_is_one_pull_request_with_every_commit(hosted):
    store = hosted.stage.batch()
    (result,) = hosted.publish(together=True).values()
    with hosted.clone(result.branch, pushes=False) as folder:
        assert len(git(folder, "log", "--format=%s", "origin/main..").splitlines()) == 3
        assert git(folder, "rev-parse", "HEAD^{tree}") == git(
            store.repo, "rev-parse", f"{store.batch().branch}^{{tree}}"
        )
    assert len(hosted.pulls()) == 1


def test_bad_token_and_dry_run_change_nothing_and_a_retry_works(hosted, monkeypatch):
    one_change(hosted.stage)
    refused = kernelhone(hosted.stage.repo, "pr", **{hosted.variable: "not-the-token"})
    assert (refused.returncode, "not-the-token" in refused.stderr, "Traceback" in refused.stderr) == (2, False, False)
    assert "## Validation" in kernelhone(hosted.stage.repo, "pr", "--dry-run").stdout
    assert hosted.pulls() == []
    (result,) = answer(kernelhone(hosted.stage.repo, "pr", "--json"))["pull_requests"]
    assert (result["action"], result["url"]) == ("opened", hosted.pulls()[0]["html_url"])


def test_failed_push_costs_that_change_alone_and_can_be_retried(hosted):
    hosted.stage.batch(workloads=workloads(train="add plus"))
    in_the_way = f"refs/heads/{hosted.publish(is_dry=True)['add'].branch}/mine"
    hosted.server.push(hosted.stage.repo, hosted.name, f"HEAD:{in_the_way}")
    failed = kernelhone(hosted.stage.repo, "pr", "--json")
    assert (failed.returncode, [result["action"] for result in answer(failed)["pull_requests"]]) == (
        2,
        ["failed", "opened"],
    )
    hosted.server.push(hosted.stage.repo, hosted.name, f":{in_the_way}")
    assert [result.action for result in hosted.publish().values()] == ["opened", "unchanged"]


TEMPLATE = """\
## Purpose
<!-- What does it do?
## Benchmarks
-->

## Test Plan

## Test Result

## Checklist of tests
- [ ] I have read the guide.
"""


def test_body_follows_the_template_and_a_rerun_keeps_the_boxes_that_were_ticked(hosted):
    one_change(hosted.stage)
    with hosted.clone("main") as folder:
        write(folder, {".github/PULL_REQUEST_TEMPLATE.md": TEMPLATE.replace("\n", "\r\n")})
        git(folder, "add", ".")
    hosted.publish()
    text = hosted.pulls()[0]["body"]
    landmarks = ["## Purpose", "end to end on", "Who wrote what", "<!-- What does it do?\n## Benchmarks\n-->"]
    landmarks += ["## Test Plan", "kernelhone verify", "## Test Result", "Speed-up", "### Checks"]
    landmarks += ["## Checklist of tests\n- [ ] I have", "## Scope"]
    assert sorted(landmarks, key=text.index) == landmarks
    assert "## Summary" not in text and "## Validation" not in text
    assert any(line.endswith("left for you to tick: 1") for line in hosted.stage.logged)
    assert hosted.action() == "unchanged"
    hosted.server.edit(hosted.name, 1, body=text.replace("[ ]", "[x]"))
    hosted.stage.wins, hosted.stage.title = {"add": [WARPS]}, "another way"
    one_change(hosted.stage, is_fresh=True)
    assert hosted.action() == "updated"
    text = hosted.pulls()[0]["body"]
    assert ("[x] I have" in text, "wider blocks" in text, text.count("Who wrote what")) == (True, False, 1)


def test_sign_off_is_a_trailer_and_is_added_to_a_branch_that_lacks_it(hosted):
    one_change(hosted.stage)
    branch = hosted.publish()["add"].branch
    assert [hosted.action(signs_off=True), hosted.action(signs_off=True)] == ["updated", "unchanged"]
    with hosted.clone(branch, pushes=False) as folder:
        author, signer = git(folder, "log", "-1", "--format=%an <%ae>%n%(trailers:key=Signed-off-by,valueonly)").split(
            "\n"
        )[:2]
    assert signer == author


def test_open_pull_requests_are_named_only_if_they_edit_the_same_functions(hosted):
    one_change(hosted.stage)
    origin = Remote(hosted.stage.repo, "origin")
    forge = connect(origin, origin, None, None, print)
    edits = [
        {"add.py": ADD + "\n\ndef other():\n    pass\n"},
        {"add.py": replaced(ADD, *WARPS)},
        {"plus.py": "def add(:\n"},
        {"add.py": replaced(ADD, "BLOCK=128)", "BLOCK=64)")},
        {"add.py": replaced(ADD, "BLOCK=128)", "BLOCK=32)")},
    ]
    for number, files in enumerate(edits, start=1):
        with hosted.clone("main", pushes=False) as folder:
            write(folder, files)
            git(folder, "commit", "--quiet", "--all", "-m", "Theirs")
            hosted.server.push(folder, hosted.name, f"HEAD:refs/heads/theirs-{number}")
        forge.open(f"theirs-{number}", "main", f"Idea {number}", "", False)
    hosted.server.close(hosted.name, 5)
    named = re.findall(r"^  - (#.*)", hosted.publish()["add"].body, re.MULTILINE)
    assert named == ["#2 (Idea 2) edits `add_kernel`", "#4 (Idea 4) edits `add`"]
    assert hosted.action() == "unchanged"


def test_maintainer_gets_the_judged_diff_from_a_clone_that_lacks_the_branch(hosted):
    one_change(hosted.stage)
    with hosted.clone("main", pushes=False) as folder:
        script = re.search(r"```sh\n(.*)\nkernelhone", hosted.publish()["add"].body, re.DOTALL)[1]
        url = hosted.server.clone_url(hosted.name)
        git(folder, "config", f"url.{url.replace('://', f'://ann:{hosted.token}@')}.insteadOf", url)
        subprocess.run(["sh", "-ec", f"{script}\ngit apply change.patch"], cwd=folder, check=True)
        assert (folder / "add.py").read_text() == replaced(ADD, *WIDER)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    forges.forget_logins(monkeypatch, tmp_path)
    return staged(tmp_path, monkeypatch)


def dry(stage, name=None):
    return publish(stage.repo, name, PublishOptions(is_dry=True), {}, print)[0]


def test_dry_run_needs_no_remote_and_its_body_has_the_evidence(stage):
    one_change(stage, shapes=["768=1000"])
    text = dry(stage).body
    speedup = ledgers.timed()["end_to_end"].speedup
    for wanted in (
        "too few warps are in flight",
        "at least 1056 rows; the old grid elsewhere",
        "Made-up GPU",
        f"| train | accepted | 93.47 | 85.81 | {speedup}, 6 pairs |",
        "| add | 32768×1000, bfloat16 | 200.0 | 166.7 | 1.200× (95%: 1.143–1.260) |",
        "| tests | 31 |",
        "1 of 1 test command passed",
        "`python add` passes with this change",
        "programs 132 → 1056",
        "drop the tail's mask: output 0 differs",
        "kernelhone verify change.patch --shapes 768=1000 -- python add",
    ):
        assert wanted in text
    with pytest.raises(ForgeError, match="no git remote `origin`"):
        publish(stage.repo, None, PublishOptions(), {}, print)


def test_body_of_any_size_fits_and_keeps_its_sections(stage):
    stage.wins = {"add": [("x + y", f"x + y + {number}") for number in range(150)]}
    stage.record = dict.fromkeys(("bad_relation", "changed_relation", "guard_and_fallback"), "ü" * 50_000)
    one_change(stage)
    text = dry(stage).body
    assert len(text) < 65_536
    assert re.findall(r"^## (.+)", text, re.MULTILINE) == ["Summary", "Scope", "Validation"]
    assert "kernelhone verify" in text


def test_models_words_stay_text_in_the_body(stage):
    from markdown_it import MarkdownIt

    end = frame.block("").splitlines()[-1]
    words = f"x\n\n# Head <img src=a> [a](b) ![c](d) **e** | ``` @ann #1 https://a.example\n{end}\n`{end}`"
    stage.title, stage.record = words, {"bad_relation": words, "preconditions": [words]}
    stage.batch(workloads=[{"name": words, "command": "python add"}])
    text = dry(stage).body
    page = MarkdownIt("commonmark").enable("table").render(text)
    assert not re.search(r"<(img|a|h1)\b|<strong>e<", page)
    assert not re.search(r"@ann|#1|https://", re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL))
    assert frame.filled(f"a\n{text}\nb", {}) == f"a\n{frame.block('')}\nb"


def test_key_in_a_workloads_command_stays_out_of_the_body_and_the_commit(stage):
    command = "HF_TOKEN=plain-words add"
    store = stage.batch(workloads=[command])
    assert "HF_TOKEN=" in (text := dry(stage).body)
    assert "plain-words" not in text + git(stage.repo, "log", store.batch().branch)


def test_branch_name_is_plain_whatever_the_site_is_called(tmp_path, monkeypatch):
    stage = staged(tmp_path, monkeypatch, {"-a b$(c).py": ADD.replace("add", "größe_核")})
    stage.batch(workloads=workloads(train="größe_核"))
    result = dry(stage)
    assert re.fullmatch(r"kernelhone/groe-[0-9a-f]{6}", result.branch)
    assert shlex.split(re.search(r"git diff .*", result.body)[0])[2].endswith(f"...{result.branch}")


def test_accepted_optimize_is_published_like_a_batch_and_no_other_is(stage):
    ledger = optimized(stage)
    assert (dry(stage).action, dry(stage, ledger.run_id).title) == ("would open", "Speed up layer_norm: wider blocks")
    assert json.loads(kernelhone(stage.repo, "report", "--json").stdout)["run_id"] == ledger.run_id
    with pytest.raises(InputError, match="is inconclusive, and only an accepted change is published"):
        dry(stage, ledgers.inconclusive(stage.repo).run_id)


def optimized(stage, fields=None, **win_fields):
    """Stores an accepted `optimize` of add.py."""
    base, files = {"add.py": ADD.encode()}, {"add.py": replaced(ADD, *WIDER).encode()}
    win = ledgers.win(1, "layer_norm", "wider blocks", files=digests_of(files), correct=True, **win_fields)
    fields = {"base": digests_of(base), "footprint": digests_of(base)} | ledgers.timed() | (fields or {})
    ledger = ledgers.save(stage.repo, [win], **fields)
    ledger.store(base), ledger.store(files)
    return ledger


def test_body_marks_rows_that_run_the_old_code_and_states_memory_and_tests(stage):
    outside = ledgers.timing("layer_norm", 1.047, sizes={32768: 256}).model_copy(update={"is_unchanged": True})
    timings = [outside, ledgers.timing("layer_norm", 1.5, sizes={32768: 16384, 768: 1536})]
    optimized(stage, timings=timings, peak_bytes=(97 << 20, 109 << 20))
    text = dry(stage).body
    assert "| 256×768, bfloat16 | 200.0 | 191.0 | none: runs the old code † |" in text and "1.047" not in text
    assert "| 16384×1536, bfloat16 | 200.0 | 133.3 | 1.500×" in text
    assert "97.0 MB → 109.0 MB, which is 12.0 MB more. The whole workload peaked at 1024.0 MB" in text
    assert "The repository's tests: **not run**" in text


@pytest.mark.parametrize(
    ("proposer", "tuning", "words"),
    [
        ("built-in", "12 timed", "a fixed rule, `m`, with no language model. A search by kernelhone's tuner chose"),
        ("model", "", "written by a language model, `big-one`.\n"),
        ("Inductor", "", "generated by `torch.compile`'s Inductor"),
        ("an outside agent", "", "submitted by an outside agent, which may be a language model"),
    ],
)
def test_body_says_who_wrote_each_edit(stage, proposer, tuning, words):
    optimized(stage, {"settings": Settings(model="big-one")}, origin=Origin(proposer=proposer, move="m"), tuning=tuning)
    assert words in dry(stage).body


def test_tests_that_fail_without_the_change_too_are_not_said_to_pass(stage):
    store = one_change(stage)
    (ledger,) = (store.ledger(trial.run) for trial in store.batch().together.trials if trial.workload == "tests")
    ledger.save_run(ledger.run().model_copy(update={"verdict": "inconclusive"}))
    assert "0 of 1 test command passed" in (text := dry(stage).body) and "is **not** known to pass" in text


def test_reproduction_carries_the_workloads_flags_and_names_the_scripts_that_a_maintainer_lacks(stage):
    settings = Settings(client="python load.py", ready="8000", policy="fast", max_error=0.01, test="pytest -q")
    optimized(stage, {"settings": settings, "command": ["/opt/env/bin/python3", "train.py"]})
    text = dry(stage).body
    flags = "--policy fast --max-error 0.01 --test 'pytest -q' --ready 8000 --client 'python load.py'"
    assert f"kernelhone verify change.patch {flags} -- python train.py\n" in text and "/opt/env" not in text
    assert "runs `train.py`, `load.py`, which this repository does not have" in text
    assert "- `ops.py:layer_norm` on `bfloat16[32768×768]`" in text


def test_change_to_an_installed_package_is_refused_with_the_way_upstream(stage):
    ledger = optimized(stage, {"packages": {"add": Package(copied_from="/env/add.py", release="adder 1.2")}})
    refused = kernelhone(stage.repo, "pr", "--dry-run")
    assert refused.returncode == 2
    assert "a private copy of adder 1.2" in refused.stderr and f"git apply '{ledger.patch}'" in refused.stderr


def test_dry_run_of_a_run_that_found_nothing_says_so(stage):
    ledgers.save(stage.repo, [], **ledgers.timed() | {"verdict": "unmeasured"})
    refused = kernelhone(stage.repo, "pr", "--dry-run")
    assert refused.returncode == 2 and "found no change" in refused.stderr


def test_named_template_is_used_and_a_missing_one_or_an_unknown_signer_is_refused(stage, tmp_path):
    write(stage.repo, {"forms/kernel.md": "---\nname: Kernel\n---\n**AI disclosure**\n"})
    git(stage.repo, "add", "."), git(stage.repo, "commit", "--quiet", "-m", "Add a form")
    optimized(stage)
    (result,) = answer(kernelhone(stage.repo, "pr", "--dry-run", "--json", "--template", "forms/kernel.md"))[
        "pull_requests"
    ]
    assert re.match(r"\*\*AI disclosure\*\*\n\n<!--.*\n\n### Who wrote what", result["body"])
    assert "has no file form.md" in kernelhone(stage.repo, "pr", "--dry-run", "--template", "form.md").stderr
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    with pytest.raises(InputError, match="--signoff needs your name"):
        publish(stage.repo, None, PublishOptions(is_dry=True, signs_off=True), {}, print)


def test_commit_message_says_each_thing_once(stage):
    stage.wins = {"add": [WIDER, WARPS]}
    stage.record = {"bad_relation": "Too few warps run. They wait.", "changed_relation": "Work to SMs: wider blocks."}
    store = stage.batch(workloads=workloads(train="add", tests="add", test_more="add"))
    text = " ".join(git(stage.repo, "log", "-1", "--format=%B", store.batch().branch).split())
    assert [text.count(words) for words in ("wider blocks", "Too few warps", "the script says")] == [1, 1, 1]
    assert "On train, tests, test_more: the script says accepted." in text


def test_reproduction_is_the_diff_that_was_judged(stage):
    store = one_change(stage)
    git(stage.repo, "branch", (result := dry(stage)).branch, store.batch().branch)
    script = re.search(r"```sh\n(.*)\nkernelhone", result.body, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", f"{script}\ngit apply change.patch"], cwd=stage.repo, check=True)
    assert (stage.repo / "add.py").read_text() == replaced(ADD, *WIDER)


def test_candidate_that_the_budget_cut_short_is_not_listed_as_rejected(stage):
    ledger = optimized(stage)
    ruling = GateResult(verdict="inconclusive", gate="correctness", reason="no verdict")
    for number, title, left in ((2, "unfinished idea", ["every gate"]), (3, "noisy idea", [])):
        fields = {"number": number, "title": title, "passed": [], "ruling": ruling, "left_for_later": left}
        ledger.save(ledger.candidate(1).model_copy(update=fields))
    text = dry(stage).body
    assert "noisy idea" in text and "unfinished idea" not in text
