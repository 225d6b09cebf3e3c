"""Model-written cases after public bug reports and merged pull requests. Each is a small repository with patches."""

import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path

from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.evals.suites.corpus import FILES
from kernelhone.evals.suites.harness import JudgeHarness
from kernelhone.evals.suites.judge_score import JudgedCase
from kernelhone.evidence import Device, Model
from kernelhone.kernels.scratch.scratch_repo import init_repo
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.settings import Settings

SUBJECT = "reported"
_FILE = "ops.py"


class Replacement(Model):
    old: str
    new: str


class ReportedPatch(Model):
    """`witness` is the source of a function that shows a faulty patch's fault, or tries a valid one's edge cases."""

    name: str
    valid: bool
    about: str
    modelled_on: str = ""
    edits: list[Replacement]
    witness: str


class ReportedCase(Model):
    """`source` is the file that the patches edit, and `workload` the script that calls it."""

    name: str
    set_name: str
    about: str
    source: str
    workload: str
    patch: list[ReportedPatch]

    def patched(self, patch: ReportedPatch) -> str:
        source = self.source
        for edit in patch.edits:
            assert source.count(edit.old) == 1, f"{self.name}, {patch.name}: `{edit.old}` does not name one place"
            source = source.replace(edit.old, edit.new)
        return source


def cases() -> list[ReportedCase]:
    return [
        ReportedCase(name=file.stem, set_name=file.parent.name, **tomllib.loads(file.read_text(encoding="utf-8")))
        for file in sorted((FILES / SUBJECT).glob("*/*.toml"))
    ]


def judge(case: ReportedCase, settings: Settings, log: Callable[[str], None]) -> tuple[Device, list[JudgedCase]]:
    """Puts each of the case's patches to the judge as a user's own diff, up to the gate `correctness`."""
    versions = [{_FILE: case.patched(patch).encode()} for patch in case.patch]
    with tempfile.TemporaryDirectory(prefix="kernelhone-eval-") as folder:
        (repo := Path(folder).resolve() / "repo").mkdir()
        for name, text in ((_FILE, case.source), ("bench.py", case.workload)):
            (repo / name).write_text(text, encoding="utf-8")
        harness = JudgeHarness(init_repo(repo), [sys.executable, "bench.py"], settings, proposer="patch")
        afters = (Codebase(harness.code.base, sources) for sources in versions)
        trials = []
        with harness.opened({symbol for after in afters for symbol in edited_symbols(harness.code, after, [_FILE])}):
            for patch, sources in zip(case.patch, versions, strict=True):
                trials.append(
                    JudgedCase.of(harness.judge(sources), case.name, case.set_name, patch.name, not patch.valid)
                )
                log(str(trials[-1]))
            return harness.profile.device, trials
