"""Runs the unmodified workload, and says clearly when it gives nothing to work on."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from kernelhone.errors import InputError
from kernelhone.evidence import Interpreter
from kernelhone.kernels.profiling.timing_mode import read_metric
from kernelhone.ledger import Run
from kernelhone.sandbox.process import credentials
from kernelhone.sandbox.process.output import keep_log
from kernelhone.sandbox.protocol import InstalledPackage, Outcome, Trace, TracedFusion, TracedLaunch
from kernelhone.sandbox.requests import Executor

_LINES_SHOWN = 12
_MIN_SHARE = 0.1
_NO_GPU = ("Torch not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")


@dataclass
class Tracing:
    """The traces of a workload.

    Times come from the `real` run. Launches come from `eager`, which differs only under torch.compile.
    """

    real: Outcome
    eager: list[Trace]
    interpreter: Interpreter

    @property
    def launches(self) -> list[TracedLaunch]:
        return [launch for trace in self.eager for launch in trace.launches]

    @property
    def fusions(self) -> list[TracedFusion]:
        return [fusion for trace in self.eager for fusion in trace.fusions]

    @property
    def collectives(self) -> Counter[str]:
        found = (Counter({made.name: made.count}) for trace in self.eager for made in trace.collectives)
        return sum(found, Counter())


def _heaviest_packages(traces: list[Trace]) -> dict[str, InstalledPackage]:
    """The installed packages that launch kernels or, if none does, those where fusion could save much."""
    found = {name: package for trace in traces for name, package in trace.installed.items()}
    total_bytes = sum(fusion.saved_bytes for trace in traces for fusion in trace.fusions)
    total_bytes += sum(package.saved_bytes for package in found.values())
    launching = {name: package for name, package in found.items() if package.launches}
    return launching or {
        name: package for name, package in found.items() if package.saved_bytes > _MIN_SHARE * total_bytes
    }


def _trace_with_torch_compile_off(executor: Executor, command: list[str]) -> tuple[Outcome, Outcome]:
    """A trace of the workload as it is, and one in which every launch is seen."""
    real, metric = succeeded(executor.trace(), command), executor.settings.metric
    if metric and real.was_stopped and read_metric(metric, real.output) is None:
        executor.let_the_workload_finish()
        real = succeeded(executor.trace(), command, " when it was left to finish, so as to print its metric")
    if not any(trace.torch_compiled for trace in real.traces):
        return real, real
    return real, succeeded(executor.trace(eager=True), command, " with torch.compile turned off")


def _launches_any(outcome: Outcome) -> bool:
    return any(trace.launches or trace.escaped for trace in outcome.traces)


def trace_workload(executor: Executor, run: Run, log: Callable[[str], None]) -> Tracing:
    """Looks for the repository's own kernels, then for those of installed packages, and then for eager operations."""
    command, settings = run.command, run.settings

    def pins_packages(outcome: Outcome) -> bool:
        wanted = {name: found for name, found in _heaviest_packages(outcome.traces).items() if name not in run.packages}
        for name, package in wanted.items():
            executor.pin(name, package)
            log(f"running it again, on {'a copy' if run.packages[name].copied_from else 'the checkout'} of {name}")
        return bool(wanted)

    def fusions() -> Outcome:
        return succeeded(executor.trace(eager=True, finds_fusions=True), command, " while its operations were watched")

    real, eager = _trace_with_torch_compile_off(executor, command)
    # A batch is about the repository's own kernels.
    if not (_launches_any(eager) or run.batch) and eager.hooked:
        if pins_packages(eager):
            real, eager = _trace_with_torch_compile_off(executor, command)
        elif not any(trace.interpreter for trace in eager.traces):
            log("it launches no Triton kernel, so its PyTorch operations are watched")
            eager = fusions()
            eager = fusions() if pins_packages(eager) else eager
            real = real if any(trace.device_times for trace in real.traces) else eager
    if escaped := [file for trace in eager.traces for file in trace.escaped]:
        raise InputError(
            f"`{shlex.join(command)}` loads {escaped[0]} by its absolute path, so a changed copy would never run",
            "Import it, or build its path from `__file__`.",
        )
    # A process that launches nothing matters only if the sites are plain PyTorch.
    traces = [trace for trace in eager.traces if trace.launches] or [
        trace for trace in eager.traces if trace.fusions or settings.site
    ]
    interpreters = [trace.interpreter for trace in traces if trace.interpreter]
    if not interpreters:
        raise InputError(f"`{shlex.join(command)}` launched no Triton kernel from this repository", _advice(eager))
    if settings.metric and read_metric(settings.metric, real.output) is None:
        raise InputError(
            f"--metric `{settings.metric}` finds no positive number in what `{shlex.join(command)}` prints",
            _last_lines(real, 5),
        )
    modules = {file: name for interpreter in reversed(interpreters) for file, name in interpreter.modules.items()}
    environment = _settings_among(traces[0].variables, executor.base, modules) | interpreters[0].environment
    return Tracing(
        real, eager.traces, interpreters[0].model_copy(update={"modules": modules, "environment": environment})
    )


def _settings_among(variables: dict[str, str], base: Path, files: Collection[str]) -> dict[str, str]:
    """The variables that the workload set, and that are safe to store with the run.

    A script may load keys into its environment, so a value must be a number, a path in the checkout, or in the source.
    """

    def is_plain(value: str) -> bool:
        if re.fullmatch(r"-?[\d.]{0,7}|\{workspace\}[\w./-]*", value):
            return True
        quoted = re.compile(b"[\"']" + re.escape(os.fsencode(value)) + b"[\"']")
        return any(quoted.search((base / file).read_bytes()) for file in files if (base / file).is_file())

    own = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    return {name: value for name, value in credentials.without_secrets(own).items() if is_plain(value)}


def succeeded(outcome: Outcome, command: list[str], how: str = "") -> Outcome:
    if outcome.unsupported:
        raise InputError(*outcome.unsupported.split("\n", 1))
    if not outcome.failure:
        return outcome
    if errors := [trace.compile_error for trace in outcome.traces if trace.compile_error]:
        raise InputError(f"the baseline's kernel {errors[0]}", "kernelhone needs a workload that runs as it stands.")
    cause, advice = outcome.failure, [_last_lines(outcome, _LINES_SHOWN)]
    if log := keep_log(outcome.output):
        advice.append(f"Its whole output is in {log}")
    if any(sign in outcome.output_tail for sign in _NO_GPU):
        advice.append(
            'There is no GPU here, so tensors must be on the CPU: "cuda" if torch.cuda.is_available() else "cpu".'
        )
    if "time limit" in outcome.failure:
        advice.append(
            "It is stopped once it has repeated itself for a while. If it is slow to start, raise `workload_timeout`."
        )
    if outcome.refused:
        cause += f", after it tried to write {outcome.refused}, outside its workspace"
        folder = outcome.refused if os.path.isdir(outcome.refused) else os.path.dirname(outcome.refused)
        advice.append(f"Nothing was changed. To let it really write there, add: --writable {shlex.quote(folder)}")
    elif outcome.isolated:
        advice.append(
            "This run was isolated. Give it what it needs with --network, --readable PATH or --writable PATH."
        )
    raise InputError(f"`{shlex.join(command)}` failed{how}: {cause}", "\n".join(advice).strip())


def _last_lines(outcome: Outcome, count: int) -> str:
    # With its heading, the user's own traceback would read as ours.
    lines = [line for line in outcome.output_tail.splitlines() if not line.startswith("Traceback")]
    return "\n".join(f"| {line}" for line in lines[-count:])


def _advice(outcome: Outcome) -> str:
    packages = Counter(package for trace in outcome.traces for package in trace.packages.values())
    if packages:
        name, count = packages.most_common(1)[0]
        return f"It launched {count} from `{name}`, whose source cannot be edited here."
    if not outcome.hooked:
        return "It started no Python that kernelhone could watch: -I, -E, -S or a replaced PYTHONPATH hides one."
    return "Nor does any function run PyTorch operations that could be fused. A script's top level does not count."
