"""The body of a pull request. Every figure in it is the judge's."""

import statistics
from dataclasses import dataclass

from kernelhone.batches import Batch, BatchStore, Change, Trial
from kernelhone.errors import InputError
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.ledger import Run
from kernelhone.publish import frame, reproduction, standalone
from kernelhone.publish.commits import Repository
from kernelhone.publish.layout import machine
from kernelhone.publish.templates import render
from kernelhone.records import Candidate, ShapeTiming, growth_order, megabytes

# GitHub's limit is in characters, of which no text has more than it has bytes.
MAX_BYTES = 65_000
_MIN_BYTES = 2000
_LIST_LENGTHS = (60, 20, 6, 2)
_CUT = "\n\n*The rest does not fit. `kernelhone report` has all of it.*"
# Our own headings, each with its parts. A part is a template in `templates/pull/`.
_SECTIONS = {
    "Summary": ["summary", "authors"],
    "Scope": ["scope"],
    "Validation": ["speed", "checks", "reproduction"],
}


@dataclass(frozen=True)
class Overlap:
    """An open pull request that edits some of the same functions."""

    number: int
    title: str
    functions: list[str]


@dataclass(frozen=True)
class Surroundings:
    """What a body depends on beside the change. `overlaps` is None if open pull requests were not looked at."""

    branch: reproduction.Branch
    # The commit of the base branch.
    tip: str
    # The pull request's present body, or the repository's template with empty blocks.
    frame: str
    overlaps: list[Overlap] | None


@dataclass
class _Row:
    call: str
    shape: str
    timing: ShapeTiming


@dataclass
class _Evidence:
    """What the body shows of one trial."""

    trial: Trial
    run: Run
    judged: list[Candidate]

    @property
    def sites(self) -> list[Site]:
        return self.run.profile.sites if self.run.profile else []

    @property
    def times_ms(self) -> list[float]:
        if not (result := self.run.end_to_end) or result.mode == "metric":
            return []
        counted = result.pairs[: result.speedup.samples]
        return [1e3 * statistics.geometric_mean(side) for side in zip(*counted, strict=True)]

    def rows(self, candidate: Candidate) -> list[_Row]:
        calls = {capture.id: (site.root.name, capture) for site in self.sites for capture in site.captures}
        return [
            _Row(name, _shape(capture, timing.probe), timing)
            for timing in candidate.timings
            for name, capture in [calls[timing.probe.capture]]
        ]


def _shape(capture: Capture, probe: Probe) -> str:
    """The shape of the call's largest tensor under the probe, and of others until every changed size is shown."""
    tensors = sorted(capture.tensors, key=lambda tensor: -tensor.stored_bytes)
    shown = tensors[:1]
    for size in probe.sizes:
        if not any(size in tensor.shape for tensor in shown):
            shown += [tensor for tensor in tensors if size in tensor.shape][:1]
    shapes = ["×".join(str(probe.sizes.get(size, size)) for size in tensor.shape) or "scalar" for tensor in shown]
    notes = ["as captured"] if probe.is_captured_shape else probe.model_copy(update={"sizes": {}}).changes
    dtype = [] if probe.widened else [shown[0].dtype]
    return ", ".join([" and ".join(shapes), *dtype, *notes])


def _evidence(store: BatchStore, trial: Trial) -> _Evidence:
    run = (ledger := store.ledger(trial.run)).run()
    return _Evidence(
        trial, run, [candidate for candidate in ledger.candidates() if candidate.is_win or run.kind == "verify"]
    )


def _tests(evidence: list[_Evidence]) -> dict[str, bool]:
    """Each test command, and whether it passed. The judge gives neither of these verdicts until it has."""
    passed = {item.run.settings.test for item in evidence if item.run.verdict in ("accepted", "unmeasured")}
    return {command: command in passed for item in evidence if (command := item.run.settings.test)}


def _peak_memory(evidence: list[_Evidence]) -> dict[str, str] | None:
    """The figures of the call whose peak grows most. A site's last win holds the earlier ones."""
    peaks = [
        (peak, item.run.profile.peak_device_bytes if item.run.profile else 0)
        for item in evidence
        for peak in {candidate.site: candidate.peak_bytes for candidate in item.judged}.values()
        if peak
    ]
    if not peaks:
        return None
    (old, new), whole = max(peaks, key=lambda found: growth_order(found[0]))
    sizes = {"before": old, "after": new, "more": new - old, "less": old - new, "workload": whole}
    return {name: megabytes(size) if size > 0 or name in ("before", "after") else "" for name, size in sizes.items()}


def _reproduction(store: BatchStore, change: Change, timed: list[_Evidence], around: Surroundings) -> dict[str, object]:
    scripts = dict.fromkeys(file for item in timed for file in reproduction.scripts(item.run))
    inside = [file for file in scripts if not file.startswith(("/", "../"))]
    committed = Repository(store.repo).read(around.tip, inside)
    # Each site's calls are those of the workload that is shown first.
    sites = {site.root: site for item in timed[::-1] for site in item.sites if site.root in change.sites}
    profiles = [item.run.profile for item in timed if item.run.profile]
    modules = {file: name for profile in profiles for file, name in profile.interpreter.modules.items()}
    script = standalone.script(modules, list(sites.values()))
    return {
        "setup": around.branch.commands,
        "commands": [reproduction.workload_command(item.run) for item in timed],
        "missing": [file for file in scripts if file not in committed],
        "sites": list(sites.values()),
        "script": "" if frame.MARK in script else script,
        "script_name": reproduction.SCRIPT,
        "script_command": reproduction.script_command(timed[0].run.settings),
    }


def _values(store: BatchStore, batch: Batch, change: Change, around: Surroundings) -> dict[str, object]:
    evidence = [_evidence(store, trial) for trial in change.trials]
    timed = sorted((item for item in evidence if item.run.timed), key=lambda item: item.trial != change.deciding)
    searches = [store.ledger(run_id) for run_id in dict.fromkeys(part.run for part in change.parts)]
    wins, sites = store.wins(change), {str(site) for site in change.sites}
    is_one_of_the_batch = any(other.parts == change.parts for other in batch.changes)
    return {
        "change": change,
        "is_timed": change.verdict == "accepted",
        "wins": wins,
        "model": next(filter(None, (search.run().settings.model for search in searches)), ""),
        "evidence": evidence,
        "timed": timed,
        "judged": [candidate for item in evidence for candidate in item.judged],
        "devices": sorted({machine(item.run.profile.device) for item in evidence if item.run.profile}),
        "settings": batch.settings,
        "tests": _tests(evidence),
        "memory": _peak_memory(timed),
        "overlaps": around.overlaps,
        "formatter": batch.formatter,
        "failures": [
            candidate
            for search in searches
            for candidate in search.candidates()
            if candidate not in wins and candidate.ruling and not candidate.left_for_later
        ],
        "skips": [skip for search in searches for skip in search.run().passes if skip.move and skip.site in sites],
        "others": len(batch.changes) - 1 if is_one_of_the_batch else 0,
        **_reproduction(store, change, timed, around),
    }


def _assembled(around: str, parts: dict[str, str]) -> str:
    """Puts each part in its own block, or under our own heading if the frame has no block for it."""
    placed, sections = frame.block_names(around), []
    for heading, names in _SECTIONS.items():
        if rest := [parts[name] for name in names if name not in placed]:
            sections += [f"## {heading}", *rest]
    return frame.filled(around, parts | {"": "\n\n".join(sections)})


def _cut(text: str, room: int) -> str:
    """Cuts at a paragraph's end and before any code, so that no code or table is left open."""
    if len(text.encode()) <= room:
        return text
    start = text.encode()[: room - len(_CUT)].decode(errors="ignore")
    return start.partition("```")[0].rpartition("\n\n")[0] + _CUT


def render_body(store: BatchStore, batch: Batch, change: Change, around: Surroundings) -> str:
    """Renders the whole body. Long lists are shortened until it fits."""
    names = [name for section in _SECTIONS.values() for name in section]
    room = MAX_BYTES - len(_assembled(around.frame, dict.fromkeys(names, "")).encode())
    if room < _MIN_BYTES:
        raise InputError("the template and what people have written in its pull request leave no room for the evidence")
    values = _values(store, batch, change, around)
    for length in _LIST_LENGTHS:
        parts = {name: render(f"pull/{name}.md.j2", length=length, **values) for name in names}
        if sum(len(text.encode()) for text in parts.values()) <= room:
            return _assembled(around.frame, parts)
    return _assembled(around.frame, {name: _cut(text, room // len(parts)) for name, text in parts.items()})
