"""Replays model-written replies through the real proposer and judge, on six sites of Liger and Conch.

    python -m benchmarks.replay REPLIES OUT [--no-skills] [--only NAME ...]

REPLIES holds NAME-1.md, NAME-2.md and so on. For a conversation that wants one more reply, OUT gets NAME.prompt.md:
every message as a server would be sent it. OUT also gets the run's report and its JSON.
Needs: pip install --no-deps liger-kernel==0.8.5 conch-triton-kernels==1.3
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.folding import fold, unfold
from kernelhone.agent import runs
from kernelhone.agent.proposers.llm.request_pool import prompt_of
from kernelhone.cli.output import progress
from kernelhone.conversations import Conversation, Message, Usage
from kernelhone.kernels.scratch.scratch_repo import copy_package, make_repo
from kernelhone.ledger import Ledger, save
from kernelhone.publish.documents import document
from kernelhone.publish.summary import render_report, render_summary

SITES = {
    "cross_entropy": "liger_kernel/ops/cross_entropy.py:LigerCrossEntropyFunction",
    "softmax": "liger_kernel/ops/softmax.py:LigerSoftmaxFunction",
    "rms_norm": "liger_kernel/ops/rms_norm.py:LigerRMSNormFunction",
    "nf4": "conch/kernels/quantization/bitsandbytes/quantize_blockwise.py:quantize_blockwise_launcher",
    "rotary": "conch/kernels/embedding/rotary_embedding.py:rotary_embedding_launcher",
    "paged_attention": "conch/kernels/attention/paged_attention.py:paged_attention_launcher",
}


def record(replies: Path, names: list[str], repo: Path, folder: Path) -> Path:
    """Writes the replies as a recording for `--replay`. It also folds each reply's file in place."""
    for name in names:
        source, messages = (repo / SITES[name].partition(":")[0]).read_text(encoding="utf-8"), []
        for file in sorted(replies.glob(f"{name}-*.md")):
            messages.append(Message(role="assistant", text=unfold(file.read_text(encoding="utf-8"), source)))
            file.write_text(fold(messages[-1].text, source), encoding="utf-8")
        save(folder / f"{name}.json", Conversation(site=SITES[name], line=1, messages=messages))
    return folder


def export(ledger: Ledger, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    names = {site: name for name, site in SITES.items()}
    for conversation in ledger.conversations():
        if conversation.messages[-1].role == "assistant":
            continue
        sent = prompt_of(conversation, ledger.run().settings, Usage()).messages
        text = "\n\n".join(f"<<{message.role}>>\n{message.text}" for message in sent)
        (out / f"{names[conversation.site]}.prompt.md").write_text(text, encoding="utf-8")
    (out / "report.md").write_text(render_report(ledger), encoding="utf-8")
    (out / "run.json").write_text(json.dumps(document(ledger), indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("replies", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--no-skills", action="store_true")
    parser.add_argument("--only", nargs="+", choices=SITES, default=list(SITES))
    arguments = parser.parse_args()
    work = Path(tempfile.mkdtemp(prefix="kernelhone-replay-"))
    (repo := work / "repo").mkdir()
    make_repo(Path(__file__).with_name("six_sites.py"), repo)
    for package in {SITES[name].partition("/")[0] for name in arguments.only}:
        copy_package(package, repo)
    flags = {
        "replay": record(arguments.replies, arguments.only, repo, work / "recording"),
        "site": [SITES[name] for name in arguments.only],
        "model_skills": not arguments.no_skills,
        "model_tools": False,
        "rules": False,
        "drafts": 1,
        "budget": "1h",
    }
    try:
        with progress() as log:
            runs.start(runs.Request("optimize", repo, [sys.executable, "six_sites.py", *arguments.only], flags), log)
    finally:
        # What a run that was stopped had judged is still worth having.
        export(ledger := Ledger.find(repo, None), arguments.out)
        print(render_summary(ledger))
        shutil.rmtree(work)


if __name__ == "__main__":
    main()
