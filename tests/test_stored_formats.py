"""What an earlier release stored still opens whole. `stored/README.md` says how the files were made."""

import html
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from kernelhone import cache, estimate, ledger
from kernelhone.agent.chat.history import Chat, ChatHistory
from kernelhone.batches import Batch, BatchStore
from kernelhone.conversations import Conversation
from kernelhone.evals.suites.speed.results import SpeedResults
from kernelhone.evals.suites.speed.store import open_table
from kernelhone.evals.suites.speed.table import render
from kernelhone.evidence import Probe
from kernelhone.ledger import Ledger, Run
from kernelhone.records import Candidate
from tests.repos import answer, kernelhone, make_repo, tree

STORED = Path(__file__).parent / "stored" / "format_1"
MODELS = {
    "run.json": Run,
    "candidates/*.json": Candidate,
    "conversations/*.json": Conversation,
    "batch.json": Batch,
    "chat.json": Chat,
    "results.json": SpeedResults,
}
DOCUMENTS = {
    str(file.relative_to(STORED)): model for pattern, model in MODELS.items() for file in sorted(STORED.rglob(pattern))
}


def restored(name, folder):
    """A repository that has the workload's files, and that stored folder as its `.kernelhone/`."""
    repo = make_repo(folder / "repo", tree(next(STORED.glob("interrupted/runs/*/work/base"))))
    shutil.copytree(STORED / name, ledger.make_folder(repo, repo / ledger.FOLDER), dirs_exist_ok=True)
    return repo


def leaves(document, path=()):
    """Each plain value and empty container of a JSON document, by its path."""
    if not (isinstance(document, dict | list) and document):
        return {path: document}
    children = document.items() if isinstance(document, dict) else enumerate(document)
    return {below: leaf for key, child in children for below, leaf in leaves(child, (*path, key)).items()}


@pytest.mark.parametrize(("file", "model"), DOCUMENTS.items(), ids=DOCUMENTS)
def test_every_stored_field_survives_a_load_and_a_dump(file, model):
    stored = leaves(json.loads((STORED / file).read_bytes()))
    # A probe now lists only the integer tensors that it changes. The next test covers a changed one.
    stored = {path: leaf for path, leaf in stored.items() if (path[-1], leaf) != ("lengths", "captured")}
    dumped = leaves(json.loads(ledger.read(STORED / file, model).model_dump_json()))
    assert {path: dumped.get(path, "lost") for path in stored} == stored


def test_probe_of_other_lengths_keeps_its_tensor_and_its_pattern():
    stored = {"capture": "c", "values": "fresh", "only": 2, "lengths": "shorter"}
    assert Probe.model_validate(stored) == Probe(capture="c", values="fresh", patterns={2: "shorter"})


def reports(repo, stored_id):
    """The report as Markdown, as JSON and as HTML."""
    markdown = kernelhone(repo, "report", stored_id)
    assert markdown.returncode == 0, markdown.stderr
    document = answer(kernelhone(repo, "report", stored_id, "--json", "--html", "page.html"))
    return markdown.stdout, document, html.unescape((repo / "page.html").read_text())


@pytest.mark.parametrize(
    ("name", "verdict", "evidence"),
    [
        ("chat", "unmeasured", "BLOCK=512"),
        ("interrupted", None, "BLOCK=512"),
        ("rejected", "rejected", "size 512 as 511"),
        ("accepted", "accepted", "95%"),
    ],
)
def test_stored_run_is_reported_with_every_candidate(tmp_path, name, verdict, evidence):
    stored = Ledger.find(repo := restored(name, tmp_path), None)
    markdown, document, page = reports(repo, stored.run_id)
    titles = [json.loads(file.read_bytes())["title"] for file in sorted(stored.folder.glob("candidates/*.json"))]
    # The JSON of a `verify` run is its one candidate.
    candidates = document.get("candidates", [document])
    assert (document["verdict"], [candidate["title"] for candidate in candidates]) == (verdict, titles)
    for text in (evidence, *titles):
        assert text in markdown and text in page


def test_stored_batch_is_reported_with_its_change(tmp_path):
    store = BatchStore.find(repo := restored("batch", tmp_path), None)
    markdown, document, page = reports(repo, store.batch_id)
    assert [change["verdict"] for change in document["changes"]] == ["unmeasured"]
    for text in (markdown, page):
        assert "BLOCK=512" in text and "unmeasured" in text
    (change,) = store.batch().changes
    assert b"BLOCK=512" in store.sources(change.files)["ops.py"]


def test_stored_chat_still_offers_the_change_that_it_found(tmp_path):
    history = ChatHistory.find(repo := restored("chat", tmp_path), None)
    assert history.chat.command == ["python", "main.py"]
    assert b"BLOCK=512" in Ledger.find(repo, history.chat.offered).accumulated()["ops.py"]


def test_stored_tuning_cache_gives_its_configs_and_times():
    shutil.copytree(STORED / "cache" / "kernelhone", cache.location().parent)
    assert cache.recall(cache.digest("scale", [256, 1024])) == 1
    found = estimate("scale", (2000, 1000))
    assert (found.time_us, found.device) == (25, "NVIDIA H200")


def test_stored_speed_table_is_continued_and_rendered(tmp_path):
    folder = shutil.copytree(STORED / "speed", tmp_path / "speed")
    stored = ledger.read(folder / "1" / "results.json", SpeedResults)
    table = open_table(folder, stored.setup, stored.packages, print)
    assert (table.folder.name, table.results) == ("1", stored)
    assert "8.0 4.0 2.00× 2.0 4.00× 4.0 2.00× 1.0 8.00× accepted" in " ".join(render(table.results).split())


@pytest.mark.slow
@pytest.mark.no_gpu
def test_interrupted_run_is_resumed_with_the_candidate_that_it_had(tmp_path):
    stored = Ledger.find(repo := restored("interrupted", tmp_path), None)
    # The run remembers the Python that it was profiled in, which must be one that exists here.
    document = json.loads((file := stored.folder / "run.json").read_bytes())
    document["profile"]["interpreter"] |= {
        "executable": sys.executable,
        "path": ["{workspace}", *(folder for folder in sys.path if folder.startswith((sys.prefix, sys.base_prefix)))],
        "installed": [sys.prefix, sys.base_prefix],
    }
    file.write_text(json.dumps(document))
    result = kernelhone(repo, "resume", "--json", PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    resumed = answer(result)
    assert (resumed["verdict"], resumed["candidates"][0]["correct"]) == ("unmeasured", True), result.stderr
    # That release kept no manifest of its captures, so they cannot be trusted.
    assert "so they are made again" in result.stderr
    assert len(resumed["candidates"]) == 1
    assert "BLOCK=512" in stored.patch.read_text()
