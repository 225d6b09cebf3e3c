"""Tunes each rewrite that fits a sample on its own, with no guard, and prints its time and peak memory on each shape.

Without a GPU it takes each rewrite's first seed, and nothing is timed.
"""

import argparse
import contextlib
import itertools
import math
import sys
import tempfile
from pathlib import Path

from kernelhone.errors import SandboxError
from kernelhone.evals.suites.harness import JudgeHarness
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.interleaved_timing import TimedVariant, time_interleaved
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.kernels.rewrites.change import Change, Config, Findings
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.scratch.scratch_repo import find_sample, make_repo
from kernelhone.kernels.tuning.evaluate import Evaluator
from kernelhone.kernels.tuning.quick_check import QuickCheck
from kernelhone.kernels.tuning.search import Search
from kernelhone.ledger import Screening, Sources
from kernelhone.settings import Settings

ROUNDS = 6


def tuned(harness: JudgeHarness, rewrite: Change) -> Config | None:
    if not harness.profile.device.can_time:
        return rewrite.seeds[0]
    worker = harness.workers.current_best({}).runner
    evaluate = Evaluator(harness.workers, worker, rewrite.site_view, Screening())
    search = Search(evaluate, lambda: False, passes=QuickCheck(harness.workers, worker, math.inf))
    return next((variant.config for variant in search.run([rewrite])), None)


def show(harness: JudgeHarness, site: Site, sources: Sources) -> None:
    with contextlib.closing(harness.workers.fresh(sources)) as version:
        workers = (harness.workers.baseline.runner, version.runner)
        for capture in site.captures:
            call, cells = call_of(site, Probe(capture=capture.id)), []
            try:
                if harness.profile.device.can_time:
                    time_interleaved(call, pair := [TimedVariant(worker) for worker in workers], ROUNDS)
                    cells.append(" → ".join(f"{side.median_us:.1f}" for side in pair) + " µs")
                cells.append(" → ".join(f"{worker.peak_bytes(call) / 2**20:.2f}" for worker in workers) + " MB")
            except SandboxError as error:
                cells.append(f"it fails: {error}")
            shapes = ", ".join("×".join(map(str, tensor.shape)) for tensor in capture.tensors)
            print(f"  {shapes}: {', '.join(cells)}")


def show_declined(findings: dict[str, Findings]) -> None:
    for name, found in findings.items():
        if not found:
            print(f"{name} declines: {'; '.join(dict.fromkeys(found.declined)) or 'the site has nothing for it'}")


def harness_for(name: str, folder: Path) -> JudgeHarness:
    if Path(name).is_dir():
        return JudgeHarness(Path(name).resolve(), [sys.executable, "bench.py"], Settings())
    sample = find_sample(name)
    return JudgeHarness(make_repo(sample, folder), [sys.executable, sample.name], Settings())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", help="A sample's name, or a repository that `packages/run.py` has made.")
    parser.add_argument("--only", nargs="+", choices=REWRITES, default=list(REWRITES), metavar="REWRITE")
    parser.add_argument("--check", action="store_true", help="Also run the correctness gate on each rewrite.")
    parser.add_argument("--declined", action="store_true", help="Also print why each other rewrite does not fit.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, harness_for(options.sample, Path(folder)).opened() as harness:
        device = harness.profile.device
        for site in harness.profile.sites:
            print(f"{site.id}, {len(site.captures)} captured calls. {site.caveat}".strip())
            site_view = SiteView.of(harness.workers.current_best({}), harness.workers, site, device)
            findings = {name: REWRITES[name](site_view) for name in options.only}
            if options.declined:
                show_declined(findings)
            for rewrite in itertools.chain(*findings.values()):
                if (config := tuned(harness, rewrite)) is None:
                    print(f"{rewrite.key}: no variant ran, with the same results and no new spills")
                    continue
                print(f"{rewrite.key}: {rewrite.title(config)}")
                show(harness, site, sources := rewrite.edit(config, Guard()))
                if options.check:
                    print(f"  {result.reason}" if (result := harness.judge(sources).ruling) else "  correct")


if __name__ == "__main__":
    main()
