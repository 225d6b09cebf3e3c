"""Compiles a batch of variants on all cores, and times those that are worth it beside the current best."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kernelhone.errors import DeclinedError, SandboxError, WorkerLostError
from kernelhone.evidence import Capture, Probe
from kernelhone.kernels.ir.resources import code_digest
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.interleaved_timing import TimedVariant, time_interleaved
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of, compile_limit_s
from kernelhone.kernels.rewrites.change import Config, Tunable
from kernelhone.ledger import Screening
from kernelhone.sandbox.process import gpu_lock
from kernelhone.sandbox.protocol import Call, Compilation
from kernelhone.sandbox.requests import Executor
from kernelhone.sandbox.worker_client import Worker

T = TypeVar("T", bound=Tunable)
SAME_SPEED = 1.01
_ROUNDS = 2
_MAX_SLOWDOWN = 1.1
_FAR_AHEAD = 1.25
# A warm-up counts the host's time too, which varies much.
_FAR_BEHIND = 4


@dataclass(eq=False)
class Variant(Generic[T]):
    """One rewrite with one config. `folder` holds its edited files.

    For each capture, `times_us` holds the time of all its calls under the current best code and under this variant. It
    is empty if the variant failed.
    """

    rewrite: T
    config: Config
    folder: str = ""
    times_us: dict[str, tuple[float, float]] = field(default_factory=dict)
    # How its check of results came out, once it has had one.
    is_right: bool | None = None
    # Whether others took the time for compiling, so that it may be tried again.
    was_put_off: bool = False

    def write_sample(self, executor: Executor) -> None:
        self.folder = self.folder or executor.variant(self.rewrite.sample(self.config), self.rewrite.stale)

    @property
    def saved_us(self) -> float:
        """The time saved on the captures where it gains, as a guard will exclude the rest.

        If it gains on none, the loss.
        """
        savings = [old - new for old, new in self.times_us.values()]
        return sum(saving for saving in savings if saving > 0) or sum(savings)

    @property
    def speedup(self) -> float:
        """The speed-up over the captures that the rewrite reaches."""
        old_us = sum(old for old, _ in self.times_us.values())
        return old_us / (old_us - self.saved_us)

    @property
    def wins_a_shape(self) -> bool:
        """Whether it is another algorithm that is far ahead on some capture, however little time that capture takes."""
        return self.rewrite.replaces_the_site and any(old > new * _FAR_AHEAD for old, new in self.times_us.values())

    @property
    def unguarded_speedup(self) -> float:
        old_us, new_us = map(sum, zip(*self.times_us.values(), strict=True))
        return float(old_us / new_us)

    def carried_over(self, rewrite: T, now_us: dict[str, float]) -> "Variant[T]":
        """This variant with the same saving, after a change elsewhere has brought the site's times to `now_us`."""
        times_us = {}
        for name, (old_us, new_us) in self.times_us.items():
            is_plausible = now_us.get(name, 0) > old_us - new_us and name in now_us
            times_us[name] = (now_us[name], now_us[name] - old_us + new_us) if is_plausible else (old_us, new_us)
        return Variant(rewrite, self.config, times_us=times_us, is_right=self.is_right)


def code_of(result: Compilation) -> str:
    """A key that is equal for calls that give the GPU the same grids and the same compiled code."""
    return str([(launch.grid, launch.artifact and code_digest(launch.artifact.assembly)) for launch in result.launches])


def _spill_bytes(result: Compilation) -> int:
    return sum(launch.artifact.spill_bytes or 0 for launch in result.launches if launch.artifact)


def _is_worth_timing(variant: Variant[T], result: Compilation, old_spill_bytes: int) -> bool:
    rewrite = variant.rewrite
    # Host code can only choose among kernels that the repository's authors wrote.
    if not rewrite.edits_only_the_host and _spill_bytes(result) > old_spill_bytes + rewrite.spare_spill_bytes:
        return False
    limit_bytes = rewrite.max_shared_bytes(variant.config)
    shared_bytes = max((launch.artifact.shared_bytes for launch in result.launches if launch.artifact), default=0)
    return limit_bytes is None or shared_bytes <= limit_bytes


def reached(rewrite: Tunable) -> list[Capture]:
    """The captures whose calls reach the rewritten code."""
    launches = rewrite.site_view.launches
    return [capture for capture in rewrite.site_view.site.captures if rewrite.is_reached(launches[capture.id])]


@dataclass
class Evaluator:
    """Fills in the `times_us` of the variants that it is called with."""

    workers: WorkerPool
    worker: Worker
    site_view: SiteView
    tally: Screening

    def __call__(self, variants: list[Variant[T]]) -> None:
        began = time.monotonic()
        for variant in variants:
            with contextlib.suppress(DeclinedError):
                variant.write_sample(self.workers.executor)
        captures = {variant: reached(variant.rewrite) for variant in variants if variant.folder}
        for capture in self.site_view.site.captures:
            due = [variant for variant, wanted in captures.items() if capture in wanted]
            if due:
                self._time(capture, due)
            for variant in (variant for variant in due if capture.id not in variant.times_us):
                variant.times_us.clear()
                del captures[variant]
        self.tally.configurations += len(variants)
        self.tally.spent_s += time.monotonic() - began

    def _time(self, capture: Capture, variants: list[Variant[T]]) -> None:
        """Times the variants on one capture. Those whose launches compile to the same code share one timing."""
        call = call_of(self.site_view.site, Probe(capture=capture.id))
        launches = self.site_view.launches[capture.id]
        spill_bytes = sum(launch.compiled.spill_bytes or 0 for launch in launches if launch.compiled)
        current_best = TimedVariant(self.worker)
        # Its autotuners choose now, for the variants too.
        with gpu_lock.held():
            current_best.warm_up(call)
        by_code = {
            str([(launch.grid, launch.compiled and launch.compiled.code_sha256) for launch in launches]): current_best
        }
        timings = {}
        for variant, result in zip(variants, self._compile(call, variants), strict=True):
            if result and _is_worth_timing(variant, result, spill_bytes):
                own = TimedVariant(self.worker, variant.folder)
                timings[variant] = (
                    own if variant.rewrite.edits_only_the_host else by_code.setdefault(code_of(result), own)
                )
        self._time_rounds(
            call, current_best, [timing for timing in dict.fromkeys(timings.values()) if timing is not current_best]
        )
        old_us = min(current_best.device_us)
        for variant, timing in timings.items():
            if timing.device_us:
                variant.times_us[capture.id] = (old_us * capture.calls, min(timing.device_us) * capture.calls)

    def _compile(self, call: Call, variants: list[Variant[T]]) -> list[Compilation | None]:
        """Compiles the variants, with None for each failure.

        One that crashes or hangs the compiler costs only itself.
        """
        jobs: list[tuple[Call, str | None]] = [(call, variant.folder) for variant in variants]
        try:
            results = self.worker.compile(jobs, describe=True, within_s=2 * compile_limit_s())
        except SandboxError:
            half = len(variants) // 2
            return self._compile(call, variants[:half]) + self._compile(call, variants[half:]) if half else [None]
        for variant, result in zip(variants, results, strict=True):
            variant.was_put_off = result.was_put_off
        return [None if result.fault and result.fault.kind == "compile" else result for result in results]

    def _time_rounds(self, call: Call, current_best: TimedVariant, others: list[TimedVariant]) -> None:
        """Times the variants in rounds. Only those that are close to the current best get another round."""
        with gpu_lock.held():
            others = self._warmed_up(call, current_best, others)
            for _ in range(_ROUNDS):
                others = self._time_round(call, current_best, others)
                others = [timing for timing in others if timing.median_us < min(current_best.device_us) * _MAX_SLOWDOWN]
                if not others:
                    break

    def _warmed_up(self, call: Call, current_best: TimedVariant, others: list[TimedVariant]) -> list[TimedVariant]:
        """The variants that run, and are not far behind. One that is far behind keeps the time of its warm-up."""
        warm: list[TimedVariant] = []
        limit_us = _FAR_BEHIND * min(current_best.warm_up(call).device_us)
        for timing in others:
            try:
                time_us = min(timing.warm_up(call).device_us)
            except WorkerLostError:
                # The new worker's autotuners must choose again, and first for the current best.
                self.worker.warm_up(call)
                for earlier in warm:
                    earlier.warm = None
            except SandboxError:
                continue
            else:
                if time_us < limit_us:
                    warm.append(timing)
                else:
                    timing.device_us.append(time_us)
        return warm

    def _time_round(self, call: Call, current_best: TimedVariant, others: list[TimedVariant]) -> list[TimedVariant]:
        """Times one round, and returns the variants that ran. One that fails costs only itself."""
        try:
            time_interleaved(call, [current_best, *others], 1)
        except SandboxError:
            time_interleaved(call, [current_best], 1)
            for timing in others:
                try:
                    time_interleaved(call, [timing], 1)
                except SandboxError:
                    timing.device_us.clear()
        return [timing for timing in others if timing.device_us]
