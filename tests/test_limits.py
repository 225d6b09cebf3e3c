import ast
import json
import sys
from types import SimpleNamespace

import pytest

from kernelhone import limits
from kernelhone.agent import runs
from kernelhone.agent.llm.parsing import read_reply
from kernelhone.agent.proposers import edits_to_proposal, prompt_context
from kernelhone.agent.proposers.llm.recording import Recording
from kernelhone.conversations import Message
from kernelhone.errors import DraftError, InputError
from kernelhone.evidence import Symbol
from kernelhone.kernels import kernelbench
from kernelhone.kernels.source.apply_edit import Edit
from kernelhone.kernels.source.ast_builders import substituted
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import parse
from kernelhone.records import Record
from kernelhone.sandbox.repo import patches
from kernelhone.settings import load_settings
from kernelhone.skills.loader import read_skills
from tests.models import RECORD, candidate
from tests.repos import ADD, write

NESTED = "[" * 5000 + "]" * 5000
SOURCES = {
    "elifs": lambda count: "def f(x):\n    if x: pass\n" + "    elif x: pass\n" * count,
    "sum": lambda count: "y = x" + " + x" * count + "\n",
    "calls": lambda count: "y = x" + ".f()" * (count // 2) + "\n",
    "or": lambda count: "y = x" + " or x" * count + "\n",
    "conditionals": lambda count: "y = " + "x if x else " * count + "x\n",
    "strings": lambda count: "y = (\n" + "    'text'\n" * count + ")\n",
}
DEEP = SOURCES["elifs"](400)


@pytest.mark.parametrize("count", [400, 20_000])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_deep_source_is_refused(source, count):
    with pytest.raises(limits.LimitError, match="more than 150"):
        parse(source(count).encode())


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_source_at_the_limit_can_be_rewritten(source):
    parsed = parse(source(limits.MAX_SOURCE_DEPTH - 5).encode())
    assert not Edits(parsed)
    assert "x" not in ast.unparse(substituted(parsed.tree, {"x": "z"})).replace("f(x)", "").replace("text", "")


@pytest.mark.parametrize(
    ("content", "cause"), [(b"#" * (5 << 20), "4 MB"), (b"1," * 400_000, "words")], ids=["", "dense"]
)
def test_huge_source_is_refused(content, cause):
    with pytest.raises(limits.LimitError, match=cause):
        parse(content)


def test_deep_file_stops_a_run_only_if_it_launches_kernels(tmp_path):
    write(tmp_path, {"ops.py": ADD, "deep.py": "from ops import add_kernel\n" + DEEP, "huge.py": b"#" * (5 << 20)})
    code = Codebase(tmp_path)
    assert code.users(Symbol(file="ops.py", name="add_kernel")) == {Symbol(file="ops.py", name="add")}
    with pytest.raises(InputError, match=r"deep\.py.*150 levels"):
        code["deep.py"].symbol_at(3)
    with pytest.raises(InputError, match=r"huge\.py.*4 MB"):
        code["huge.py"].kernel("kernel")


def verify(repo, patch, record=None):
    (file := repo.parent / "change.patch").write_bytes(patch)
    runs.start(runs.Request("verify", repo, [sys.executable, "main.py"], {}, file, record), lambda _: None)


PATCHES = {
    "deep": (lambda: patches.diff({"ops.py": ADD.encode()}, {"ops.py": (ADD + DEEP).encode()}), "ops.py.*150 levels"),
    "large": (lambda: b"#" * (9 << 20), "8 MB"),
    "files": (lambda: b"--- /dev/null\n+++ b/x.py\n@@ -0,0 +1 @@\n+x\n" * 1001, "1,000 files"),
    "hunks": (lambda: b"--- a/ops.py\n+++ b/ops.py\n" + b"@@ -1 +1 @@\n-x\n+y\n" * 10_001, "10,000 hunks"),
}


@pytest.mark.parametrize(("patch", "cause"), PATCHES.values(), ids=PATCHES)
def test_patch_past_a_limit_leaves_no_run(add_repo, patch, cause):
    with pytest.raises(InputError, match=cause):
        verify(add_repo, patch())
    assert not list(add_repo.glob(".kernelhone/runs/*"))


def record_with(field, key, value):
    return json.dumps(RECORD | {field: RECORD[field] | {key: value}})


RECORDS = {
    "deep": (NESTED, "32 levels"),
    "large": (json.dumps(RECORD | {"new_cost": "x" * (2 << 20)}), "1 MB"),
    "infinity": (record_with("falsifier", "value", float("inf")), r"`falsifier\.value`.*finite"),
    "overflow": (record_with("falsifier", "value", "1e999"), r"`falsifier\.value`.*finite"),
    "nan": (record_with("predicted_effect", "ratio", float("nan")), r"`predicted_effect\.ratio`.*finite"),
}


@pytest.mark.parametrize(("text", "cause"), RECORDS.values(), ids=RECORDS)
def test_bad_record_is_refused(tmp_path, text, cause):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        edits_to_proposal.read_record(tmp_path / "record.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_record_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "record.json").write_text(record_with("predicted_effect", "ratio", None), encoding=encoding)
    assert edits_to_proposal.read_record(tmp_path / "record.json").predicted_effect.ratio is None


def test_infinity_assigned_to_a_record_is_never_stored(add_repo):
    record = Record(**RECORD)
    record.falsifier.value = float("inf")
    with pytest.raises(InputError, match=r"falsifier\.value"):
        verify(add_repo, b"", record)
    assert not (add_repo / ".kernelhone").exists()


def aliases(template):
    return "a0: &a0 {x: 1}\n" + "\n".join(f"a{n + 1}: &a{n + 1} " + template % (f"*a{n}, " * 9) for n in range(12))


SKILLS = {
    "deep": (f"x: {NESTED}", "32 levels"),
    "aliases": (aliases("[%s]"), "100,000 values"),
    "merges": (aliases("{<<: [%s]}"), "100,000 values"),
    "cycle": ("x: &x [*x]", "32 levels"),
    "long": ("x: " + "y" * 70_000, "64 KB"),
    "large": ("---\n" + "y" * (2 << 20), "1 MB"),
    "trigger": (f"metadata:\n  trigger: {'not ' * 900}has_dot", "150 levels"),
    "longer_trigger": (f"metadata:\n  trigger: {'not ' * 9000}has_dot", "150 levels"),
}


@pytest.mark.parametrize(("more", "cause"), SKILLS.values(), ids=SKILLS)
def test_skill_past_a_limit_is_refused(tmp_path, more, cause):
    write(tmp_path, {"ours/SKILL.md": f"---\nname: ours\ndescription: d\n{more}\n---\n".encode()})
    with pytest.raises(InputError, match=f"SKILL.md.*{cause}"):
        read_skills(tmp_path)


SETTINGS = {
    "deep": (f"shapes = {NESTED}", {}, "kernelhone.toml.*32 levels"),
    "dotted_key": ("a." * 200_000 + "a = 1", {}, "32 levels"),
    "table": ("[" + "'a'." * 200_000 + "a]", {}, "32 levels"),
    "large": ("#" * (2 << 20), {}, "1 MB"),
    "infinity": ("capture_limit_gb = inf", {}, "capture_limit_gb.*finite"),
    "probe": ("", {"probe": NESTED}, "--probe.*32 levels"),
    "metric": ("", {"metric": "(" * 5000 + ")" * 5000}, "--metric.*levels"),
}


@pytest.mark.parametrize(("text", "flags", "cause"), SETTINGS.values(), ids=SETTINGS)
def test_setting_past_a_limit_is_refused(tmp_path, text, flags, cause):
    (tmp_path / "kernelhone.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_settings(tmp_path, flags)


def test_deep_variable_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELHONE_SHAPES", NESTED)
    with pytest.raises(InputError, match=r"KERNELHONE_.*32 levels"):
        load_settings(tmp_path, {})


@pytest.mark.parametrize(("text", "cause"), [(NESTED, "32 levels"), (" " * (17 << 20), "16 MB")], ids=["deep", "large"])
def test_replay_file_past_a_limit_is_refused(tmp_path, text, cause):
    (tmp_path / "site.json").write_text(text)
    with pytest.raises(InputError, match=f"site.json.*{cause}"):
        Recording(tmp_path)


def test_deep_or_undecodable_problem_is_refused():
    with pytest.raises(InputError, match=r"1_x\.py.*150 levels"):
        kernelbench.is_problem(DEEP.encode(), "1_x.py")
    problem = b"class Model:\n def forward(s): 1\ndef get_inputs(): 1\ndef get_init_inputs(): 1\n# \xe4\n"
    with pytest.raises(InputError, match=r"cannot decode 1_x\.py"):
        kernelbench.is_problem(problem, "1_x.py")


REPLIES = {
    "deep": ('{"stop": ' + NESTED + "}", "32 levels"),
    "deep_but_parsed": ('{"stop": ' + "[" * 500 + "]" * 500 + "}", "32 levels"),
    "large": ("x" * (2 << 20), "1 MB"),
    "passages": (candidate("x", "y") + "\n```python file=ops.py\n" + "<<<<<\n=====\n" * 5000 + "```\n", "200 edits"),
    "infinity": ('{"title": "t", "record": ' + RECORDS["infinity"][0] + "}", r"record\.falsifier\.value"),
}


@pytest.mark.parametrize(("text", "cause"), REPLIES.values(), ids=REPLIES)
def test_reply_past_a_limit_goes_back_to_the_model(text, cause):
    with pytest.raises(DraftError, match=cause):
        read_reply(Message(role="assistant", text=text))


EDITS = {
    "definition": ([Edit(file="ops.py", new=DEEP)], "150 levels"),
    "passage": ([Edit(file="ops.py", old="x + y", new="x" + " + y" * 900)], "150 levels"),
    "large": ([Edit(file="ops.py", new="#" * (2 << 20))], "1 MB"),
    "many": ([Edit(file="ops.py", new="x = 1")] * 201, "200 edits"),
    "huge_file": ([Edit(file="huge.py", new="x = 1")], "4 MB"),
}


@pytest.mark.parametrize(("edits", "cause"), EDITS.values(), ids=EDITS)
def test_edits_past_a_limit_go_back_to_their_author(tmp_path, edits, cause):
    write(tmp_path, {"ops.py": ADD, "huge.py": b"#" * (5 << 20)})
    context = SimpleNamespace(site_view=SimpleNamespace(code=Codebase(tmp_path)))
    with pytest.raises(DraftError, match=cause):
        edits_to_proposal.proposal_from(context, edits_to_proposal.View({}, 0), edits, "title", Record(**RECORD), None)


@pytest.mark.parametrize(("first_line", "encoding"), [("# coding: latin-1", "latin-1"), ("", "utf-8-sig")])
def test_model_sees_source_in_its_declared_encoding(tmp_path, first_line, encoding):
    write(tmp_path, {"ops.py": f"{first_line}\r\nNAME = 'größe'\r\n".encode(encoding)})
    assert prompt_context._excerpt(Codebase(tmp_path), "ops.py", {"NAME"}) == f"{first_line}\nNAME = 'größe'".strip()
