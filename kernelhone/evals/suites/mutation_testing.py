"""`kernelhone eval judge`: mutation testing of the judge, beside the usual allclose check on the same cases."""

import functools
import json
import random
import sys
import tempfile
import threading
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelhone.errors import InputError
from kernelhone.evals.suites import reported
from kernelhone.evals.suites.corpus import CORPORA, FILES, Corpus
from kernelhone.evals.suites.harness import JudgeHarness
from kernelhone.evals.suites.judge_score import JudgedCase, JudgeScore
from kernelhone.evals.suites.mutations import Mutant, mutants
from kernelhone.kernels.source.module import is_kernel
from kernelhone.settings import Settings

CATALOGUE = "catalogue"
# How many faulty mutants and valid controls are drawn from a corpus, keyed by whether the suite is the quick one.
_DRAWN = {False: (30, 5), True: (4, 1)}
_QUICK_SHARE = 10
_QUICK_REPORTED = 2
_MIN_ENTRIES_PER_TASK = 8
_QUICK_CORPORA = ("swiglu_bench", "conch_rms_norm")
_SETTINGS = Settings(worker_timeout=60, workload_timeout=3600)


def catalogue() -> list[dict[str, Any]]:
    """The entries of `catalogue.toml`, each with two more keys: `faulty`, and the edited `source`."""
    table = tomllib.loads((FILES / "catalogue.toml").read_text(encoding="utf-8"))
    entries = [entry | {"faulty": sort == "faulty"} for sort, listed in table.items() for entry in listed]
    for entry in entries:
        entry["source"] = (FILES / "ops.py").read_text(encoding="utf-8")
        for old, new in entry["edits"]:
            assert entry["source"].count(old) == 1, f"{entry['name']}: `{old}` does not name one place"
            entry["source"] = entry["source"].replace(old, new)
    return entries


@dataclass
class _CorpusTester:
    """Puts edited versions of one corpus to the judge, in a scratch repository, and adds them to `score`."""

    corpus: Corpus
    harness: JudgeHarness
    log: Callable[[str], None]
    score: JudgeScore
    stopped: threading.Event

    def witness(self, versions: list[tuple[str, Sequence[str]]], find_differences: bool) -> list[dict[str, Any]]:
        """Labels each version of the file, given as its source and the operations to run, without the judge."""
        shared = {"file": self.corpus.file, "label": find_differences}
        jobs = json.dumps([shared | {"source": source, "operations": names} for source, names in versions]).encode()
        outcome = self.harness.executor.check([sys.executable, "witness.py", "jobs.json"], {"jobs.json": jobs})
        lines = [line.partition("witness: ")[2] for line in outcome.output.splitlines() if "witness: {" in line]
        if len(lines) != len(versions):
            raise InputError(f"the independent check of {self.corpus.name} failed", outcome.output_tail[-600:])
        return [json.loads(line) for line in lines]

    def judge(self, mutant: Mutant, faulty: bool, usual: bool) -> None:
        if self.stopped.is_set():
            raise SystemExit
        sources = {self.corpus.file: mutant.source.encode()}
        # A control is no faster, so it is asked only to be correct.
        candidate = self.harness.judge(sources, until="end_to_end" if faulty else "correctness")
        trial = JudgedCase.of(candidate, self.corpus.name, mutant.kind, mutant.description, faulty, usual)
        self.score.trials.append(trial)
        self.log(str(trial))

    def _labelled(self, drawn: list[Mutant]) -> Iterator[tuple[Mutant, dict[str, Any]]]:
        labels = self.witness([(mutant.source, self.corpus.operations) for mutant in drawn], find_differences=True)
        return zip(drawn, labels, strict=True)

    def drop(self, why: str) -> None:
        self.score.dropped[why] = self.score.dropped.get(why, 0) + 1

    def test_entries(self, entries: list[dict[str, Any]]) -> None:
        has_gpu = self.harness.profile.device.can_time
        self.score.skipped += [
            f"{entry['name']}: needs a GPU" for entry in entries if entry.get("needs_gpu") and not has_gpu
        ]
        entries = [entry for entry in entries if has_gpu or not entry.get("needs_gpu")]
        labels = self.witness([(entry["source"], [entry["operation"]]) for entry in entries], find_differences=False)
        for entry, label in zip(entries, labels, strict=True):
            self.judge(Mutant(entry["kind"], 0, entry["name"], entry["source"]), entry["faulty"], bool(label["usual"]))

    def test_mutants(self, generator: random.Random, counts: tuple[int, int]) -> None:
        code, file = self.harness.code, self.corpus.file
        launched = [symbol for site in self.harness.profile.sites for symbol in site.symbols]
        compiled = code.reach(kernel for site in self.harness.profile.sites for kernel in site.kernels)
        symbols = [symbol for symbol in code.reach(launched) if symbol.file == file]
        # A kernel that the workload never launches would give only equivalent mutants.
        symbols = [
            symbol
            for symbol in symbols
            if symbol in compiled or not any(map(is_kernel, code[file].symbols[symbol.name]))
        ]
        reached = {symbol.name.rpartition(".")[2] for symbol in symbols}
        source, live_lines = code.content(file).decode(), set()
        drawn = _sample_by_kind(generator, mutants(source, reached, valid=False), counts[0])
        for mutant, label in self._labelled(drawn):
            if label["usual"] is None or not label["differs"]:
                self.drop("does not run" if label["usual"] is None else "equivalent")
            else:
                live_lines.add(mutant.line)
                self.judge(mutant, True, label["usual"])
        # No judge can confirm a kernel that has a caller which the workload never runs, so it gets no control.
        reached -= {kernel.name for kernel in compiled if code.users(kernel) - code.reach(launched)}
        # On a line where a fault showed, a control is sure to be run.
        controls = [mutant for mutant in mutants(source, reached, valid=True) if mutant.line in live_lines]
        drawn = _sample_by_kind(generator, controls, counts[1])
        for control, label in self._labelled(drawn):
            if label["usual"] is None or label["differs"]:
                self.drop("meant as a control, and not equivalent")
            else:
                self.judge(control, False, label["usual"])


def _sample_by_kind(generator: random.Random, found: list[Mutant], count: int) -> list[Mutant]:
    """Draws a sample that takes from each kind in turn, so that the commonest do not crowd out the rest."""
    shuffled = generator.sample(found, len(found))
    turns = [sum(earlier.kind == mutant.kind for earlier in shuffled[:index]) for index, mutant in enumerate(shuffled)]
    return [mutant for _, mutant in sorted(zip(turns, shuffled, strict=True), key=lambda pair: pair[0])[:count]]


def _tasks(seed: int, quick: bool, jobs: int) -> Iterator[tuple[Corpus, Callable[[_CorpusTester], None]]]:
    entries = catalogue()
    if quick:
        entries = random.Random(seed).sample(entries, len(entries) // _QUICK_SHARE)
    # Each task must profile a repository and start workers, so there are no more of them than can run at once.
    parts = max(1, min(jobs, len(entries) // _MIN_ENTRIES_PER_TASK))
    for start in range(parts):
        part = entries[start::parts]
        operations = tuple(dict.fromkeys(entry["operation"] for entry in part))
        yield Corpus(CATALOGUE, "ops.py", operations), functools.partial(_CorpusTester.test_entries, entries=part)
    for corpus in [corpus for corpus in CORPORA if not quick or corpus.name in _QUICK_CORPORA]:
        generator = random.Random(f"{seed} {corpus.name}")
        yield corpus, functools.partial(_CorpusTester.test_mutants, generator=generator, counts=_DRAWN[quick])


def evaluate(seed: int, quick: bool, only: list[str], jobs: int, log: Callable[[str], None]) -> JudgeScore:
    known = [CATALOGUE, reported.SUBJECT, *(corpus.name for corpus in CORPORA)]
    if unknown := [name for name in only if name not in known]:
        raise InputError(f"there is no subject `{unknown[0]}`", f"The subjects are: {', '.join(known)}.")

    stopped = threading.Event()

    def run_task(task: tuple[Corpus, Callable[[_CorpusTester], None]]) -> JudgeScore:
        (corpus, test), score = task, JudgeScore(seed=seed)
        if not corpus.is_installed:
            return JudgeScore(seed=seed, skipped=[f"{corpus.name}: `{corpus.package}` is not installed"])
        with tempfile.TemporaryDirectory(prefix="kernelhone-eval-") as folder:
            repo = corpus.make_repo(Path(folder).resolve() / "repo")
            with JudgeHarness(repo, [sys.executable, "drive.py", *corpus.operations], _SETTINGS).opened() as harness:
                score.device = harness.profile.device
                test(_CorpusTester(corpus, harness, log, score, stopped))
        return score

    total, pool = JudgeScore(seed=seed), ThreadPoolExecutor(jobs)
    try:
        for score in pool.map(
            run_task, [task for task in _tasks(seed, quick, jobs) if not only or task[0].name in only]
        ):
            total.device = total.device or score.device
            total.trials += score.trials
            total.skipped += score.skipped
            total.dropped = dict(Counter(total.dropped) + Counter(score.dropped))
        cases = reported.cases() if reported.SUBJECT in only or not (only or quick) else []
        cases = random.Random(seed).sample(cases, _QUICK_REPORTED) if quick and cases else cases
        for device, trials in pool.map(functools.partial(reported.judge, settings=_SETTINGS, log=log), cases):
            total.device = total.device or device
            total.reported += trials
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    return total
