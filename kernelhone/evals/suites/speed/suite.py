"""Runs the chosen workloads that the table does not hold yet, and saves each as it goes."""

import contextlib
import os
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelhone import ledger
from kernelhone.agent.runs import Say
from kernelhone.errors import InputError, SandboxError
from kernelhone.evals.suites.speed import steps
from kernelhone.evals.suites.speed.results import Machine, Row, Setup
from kernelhone.evals.suites.speed.store import Table, open_table
from kernelhone.evals.suites.speed.workloads import PACKAGES, SUBJECTS, choose, digest
from kernelhone.settings import Settings, load_settings

_FIXED = {"policy": "safe", "rules": True}


def evaluate(only: list[str], folder: Path | None, flags: dict[str, Any], say: Say) -> Table:
    workloads, flags = choose(only), flags | _FIXED
    # A scratch repository has no settings file, and neither has this folder.
    settings = load_settings(SUBJECTS, flags)
    if settings.uses_model:
        raise InputError(
            "`eval speed` grades the built-in proposer alone", "Unset KERNELHONE_MODEL and KERNELHONE_REPLAY."
        )
    folder = _results_folder(folder)
    with ledger.locked(folder, f"`eval speed` in {folder}"):
        with _scratch() as scratch:
            machine = steps.find_machine(settings, scratch)
        installed = {each.distribution: version for each in PACKAGES if (version := each.installed())}
        table = open_table(folder, _setup(machine, settings), installed, say)
        for workload in workloads:
            row, package = table.results.rows.setdefault(workload.name, Row()), workload.package
            if row.measurement:
                say(f"{workload.name}: already in {table.folder}")
                continue
            row.failure = ""
            if package.distribution in installed:
                table.results.packages[package.distribution] = installed[package.distribution]
                with _costing_only(row, kept := table.folder / workload.name), _scratch() as scratch:
                    way = steps.Steps(workload, machine.device.can_time, scratch, kept)
                    _fill(row, way, table, flags, settings, say)
            else:
                row.failure = f"it needs: pip install --no-deps {package.distribution}=={package.version}"
            table.save()
            say(f"{workload.name}: {row.failure or 'saved'}")
    return table


def _fill(row: Row, way: steps.Steps, table: Table, flags: dict[str, Any], settings: Settings, say: Say) -> None:
    if not row.outcome:
        say(f"{way.workload.name}: optimizing")
        row.outcome = way.optimize(flags, lambda line: say(f"  {line}"))
        table.save()
    say(f"{way.workload.name}: {row.outcome.verdict}; {'measuring' if way.has_gpu else 'comparing results'}")
    row.measurement = way.measure(row.outcome, settings)


@contextlib.contextmanager
def _costing_only(row: Row, kept: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, Exception):
            cause = cause.__context__
        # A library that Ctrl-C stops part of the way through may fail as it unwinds.
        if isinstance(cause, SystemExit | KeyboardInterrupt):
            raise cause from None
        kind = "" if isinstance(error, InputError | SandboxError) else f"{type(error).__name__}: "
        step = "it could not be measured" if row.outcome else "it could not be optimized"
        row.failure = f"{step}: {kind}{' '.join(str(error).split())}"
        kept.mkdir(exist_ok=True)
        (kept / "failure.log").write_text(traceback.format_exc(), encoding="utf-8")


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kernelhone-speed-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def _results_folder(folder: Path | None) -> Path:
    if folder is None:
        return ledger.make_folder(Path(), Path(ledger.FOLDER, "speed"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise InputError(
            f"cannot write results in {folder}: {error.strerror}", "Name another with --results."
        ) from None
    return folder


def _setup(machine: Machine, settings: Settings) -> Setup:
    return Setup(
        gpu=machine.device.name,
        torch=machine.device.torch_version,
        triton=machine.device.triton_version,
        python=machine.device.python_version,
        cores=len(os.sched_getaffinity(0)),
        kernelhone=digest(steps.SOURCE),
        settings=settings.model_dump(mode="json", exclude_defaults=True),
    )
