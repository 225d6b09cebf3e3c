"""Runs `optimize` on a set of plain scripts that call third-party packages, and times each patch independently.

A set is a folder of scripts with a `workloads.toml`. Each script gets a new repository with a copy of its package.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import git

from kernelhone.ledger import Ledger

DEVICE_TIME = Path(__file__).with_name("device_time.py").resolve()


@dataclass
class Row:
    """One workload's result. `speedup` is in device time, and is 1 unless a patch was accepted."""

    name: str
    verdict: str
    reason: str
    wall_s: float
    speedup: float = 1
    end_to_end: float | None = None
    changed_lines: int = 0
    rewrites: tuple[str, ...] = ()


def make_repo(script: Path, workload: dict[str, str], folder: Path, wheels: Path | None) -> Path:
    repo, unpacked = folder / script.stem, folder / f"{script.stem}.package"
    source = ["--no-index", "--find-links", str(wheels)] if wheels else []
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", str(unpacked)]
    subprocess.run([*install, *source, workload["requirement"]], check=True, capture_output=True)
    shutil.move(unpacked, repo)
    shutil.copy(script, repo / "bench.py")
    checkout = git.Repo.init(repo)
    checkout.git.add(all=True)
    checkout.index.commit("Add the package and its script")
    return repo


def device_us(repo: Path) -> float:
    printed = subprocess.run([sys.executable, DEVICE_TIME], cwd=repo, capture_output=True, text=True, check=True)
    return float(printed.stdout.split()[-1])


def optimize(repo: Path, flags: list[str]) -> Row:
    command = [sys.executable, "-m", "kernelhone", "optimize", "--json", *flags, "--", sys.executable, "bench.py"]
    began = time.monotonic()
    with repo.with_suffix(".log").open("w") as log:
        printed = subprocess.run(command, cwd=repo, stdout=subprocess.PIPE, stderr=log, text=True, check=False).stdout
    wall_s = time.monotonic() - began
    repo.with_suffix(".json").write_text(printed)
    if "verdict" not in (answer := json.loads(printed or "{}")):
        return Row(repo.name, "error", printed or "see its log", wall_s)
    ledger = Ledger(repo, answer["run_id"])
    run = ledger.run()
    row = Row(repo.name, str(run.verdict), run.reason, wall_s)
    if run.verdict == "accepted" and run.end_to_end:
        shutil.copy(ledger.patch, repo.with_suffix(".patch"))
        row.end_to_end = run.end_to_end.speedup.ratio
        row.changed_lines = len(re.findall(r"^[+-](?![+-]{2} )", ledger.patch.read_text(), re.MULTILINE))
        row.rewrites = tuple(candidate.origin.move for candidate in ledger.candidates() if candidate.is_win)
        shipped_us = device_us(repo)
        git.Repo(repo).git.apply(ledger.patch)
        row.speedup = shipped_us / device_us(repo)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `optimize`.")
    parser.add_argument("set", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="A folder for the repositories, logs and patches.")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--jobs", type=int, default=1, help="How many workloads share the GPU.")
    parser.add_argument("--wheels", type=Path, help="A folder of the packages' wheels, in place of an index.")
    options, flags = parser.parse_known_args()
    workloads = tomllib.loads((options.set / "workloads.toml").read_text())
    options.out.mkdir(parents=True, exist_ok=True)

    def one(name: str) -> Row:
        repo = make_repo(options.set / f"{name}.py", workloads[name], options.out.resolve(), options.wheels)
        row = optimize(repo, flags)
        with (options.out / "rows.jsonl").open("a") as stream:
            print(json.dumps(asdict(row)), file=stream)
        print(f"{name}: {row.speedup:.3f}×, {row.changed_lines} lines, {row.wall_s:.0f} s; {row.reason}", flush=True)
        return row

    with ThreadPoolExecutor(options.jobs) as pool:
        speedups = [row.speedup for row in pool.map(one, options.only or workloads)]
    print(f"Geometric mean {statistics.geometric_mean(speedups):.3f}×, median {statistics.median(speedups):.3f}×.")


if __name__ == "__main__":
    main()
