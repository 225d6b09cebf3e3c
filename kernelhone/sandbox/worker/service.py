"""The requests that a worker answers. Each public method is one, and `worker_client.Worker` calls it by name."""

from __future__ import annotations

import gc
import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from . import loader
from .compare import determinism, stable_order
from .compare.expected import Expected
from .compare.shared_memory import SharedResults
from .errors import as_fault
from .record import snapshots
from .replay import (
    deserialize,
    dry_run,
    dynamo,
    host_watching,
    hot_swap,
    launches,
    observe,
    parallel_compile,
    perturb,
    timing,
    variables,
)
from .replay.call import Observation, Replay
from .replay.coverage import Coverage
from .replay.other_gpus import OtherGpus
from .replay.perturb import StrayProbeError, UndefinedProbeError
from .runtime.guarded_memory import GUARD_BYTES, Arena, trim
from .triton_compat import autotuner, compiler

Document = dict[str, Any]


class Service:
    def __init__(self, exchange: SharedResults, has_gpu: bool) -> None:
        self._exchange = exchange
        self._has_gpu = has_gpu
        self._expected: Expected | None = None
        self._cached_replay: Replay | None = None
        # The call for which the autotuners last chose afresh.
        self._tuned_for: Document | None = None

    def _replay(self, call: Document) -> Replay:
        if self._cached_replay is None or self._cached_replay.request != call:
            self._cached_replay = None
            trim()
            self._cached_replay = Replay(call)
        return self._cached_replay

    def device(self) -> Document:
        return timing.describe_device(self._has_gpu)

    def differing_globals(self, call: Document) -> list[str]:
        return self._replay(call).differing_globals()

    def stale_outputs(self, call: Document) -> list[int]:
        self._expected = self._cached_replay = None
        return determinism.stale_outputs(call)

    def observed_inputs(self, call: Document) -> Document:
        return observe.observed_inputs(self._replay(call))

    def ignored(self, call: Document) -> list[tuple[int, list[list[int]]]]:
        return observe.ignored(call, sees_loads=not self._has_gpu)

    def sketches(self, call: Document, poison: int) -> Document:
        self._expected = self._cached_replay = None
        hot_swap.activate(None)
        replay, untouched = Replay(call, Arena(poison)), Observation()
        replay.note_inputs(untouched)
        before = snapshots.take(untouched.unchanged)
        replay.mutated = replay.inputs
        observation = replay.observe()
        after = snapshots.take({name: observation.tensors.get(name, old) for name, old in untouched.unchanged.items()})
        results = snapshots.take({name: tensor for name, tensor in observation.tensors.items() if name not in before})
        changed = before.keys() & observation.tensors.keys()
        return {
            "results": {name: snapshots.sketch(result) for name, result in results.items()},
            "changes": {name: snapshots.sketch(after[name], before[name]) for name in changed},
        }

    def disagreement(self, call: Document) -> str:
        self._expected = self._cached_replay = None
        return Expected(call).disagreement()

    def compile(
        self,
        jobs: list[Document],
        describe: bool,
        sass: bool,
        meta: bool,
        settled: bool,
        max_cores: int,
        limit_s: float | None,
        is_hurried: bool,
    ) -> list[Document]:
        """Runs each call's host code, and compiles its launches in parallel without running them."""
        compiler.warm_up_compiler()
        runs = [
            dry_run.run_meta(job["call"])
            if meta
            else dry_run.run(self._replay, job["call"], job["variant"], settled=settled)
            for job in jobs
        ]
        given_up = parallel_compile.in_parallel(
            [compile_launch for run in runs for compile_launch in run.noted.compilers], max_cores, limit_s, is_hurried
        )
        limit_bytes = timing.properties(self._has_gpu).shared_memory_per_block_optin
        results = []
        for run in runs:
            try:
                if own := given_up and given_up.keys() & compiler.missing_builds(run.noted.compilers).keys():
                    kind = TimeoutError if any(given_up[key] for key in own) else parallel_compile.NotBegunError
                    raise kind(f"the compiler crashed, or took over {limit_s:g} s")
                for launch, compilation in zip(run.noted.launches, run.noted.compilations, strict=True):
                    compiled = compilation()
                    launch["artifact"] = compiler.describe_compiled(compiled, limit_bytes, sass) if describe else None
            except Exception as error:
                run.fault = as_fault(error, "compile")
            configs = max(run.tunings.counts, default=0)
            results.append({"launches": run.noted.launches, "autotune_configs": configs, "fault": run.fault})
        return results

    def sketch(
        self, calls: list[Document], watched: list[Document], asks_compiler: bool, is_brief: bool
    ) -> list[Document]:
        runs = (
            dry_run.run(self._replay, call, coverage=Coverage(watched, asks_compiler), is_brief=is_brief)
            for call in calls
        )
        return [
            {
                "launches": run.noted.launches,
                "variants": run.noted.variants + run.tunings.keys,
                "reached": run.noted.coverage.reached(),
                "terms": run.noted.coverage.terms,
                "fault": run.fault,
            }
            for run in runs
        ]

    def choices(self, call: Document) -> list[list[str]]:
        return dry_run.choices(self._replay, call)

    def launches_on_cpu(self, call: Document) -> tuple[int, bool]:
        run = dry_run.run_meta(call, deserialize.MetaOnCpu)
        return len(run.noted.launches), bool(run.fault)

    def progress(self, accepted: Document, calls: list[Document]) -> list[int]:
        return host_watching.progress(self._replay, accepted, calls)

    def added_axes(self, call: Document) -> dict[int, int]:
        return host_watching.added_axes(self._replay, call)

    def host_runs(self, call: Document, variants: list[str | None]) -> list[Document]:
        """Runs the call's host code under each variant. Only the workspace's own source has its variables recorded."""
        results = []
        for variant in variants:
            recorder = variables.Recorder()
            run = dry_run.run(self._replay, call, variant, under=None if variant else recorder, settled=True)
            results.append({"launches": run.noted.launches, "frames": recorder.frames, "fault": run.fault})
        return results

    def planned_builds(self, calls: list[Document], gpus: list[Document], **limits: Any) -> list[Document]:
        return OtherGpus(self._replay, **limits).planned(calls, gpus)

    def doubtful_gpus(
        self, calls: list[Document], gpus: list[Document], unchanged: list[str], **limits: Any
    ) -> list[Document]:
        return OtherGpus(self._replay, **limits).doubtful(calls, gpus, set(unchanged))

    def faults_on(self, calls: list[Document], gpu: Document, **limits: Any) -> list[Document | None]:
        return OtherGpus(self._replay, **limits).faults(calls, gpu)

    def graph_break(self, call: Document, dynamic: bool) -> str:
        return dynamo.graph_break(self._replay(call), dynamic)

    def expect(self, call: Document, input_band_bytes: int | None) -> Document:
        self._expected = self._cached_replay = None
        hot_swap.activate(None)
        try:
            with launches.noting() as noted:
                self._expected = expected = Expected(call, input_band_bytes or GUARD_BYTES)
            if input_band_bytes:
                expected.require_no_effect_of_poison()
        except UndefinedProbeError as error:
            return {"undefined": str(error), "strays": isinstance(error, StrayProbeError)}
        results = expected.first
        return {
            "undefined": "",
            "kernels": _kernels(noted),
            "written_bytes": expected.written_bytes(),
            "strays": expected.strays,
            "changes_inputs": any(name.startswith("input ") for name in results.tensors),
            "has_nan": expected.has_nan,
            "spreads_infinity": expected.spreads_infinity,
            "result_sums": [_magnitude(tensor) for tensor in results.tensors.values()] if input_band_bytes else [],
            "result_shapes": [list(tensor.shape) for name, tensor in results.tensors.items() if name in results.facts],
        }

    def run(self, call: Document, watched: list[Document], variant: str | None) -> Document:
        self._cached_replay = None
        hot_swap.activate(variant)
        replay = Replay(call)
        with launches.noting(coverage=Coverage(watched), checking=True) as noted:
            observation = replay.observe(persists=True)
        results = self._exchange.send(observation)
        return {"results": results, "kernels": _kernels(noted), "reached": noted.coverage.reached()}

    def run_unbanded(self, call: Document) -> None:
        """Runs the call without guard bands, which a sanitizer would take for part of the tensor."""
        replay = Replay(call, Arena(0, banded=False))
        with autotuner.autotuning(0):
            replay.prepare(Observation())()

    def run_profiled(self, call: Document) -> None:
        """Runs the call twice for ncu, which sees only the second."""
        replay = Replay(call)
        replay.prepare()()
        invoke = replay.prepare()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            invoke()
            torch.cuda.synchronize()

    def compare(self, results: Document, policy: str, budget: float) -> Document:
        assert self._expected is not None
        try:
            return stable_order.compare(self._expected, policy, budget, results, self._exchange)
        except UndefinedProbeError as error:
            return {"undefined": str(error)}

    def repeat(self, call: Document, patient: bool) -> Document:
        self._expected = self._cached_replay = None
        return {
            "overwritten": determinism.overwritten_results(call),
            "unsteady": determinism.unsteady_results(call, patient),
            "idle": determinism.is_idle_again(call),
        }

    def warm_up(self, call: Document, variant: str | None, keeps_choices: bool) -> Document:
        """Runs the call once to load and autotune it, then a few times to see how long the host takes to queue it."""
        self._expected = None
        hot_swap.activate(variant)
        replay = self._replay(call)
        replay.mutated = replay.inputs
        # A configuration from a check may have been chosen for other sizes, or on a GPU that others were using.
        if afresh := not (variant or keeps_choices) and self._tuned_for != call:
            self._tuned_for = call
        autotuning = autotuner.autotuning(of_variant=bool(variant), afresh=afresh, reuse_latest=keeps_choices)
        with launches.noting() as noted, autotuning:
            replay.prepare()()
        replay.note_inputs(Observation())
        return {**timing.first_times(replay.prepare), "launches": noted.launches}

    def time(self, call: Document, variant: str | None, calls: int, lead_us: float) -> Document:
        hot_swap.activate(variant)
        return timing.time_calls(self._replay(call).prepare, calls, lead_us)

    def run_as_timed(self, call: Document) -> Document:
        """Runs the timing loop once more, with this call's values in the timed buffers and no guarded allocations."""
        assert self._cached_replay is not None
        replay, observation = self._cached_replay, Observation()
        replay.refill(Replay(call))
        timing.time_calls(lambda: replay.prepare(observation), 1, 0)
        replay.conclude(observation)
        return {"results": self._exchange.send(observation), "kernels": []}

    def operations(self, call: Document, with_shapes: bool) -> Document:
        """Counts the call's tensor operations and its waits for the GPU, by name or also by their inputs' shapes."""
        hot_swap.activate(None)
        replay = self._replay(call)
        with autotuner.autotuning(reuse_latest=replay.is_synthetic) as tunings:
            found = _count_operations(replay.prepare(), with_shapes)
        # An autotuner's timer has operations of its own.
        return _count_operations(replay.prepare(), with_shapes) if tunings.counts else found

    def library_use(self, call: Document, times: bool) -> Document:
        from .replay.library_calls import OperationCounter

        counter = OperationCounter(times and self._has_gpu)
        if (run := dry_run.run(self._replay, call, under=counter)).fault:
            raise RuntimeError(run.fault["message"])
        return counter.found | {"others": counter.found["others"] + len(run.noted.launches)}

    def cost(self, call: Document) -> Document:
        hot_swap.activate(None)
        return timing.cost(self._replay(call).prepare)

    def operation_times(self, call: Document) -> list[Document]:
        hot_swap.activate(None)
        return timing.operation_times(self._replay(call).prepare)

    def peak_bytes(self, call: Document, variant: str | None) -> int:
        hot_swap.activate(variant)
        replay = self._replay(call)
        if self._has_gpu:
            # An autotuner may have to choose again, and its benchmark takes 256 MB to flush the cache.
            with autotuner.autotuning(of_variant=bool(variant)):
                replay.prepare()()
        return timing.peak_bytes(replay.prepare(), self._has_gpu)

    def turn_on_torch_compile(self) -> Document:
        dynamo.turn_on()
        return {}

    def stolen_share(self) -> float:
        return timing.stolen_share()

    def sources(self) -> Document:
        digests = {}
        for file, path in loader.source_files().items():
            with open(path, "rb") as stream:
                digests[file] = hashlib.sha256(stream.read()).hexdigest()
        return digests

    def release(self) -> Document:
        self._expected = self._cached_replay = None
        gc.collect()
        torch.cuda.empty_cache()
        return {}


def _name_of(event: Any) -> str:
    shapes = ["×".join(map(str, shape)) for shape in event.input_shapes if shape]
    return f"{event.name} of {', '.join(shapes)}" if shapes else str(event.name)


def _count_operations(invoke: Callable[[], Any], with_shapes: bool) -> Document:
    with (
        torch.autograd.profiler.profile(record_shapes=with_shapes) as profiler,
        mock.patch.object(torch.cuda, "synchronize", wraps=torch.cuda.synchronize) as waits,
    ):
        invoke()
    names = [_name_of(event) for event in profiler.function_events if event.name.startswith("aten::")]
    return Counter(names + ["synchronize"] * waits.call_count)


def _magnitude(tensor: torch.Tensor) -> float:
    return float(perturb.sample(tensor if not tensor.is_complex() else tensor.abs()).nan_to_num(0, 0, 0).abs().sum())


def _kernels(noted: launches.Noted) -> list[Document]:
    return list({str(launch["kernel"]): launch["kernel"] for launch in noted.launches}.values())
