"""kernelhone for scripts. Bad input raises `InputError`; a change that fails is a result, not an error."""

import hashlib
import os
import shlex
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from kernelhone import atomic, cache, evidence, redaction, storage
from kernelhone.agent import runs, single_file
from kernelhone.conversations import Usage
from kernelhone.errors import InputError, SandboxError
from kernelhone.evals.judge.stages.microbenchmark import TURNS
from kernelhone.evidence import Probe
from kernelhone.kernels.callables import definitions, import_path, saving
from kernelhone.kernels.measure.interleaved_timing import TimedVariant, time_interleaved
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.ledger import Ledger, redacted
from kernelhone.publish.markdown import fenced
from kernelhone.publish.package_steps import remaining_part
from kernelhone.publish.profile import render_profile
from kernelhone.publish.summary import render_summary
from kernelhone.records import Candidate, Interval, Record, Verdict
from kernelhone.settings import Settings as StoredSettings

Workload = str | Sequence[str] | Callable[..., Any]
FilePath = str | os.PathLike[str]
Progress = Callable[[str], None]
# The module for a caller's definitions that only wrap the repository's code.
_WRAPPER = "kernelhone_wrapper"


class Settings(StoredSettings):
    """The settings that a call overrides, as flags would."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            names = "".join(f" `{name}`" for name in fault["loc"][:1])
            raise InputError(f"bad setting{names}: {fault['msg'].removeprefix('Value error, ')}") from None
        # A default that follows from another setting must not override the repository's own value.
        self.model_fields_set.intersection_update(values)


class Profile(evidence.Profile):
    """A profile that prints, and shows in a notebook, as the command's table."""

    def __str__(self) -> str:
        return render_profile(self)

    def _repr_markdown_(self) -> str:
        return fenced(str(self), "text")


@dataclass(frozen=True)
class Result:
    """How a run ended. `speedup` is end to end, if that was timed. An accepted or unmeasured change has a `patch`."""

    run_id: str
    verdict: Verdict
    reason: str
    speedup: Interval | None
    patch: Path | None
    candidates: list[Candidate] = field(repr=False)
    usage: Usage = field(repr=False)
    _ledger: Ledger = field(repr=False)

    @storage.named_faults()
    def apply(self) -> bool:
        """Write the change into the checkout if it was accepted, and say whether it was."""
        applied = runs.apply(self._ledger)
        if applied and (remaining := remaining_part(self._ledger, self._ledger.run())):
            warnings.warn(redaction.redact(remaining), stacklevel=3)
        return applied

    def __str__(self) -> str:
        return redaction.redact(render_summary(self._ledger))

    def _repr_markdown_(self) -> str:
        diff = self.patch.read_text(errors="replace") if self.patch else ""
        return "\n\n".join([fenced(str(self), "text"), *([fenced(redaction.redact(diff), "diff")] if diff else [])])


@dataclass(frozen=True)
class Timing:
    """One captured call of a site, which the workload makes `calls` times. The device starts from a cold L2."""

    site: str
    inputs: str
    calls: int
    device_us: float
    host_us: float


def _silent(_: str) -> None:
    """Progress goes nowhere unless it is asked for."""


def _redacting(progress: Progress) -> Progress:
    _check_type("progress", progress, Callable, "a function that takes a line")
    return lambda line: progress(redaction.redact(line))


def _check_type(name: str, value: object, expected: Any, wording: str) -> None:
    if not isinstance(value, expected):
        raise InputError(f"`{name}` must be {wording}, not {type(value).__name__}")


def _words(command: str | Sequence[str]) -> list[str]:
    _check_type("command", command, Sequence, "a string, a list of words or a callable")
    for word in () if isinstance(command, str) else command:
        _check_type("command", word, str | os.PathLike, "made of strings and paths")
    redaction.remember_commands(command if isinstance(command, str) else map(os.fspath, command))
    try:
        return shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        raise InputError(f"cannot split the command {command!r}: {error}") from None


def _locate(folder: Path, saved: saving.Saved) -> single_file.RunLocation:
    """A callable runs in the repository around `folder` if its code is there, and else in a scratch repository."""
    home, source = single_file.root(folder), saved.import_root
    cells = definitions.module_of(saved.own_names) if saved.own_names else ""
    name = hashlib.sha256(saved.content + cells.encode()).hexdigest()[:16]
    # A workload cannot see into the ledger.
    file = cache.location().with_name("inputs") / f"{name}.pt"
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    atomic.write_all({file: saved.content})
    driver, is_repo = [sys.executable, str(saving.DRIVER), str(file)], (home / ".git").exists()
    if cells and is_repo and import_path.only_wraps(home, cells, saved.modules):
        atomic.write_all({file.with_suffix("") / f"{_WRAPPER}.py": cells.encode()})
        words = [str(file.with_suffix("")), _WRAPPER, *import_path.additions(home, folder)]
        return single_file.RunLocation(folder, [*driver, *words])
    if not cells and is_repo and source and source.is_relative_to(home):
        words = [os.path.relpath(source, folder), "", *import_path.additions(home, folder)]
        return single_file.RunLocation(folder, [*driver, *words])
    scratch = single_file.scratch_for(folder, file, {"notebook.py": cells.encode()} if cells else {".gitignore": b""})
    words = [str(folder), "notebook"] if cells else [str(source or folder), ""]
    return single_file.RunLocation(scratch, [*driver, *words, *import_path.additions(scratch, scratch)])


def _request(
    kind: Literal["profile", "optimize", "verify"],
    command: Workload,
    inputs: saving.Inputs | None,
    repo: FilePath,
    settings: Settings | None,
    **more: Any,
) -> runs.Request:
    _check_type("repo", repo, str | os.PathLike, "a path")
    _check_type("settings", settings, StoredSettings | None, "a `kernelhone.Settings`")
    if callable(command):
        if not Path(repo).is_dir():
            raise InputError(f"{repo} is not a folder")
        location = _locate(Path(repo).resolve(), saving.save(command, inputs))
    elif inputs is not None:
        raise InputError("`inputs` are for a callable, and this workload is a command")
    else:
        location = single_file.RunLocation(Path(repo), _words(command))
    flags = settings.model_dump(exclude_unset=True) if settings else {}
    return runs.Request(kind, location.folder, location.command, flags, **more)


def _result(ledger: Ledger) -> Result:
    run, patch = redacted(ledger.run(), {"reason"}), ledger.patch if ledger.patch.exists() else None
    assert run.verdict
    speedup = run.end_to_end.speedup if run.end_to_end else None
    candidates = [redacted(candidate) for candidate in ledger.candidates()]
    return Result(run.id, run.verdict, run.reason, speedup, patch, candidates, ledger.usage(), ledger)


@storage.named_faults()
def profile(
    command: Workload,
    *,
    inputs: saving.Inputs | None = None,
    repo: FilePath = ".",
    settings: Settings | None = None,
    progress: Progress = _silent,
) -> Profile:
    """Find the repository's Triton kernels in a workload, and what limits each."""
    found = runs.start(_request("profile", command, inputs, repo, settings), _redacting(progress)).run().profile
    assert found
    return Profile.model_construct(**dict(redacted(found)))


@storage.named_faults()
def optimize(
    command: Workload,
    *,
    inputs: saving.Inputs | None = None,
    repo: FilePath = ".",
    settings: Settings | None = None,
    progress: Progress = _silent,
) -> Result:
    """Look for a patch that is correct and makes the workload faster."""
    return _result(runs.start(_request("optimize", command, inputs, repo, settings), _redacting(progress)))


@storage.named_faults()
def verify(
    patch: FilePath | None,
    command: Workload,
    *,
    against: str | None = None,
    inputs: saving.Inputs | None = None,
    record: Record | None = None,
    repo: FilePath = ".",
    settings: Settings | None = None,
    progress: Progress = _silent,
) -> Result:
    """Judge a diff against the working tree, and the predictions of its record.

    With `against` and no `patch`, judge the working tree against that commit or branch.
    """
    _check_type("patch", patch, str | os.PathLike | None, "a path")
    _check_type("against", against, str | None, "the name of a commit or a branch")
    _check_type("record", record, Record | None, "a `kernelhone.Record`")
    if (patch is None) == (against is None):
        raise InputError("`verify` needs either a patch or `against`, and not both")
    request = _request(
        "verify", command, inputs, repo, settings, patch=patch and Path(patch), against=against, record=record
    )
    return _result(runs.start(request, _redacting(progress)))


@storage.named_faults()
def benchmark(
    command: Workload,
    *,
    inputs: saving.Inputs | None = None,
    repo: FilePath = ".",
    settings: Settings | None = None,
    progress: Progress = _silent,
) -> list[Timing]:
    """Time each site's captured calls as they stand, the way that the judge does. It needs a GPU."""
    timings = []
    with runs.begun(_request("profile", command, inputs, repo, settings), _redacting(progress)) as graph_runner:
        graph_runner.finish()
        if not graph_runner.context.profile.device.can_time:
            raise InputError("there is no GPU here, so nothing can be timed")
        for site in graph_runner.context.profile.sites:
            for capture in site.captures:
                baseline = TimedVariant(graph_runner.context.workers.baseline.runner)
                try:
                    time_interleaved(call_of(site, Probe(capture=capture.id)), [baseline], TURNS)
                except SandboxError as error:
                    raise InputError(f"`{site.root.name}` cannot be timed on {capture}: {error}") from None
                host_us = statistics.median(baseline.host_us)
                timings.append(Timing(site.id, str(capture), capture.calls, baseline.median_us, host_us))
    return timings
