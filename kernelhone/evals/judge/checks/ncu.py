"""Reads the hardware counters of one call with Nsight Compute."""

import csv
import io
from collections import Counter
from pathlib import PurePosixPath
from typing import NamedTuple

from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.ledger import Sources
from kernelhone.records import Metric
from kernelhone.sandbox.protocol import Call
from kernelhone.sandbox.requests import Inspection

_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
COUNTERS: dict[Metric, str] = {
    "dram_bytes": "dram__bytes.sum",
    "active_warps": "sm__warps_active.avg.per_cycle_active",
    "cycles": "gpc__cycles_elapsed.max",
    "memory_stalls": _STALL.format("long_scoreboard"),
    "barrier_stalls": _STALL.format("barrier"),
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}
_MAX_SAMPLED_LAUNCHES = 8
_SUMMED = ("dram_bytes", "cycles", "bank_conflicts")
# The kernel's name and the counts of each launch in a call, including the launches of libraries.
Counts = list[tuple[str, dict[Metric, float]]]


def parse(output: str) -> Counts:
    lines = [line for line in output.splitlines() if line.startswith('"')]
    launches: dict[str, tuple[str, dict[Metric, float]]] = {}
    metrics = {counter: metric for metric, counter in COUNTERS.items()}
    for row in csv.DictReader(io.StringIO("\n".join(lines))):
        value = (row.get("Metric Value") or "").replace(",", "")
        if row.get("Metric Name") in metrics and value.replace(".", "", 1).isdigit():
            launches.setdefault(row["ID"], (row["Kernel Name"], {}))[1][metrics[row["Metric Name"]]] = float(value)
    return list(launches.values())


def _run(workers: WorkerPool, sources: Sources, call: Call, options: list[str]) -> tuple[str, str]:
    """Runs the call under ncu. Returns its output, and the reason to give if that holds nothing."""
    tool = ["ncu", "--clock-control", "none", "--profile-from-start", "off", "--csv", "--print-units", "base", *options]
    outcome = workers.inspect(sources, Inspection(tool, "run_profiled", [call], {"LC_ALL": "C"}))
    errors = [line.removeprefix("==ERROR== ")[:160] for line in outcome.output.splitlines() if "==ERROR==" in line]
    return outcome.output, next(iter(errors), outcome.failure or "ncu saw no kernel")


def read(workers: WorkerPool, sources: Sources, call: Call) -> Counts | str:
    """The counts of each launch of the call, or the reason why there are none."""
    output, why_not = _run(workers, sources, call, ["--metrics", ",".join(COUNTERS.values())])
    return parse(output) or why_not


class SourceLine(NamedTuple):
    """`share` is the part of its kernel's samples that found a warp at this line."""

    kernel: str
    file: str
    number: int
    text: str
    share: float


def parse_lines(output: str) -> list[SourceLine]:
    """Reads ncu's source page, which has a table for each kernel and file. The busiest lines come first."""
    samples: Counter[tuple[str, str, int, str]] = Counter()
    kernel, file, column = "", "", 0
    for row in csv.reader(line for line in output.splitlines() if line.startswith('"')):
        match row:
            case ["File Path" | "File Name", path, *_]:
                file = PurePosixPath(path).name
            case ["Function Name" | "Kernel Name", kernel, *_]:
                pass
            case ["Line No", *_] if "# Samples" in row:
                column = row.index("# Samples")
            case [number, text, *_] if number.isdigit() and column and "".join(row[column : column + 1]).isdigit():
                samples[kernel, file, int(number), text.strip()] += int(row[column])
    totals: Counter[str] = Counter()
    for place, count in samples.items():
        totals[place[0]] += count
    return [SourceLine(*place, count / totals[place[0]]) for place, count in samples.most_common() if count]


def read_lines(workers: WorkerPool, sources: Sources, call: Call, kernels: set[str]) -> list[SourceLine] | str:
    """Where those kernels spend their time, or the reason why that is not known."""
    chosen = ["--kernel-name", f"regex:^({'|'.join(sorted(kernels))})$", "--launch-count", str(_MAX_SAMPLED_LAUNCHES)]
    page = ["--section", "SourceCounters", "--import-source", "yes", "--page", "source", "--print-source", "cuda,sass"]
    output, why_not = _run(workers, sources, call, chosen + page)
    return parse_lines(output) or why_not


def total(metric: Metric, counts: Counts, kernel: str | None = None) -> float | None:
    """One metric over all launches, or one kernel's. Counts are summed, and averages are weighted by cycles."""
    rows = [row for name, row in counts if kernel in (None, name)]
    if not rows or not all(metric in row and row.get("cycles") for row in rows):
        return None
    if metric in _SUMMED:
        return sum(row[metric] for row in rows)
    return sum(row[metric] * row["cycles"] for row in rows) / sum(row["cycles"] for row in rows)
