"""The profiling run. It records which kernels the unmodified workload launches, from where, and for how long."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import triton

from .. import imports, job
from ..errors import explain
from ..runtime.compile_time import Pauses, before_gpu_timers, recording_graph
from ..triton_compat import compiler, launch_hook, patching, quick_autotuning
from . import cuda_graphs, environment, gpu_leases, installed, ranks, reads, stacks, stopping
from .cupti import Timeline, summarize
from .fusions import FusionFinder

_SLOW_IMPORTS = ("torch._dynamo", "torch.distributed.tensor")


class Tracer:
    def __init__(self) -> None:
        self.launches: Counter[tuple[str, str, Any]] = Counter()
        self.device_names: dict[tuple[str, str], str] = {}
        self.replays: Counter[Any] = Counter()
        self.packages: dict[str, str] = {}
        self.package_launches: Counter[str] = Counter()
        self.collectives: Counter[tuple[str, Any]] = Counter()
        self.ranks = 1
        self.escaped: set[str] = set()
        self._kinds_of_work: set[Any] = set()
        # When the first and the newest kind of work were first seen.
        self._first_s = self._newest_s = 0.0
        self._agreement = stopping.Agreement(self._has_seen_enough, may_stop=bool(job.JOB["stop_after_s"]))
        self.benched = 0
        self.compile_error = ""
        self.interpreter: dict[str, Any] | None = None
        self.first_modules = job.loaded_modules()
        self.timeline = Timeline()
        self.finished = False
        job.at_exit(self.finish)

    def note_work(self, kind: Any) -> None:
        if kind not in self._kinds_of_work:
            self._kinds_of_work.add(kind)
            self._newest_s = _running_s()
            self._first_s = self._first_s or self._newest_s
            self.ranks = max(self.ranks, ranks.world_size())
        gpu_leases.renew("use", _pauses.pause)
        if not recording_graph():
            self._agreement.count()

    def _has_seen_enough(self) -> bool:
        """Whether the workload has only repeated itself for a while. A benchmark ends by itself."""
        now_s, wanted_s = _running_s(), job.JOB["stop_after_s"]
        return not self.benched and now_s - self._first_s > wanted_s and now_s - self._newest_s > wanted_s / 2

    def launch(self, launch: launch_hook.PendingLaunch) -> Any:
        if launch.tuning:
            return launch.run()
        name, path = launch.function.__name__, launch.function.__code__.co_filename
        if (file := job.relative(path)) is None:
            if escaped := job.in_checkout(path):
                self.escaped.add(escaped)
            self.packages[name] = str(launch.function.__module__).partition(".")[0]
            if package := installed.package_of(launch.function.__module__):
                self.package_launches[package] += 1
                self.note_work(name)
            return launch.run()
        if self.interpreter is None:
            self.first_launch()
        self.note_work(key := (file, name, stacks.lines(name)))
        try:
            compiled = launch.run()
        except compiler.COMPILE_ERRORS as error:
            self.compile_error = f"`{name}` in {file} does not compile: {explain(error)}"
            raise
        self.device_names[file, name] = compiler.device_name(compiled) or name
        if recording_graph():
            # The launch is listed even if the graph is never replayed.
            self.launches[key] += 0
            cuda_graphs.on_each_replay(lambda: self.launches.update([key]))
        else:
            self.launches[key] += 1
        return compiled

    def first_launch(self) -> None:
        if not patching.interpreting():
            self.timeline.start()
        self.describe_interpreter()

    def describe_interpreter(self) -> None:
        self.interpreter = {
            "executable": job.portable(sys.executable),
            "path": [job.portable(os.path.abspath(entry)) for entry in sys.path],
            "argv": [job.portable(argument) for argument in sys.argv],
            "cwd": job.portable(os.getcwd()),
            "environment": environment.of_libraries(),
            # Python forgets a script's file before it runs the exit hooks.
            "modules": job.loaded_modules(),
            "preload": [name for name in _SLOW_IMPORTS if name in sys.modules],
            "slow_imports": list(dict.fromkeys(imports.slow)),
            "main_package": getattr(sys.modules["__main__"], "__package__", None) or None,
            "interpreted": patching.interpreting(),
        }

    def finish(self) -> None:
        if self.finished:
            return
        self.finished = True
        launched = self.interpreter is not None
        if not launched and job.JOB["names_sites"]:
            self.describe_interpreter()
        modules = {} if launched else self.first_modules
        modules = modules | (self.interpreter or {}).get("modules", {}) | job.loaded_modules()
        names = set(self.device_names.values())
        if self.interpreter:
            self.interpreter |= {"modules": modules, "installed": _installed()}
        job.report(
            "trace",
            {
                "interpreter": self.interpreter,
                "launches": [
                    {
                        "kernel": {"file": file, "name": name},
                        "device_name": self.device_names[file, name],
                        "stack": _lines(stack),
                        "count": count,
                    }
                    for (file, name, stack), count in self.launches.items()
                ],
                "replays": [{"stack": _lines(stack), "count": count} for stack, count in self.replays.items()],
                "reads": {file: list(map(_lines, found)) for file, found in reads.found.items()},
                "variables": environment.of_the_repository(),
                "packages": self.packages,
                "installed": {
                    name: installed.describe(name)
                    | {"launches": self.package_launches[name], "saved_bytes": _fusions.in_packages[name]}
                    for name in {*self.package_launches, *_fusions.in_packages}
                },
                "fusions": [
                    {"stack": _lines(stack), "saved_bytes": saved} for stack, saved in _fusions.in_repository.items()
                ],
                "collectives": [
                    {"name": name, "stack": _lines(stack), "count": count}
                    for (name, stack), count in self.collectives.items()
                ],
                "ranks": self.ranks,
                "escaped": sorted(self.escaped),
                "benched": self.benched,
                "torch_compiled": _pauses.torch_compiled,
                "compile_error": self.compile_error,
                "peak_device_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0,
                **summarize(self.timeline.stop(), _pauses.intervals, names),
            },
        )


def _installed() -> list[str]:
    """Python's own folders, and the packages that an import hook found outside `sys.path`, as in editable installs."""
    paths = {sys.prefix, sys.base_prefix}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if "." not in name and isinstance(file, str) and not job.relative(file):
            path = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
            if os.path.dirname(path) not in sys.path:
                paths.add(path)
    return sorted(paths)


def _lines(stack: Any) -> list[dict[str, Any]]:
    return [{"file": file, "line": line} for file, line in stack]


_pauses = Pauses()
_current = job.per_process(Tracer)


def _running_s() -> float:
    return time.monotonic() - _pauses.total_s()


def _note_operation(place: Any) -> None:
    # The script's own file is forgotten by the time that the process ends.
    if _current().interpreter is None and place.file:
        _current().describe_interpreter()
    _current().note_work(place)


def _note_replay(launches: int) -> None:
    _current().replays[stack := stacks.lines()] += launches
    _current().note_work(stack)


_fusions = FusionFinder(_note_operation)


def _counting_launches(bench: Callable[..., Any]) -> Callable[..., Any]:
    def count_launches(*args: Any, **kwargs: Any) -> Any:
        trace = _current()
        before = trace.launches.total()
        result = bench(*args, **kwargs)
        trace.benched += trace.launches.total() - before
        return result

    return count_launches


def install() -> None:
    launch_hook.intercept_launches(lambda launch: _current().launch(launch))
    ranks.watch_collectives(lambda name: _current().collectives.update([(name, stacks.lines())]))
    if job.JOB["finds_fusions"]:
        _fusions.__enter__()
    if patching.interpreting():
        return
    quick_autotuning.install()
    before_gpu_timers(lambda: gpu_leases.renew("time", _pauses.pause))
    _pauses.install()
    cuda_graphs.install(_note_replay)
    for name in ("do_bench", "do_bench_cudagraph"):
        setattr(triton.testing, name, _counting_launches(getattr(triton.testing, name)))
    torch.cuda._lazy_call(lambda: _current().timeline.start())
