"""Times one workload's versions side by side.

`python -m ….measure OUT JOB` writes a `Measurement` to the file OUT, and with no JOB only the `Machine`.
"""

import contextlib
import dataclasses
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernelhone.evals.suites.speed.results import Machine, Measurement, MeasureRequest, Version
from kernelhone.evidence import Device
from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.worker import errors
from kernelhone.sandbox.worker.replay import timing
from kernelhone.sandbox.worker.triton_compat import interpreter, launch_hook, patching

from . import stopwatch, sweep
from .drive import load
from .operation import HAS_GPU, Operation, difference

_ROUNDS, _CALLS = 4, 8
# In norm. The versions round their bf16 intermediates at different places; the judge is far stricter.
_TOLERANCE = 3e-2


class Copy:
    """One copy of the package. Several live in this process, so that they can be timed in turn."""

    def __init__(self, package: str, folder: Path) -> None:
        self._package, self.folder = package, folder
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def imported(self) -> Iterator[None]:
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self.folder))
        try:
            yield
        finally:
            sys.path.remove(str(self.folder))
            names = [name for name in sys.modules if name.partition(".")[0] == self._package]
            self._modules = {name: sys.modules.pop(name) for name in names}

    def first_call(
        self, operation: Operation, launches: sweep.Launches
    ) -> tuple[list[Tensor], list[launch_hook.PendingLaunch]]:
        # Its autotuners choose now.
        with gpu_lock.held(), self.imported(), launches.of_one_call({}) as seen:
            results = operation.fresh()()
        files = [Path(launch.function.__code__.co_filename) for launch in seen]
        if not files or not all(file.is_relative_to(self.folder) for file in files):
            raise RuntimeError(f"the operation does not launch the kernels of its own copy of `{self._package}`")
        return results, seen


def describe_machine() -> Machine:
    uuid = str(timing.properties(True).uuid) if HAS_GPU else ""
    with gpu_lock.held():
        return Machine(device=Device.model_validate(timing.describe_device(HAS_GPU)), card=uuid)


def _disagreement(operation: Operation, expected: list[Tensor]) -> str:
    try:
        error = difference(operation.fresh()(), expected)
    except Exception as failure:
        return f"fails: {errors.explain(failure)}"
    return f"differs from the package by {error:.2g} in norm" if error > _TOLERANCE else ""


def _compiled(operation: Operation, expected: list[Tensor]) -> Operation | str:
    """The PyTorch reference under torch.compile, or the reason why that cannot be timed."""
    reference = dataclasses.replace(operation, call=operation.reference)
    if why := _disagreement(reference, expected):
        return f"its PyTorch reference {why}"
    if not HAS_GPU:
        return reference
    compiled = dataclasses.replace(operation, call=torch.compile(operation.reference, fullgraph=True, dynamic=False))
    why = _disagreement(compiled, expected)
    return f"its reference under torch.compile {why}" if why else compiled


def _in_turn(versions: dict[Version, tuple[Copy, Callable[[], Callable[[], Any]]]]) -> dict[Version, float]:
    samples: dict[Version, list[float]] = {name: [] for name in versions}
    for turn in range(_ROUNDS):
        for name, (copy, prepare) in list(versions.items())[:: -1 if turn % 2 else 1]:
            with copy.imported():
                prepare()()
                samples[name] += stopwatch.times_us(prepare, _CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(job: MeasureRequest) -> Measurement:
    machine, launches, shipped = describe_machine(), sweep.Launches(), Copy(job.package, job.shipped)
    with shipped.imported():
        operation = load(job.module, job.name)
    expected, seen = shipped.first_call(operation, launches)
    measurement = Measurement(machine=machine, least_bytes=operation.least_bytes(expected))
    versions: dict[Version, tuple[Copy, Callable[[], Callable[[], Any]]]] = {"shipped": (shipped, operation.fresh)}
    if job.patched:
        patched = Copy(job.package, job.patched)
        with patched.imported():
            changed = dataclasses.replace(operation, call=load(job.module, job.name).call)
        if (error := difference(patched.first_call(changed, launches)[0], expected)) > _TOLERANCE:
            raise RuntimeError(f"with the patch, the results differ from the package's by {error:.2g} in norm")
        versions["kernelhone"] = patched, changed.fresh
    # Before Inductor, which may point Triton at another ptxas than the one that built the shipped kernels.
    if HAS_GPU:
        # Compiling takes longer if other jobs share the cores.
        limit_s = sweep.COMPILE_LIMIT_S * min(job.jobs, 2)
        with shipped.imported():
            config, measurement.sweep = sweep.search(launches, operation, expected, seen, limit_s)
        if config:
            versions["sweep"] = shipped, launches.steered(operation, config)
    # Dynamo imports the module of a reference that lives in the package.
    with shipped.imported():
        compiled = _compiled(operation, expected)
    if isinstance(compiled, str):
        measurement.caveat = compiled
    else:
        versions["torch_compile"] = shipped, compiled.fresh
    if not machine.device.ceilings:
        return measurement
    times_us = _in_turn(versions)
    # Unchanged code is not timed twice, which would show noise as a gain or a loss.
    measurement.times_us = {"sweep": times_us["shipped"], "kernelhone": times_us["shipped"], **times_us}
    measurement.times_us["roofline"] = measurement.least_bytes / machine.device.ceilings.copy_bytes_per_s * 1e6
    return measurement


def main() -> int:
    out, *job = sys.argv[1:]
    if patching.interpreting():
        interpreter.bridge_interpreter()
    try:
        answer = measure(MeasureRequest.model_validate_json(job[0])) if job else describe_machine()
    except Exception as error:
        traceback.print_exc()
        print(errors.explain(error), file=sys.stderr)
        return 1
    Path(out).write_text(answer.model_dump_json(), encoding="utf-8")
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # A compilation that the sweep gave up on would hold an ordinary exit back.
    os._exit(status)
