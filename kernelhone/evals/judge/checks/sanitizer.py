"""Runs the patched sites under compute-sanitizer, which finds shared-memory races and stray accesses."""

import functools
import re
from dataclasses import dataclass

from kernelhone import cancel
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.measure.input_generation import Sizes, distinct_captures, fitted
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.ledger import CUT_SHORT, Sources
from kernelhone.sandbox.protocol import Call
from kernelhone.sandbox.requests import Inspection

# Each tool's own options, and the size of call that it gets through in a second or so.
_TOOLS = {"memcheck": (["--padding", "1024"], 4 << 20), "racecheck": ([], 256 << 10)}
# The workload's own calls have a process to themselves, so that cutting it short loses nothing of the small calls.
_FULL_SIZE = "memcheck at the workload's own sizes"
_PLANNING_S, _RUNNING_S = 10, 30
_FINDING = re.compile(r"^=+ (?:Error: )?(Invalid __\w+__ .*|Race reported .*|.*[Mm]isaligned.*)", re.MULTILINE)


@dataclass
class Finding:
    """The result of one tool. At most one field is set, and neither is if the tool found nothing."""

    fault: str = ""
    unchecked: str = ""


def _sizes(capture: Capture, limit_bytes: int) -> list[dict[int, int]]:
    """Sizes that fit the limit: the captured width, and an odd width, since accesses stray in a block's tail."""
    if (small := fitted(capture, {}, limit_bytes)) is None:
        return []
    widths = (Sizes(capture).inner or Sizes(capture).outer)[:1]
    return [small, *(small | {size: (small.get(size, size) - 3) | 1} for size in widths if small.get(size, size) > 3)]


def _small_calls(workers: WorkerPool, sites: list[Site], limit_bytes: int) -> list[Call]:
    calls = []
    for site, capture in [(owner, capture) for owner in sites for capture in distinct_captures(owner.captures)]:
        probes = [Probe(capture=capture.id, values="fresh", sizes=sizes) for sizes in _sizes(capture, limit_bytes)]
        calls += [call_of(site, probe) for probe in workers.well_defined(site, probes)]
    return calls


def calls_for(workers: WorkerPool, sites: list[Site]) -> dict[str, list[Call]]:
    """The calls of each check. One is missing if there was no time to find its calls."""
    # A guard may keep the change to the workload's own sizes, which only memcheck is quick enough for.
    calls = {_FULL_SIZE: [call_of(site, Probe(capture=capture.id)) for site in sites for capture in site.captures]}
    for tool, (_, limit_bytes) in _TOOLS.items():
        with cancel.optional(_PLANNING_S):
            calls[tool] = _small_calls(workers, sites, limit_bytes)
    return calls


def _run(workers: WorkerPool, sources: Sources, name: str, calls: list[Call], kernels: list[str]) -> Finding:
    if not calls:
        return Finding(unchecked=f"{name}: no call is small enough for it")
    tool = "memcheck" if name == _FULL_SIZE else name
    only = [word for name in kernels for word in ("--kernel-name", f"kns={name}")]
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--print-limit", "3", *only]
    # With torch's cache of memory, the bytes just past a tensor belong to the same allocation.
    inspection = Inspection(
        [*command, *_TOOLS[tool][0]], "run_unbanded", calls, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    )
    outcome = workers.inspect(sources, inspection)
    if found := _FINDING.search(outcome.output):
        location = re.search(r" in (\S+\.py:\d+)", outcome.output[found.start() :])
        return Finding(
            fault=f"{tool} reports: {found[1].partition(' at ')[0]}" + (f" ({location[1]})" if location else "")
        )
    if outcome.output.count('kernelhone: {"value"') == len(calls) and not outcome.failure:
        return Finding()
    error = re.search(r'^=+ Error: (.*)|"message": "(.*?)"', outcome.output, re.MULTILINE)
    cause = (error[1] or error[2]) if error else (outcome.failure or "it gave no result")
    return Finding(unchecked=f"{tool}: {cause}")


def check(workers: WorkerPool, accumulated: Sources, calls: dict[str, list[Call]], kernels: list[str]) -> list[Finding]:
    """Runs each tool on the accumulated patch. A fault that the baseline has too is not held against the patch."""

    findings = {name: Finding(unchecked=f"{name}: {CUT_SHORT}") for name in (*_TOOLS, _FULL_SIZE)}

    def differential(name: str) -> None:
        with cancel.optional(_RUNNING_S):
            cancel.check()
            findings[name] = _run(workers, accumulated, name, calls[name], kernels)
        # Once there is a fault, the verdict depends on whose it is, so this run is not optional.
        if findings[name].fault and (baseline := _run(workers, {}, name, calls[name], kernels)) != Finding():
            findings[name] = Finding(unchecked=baseline.unchecked or f"{name}: the baseline fails it too")

    cancel.together([functools.partial(differential, name) for name in calls])
    return list(findings.values())
