"""Times a rewrite's best configs again, and on other shapes, to find one that gains under some guard."""

import dataclasses
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from kernelhone.errors import SandboxError
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.launch.guards import Guard, TimedShape, narrow
from kernelhone.kernels.measure.input_generation import Sizes, distinct_captures, spread
from kernelhone.kernels.measure.interleaved_timing import (
    MAX_LOSS,
    RESOLUTION_US,
    TimedVariant,
    clearly_gains,
    time_interleaved,
)
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of, compile_limit_s
from kernelhone.kernels.rewrites.change import Config
from kernelhone.kernels.tuning.evaluate import SAME_SPEED, T, Variant, code_of, reached
from kernelhone.kernels.tuning.width_ranges import TimedWidth, within_sizes, within_widths
from kernelhone.sandbox.protocol import Compilation
from kernelhone.sandbox.worker_client import Worker

MIN_GAIN = 1.03
MIN_SHARE = 0.015
_ATTEMPTS = 3
_ROUNDS = 4
_LOSSES_SHOWN = 3
# Two ticks of a CUDA event's clock. Both sides run in one process, so they have no other systematic difference.
_TICKS_US = 0.064
# The shared memory that a reduction across warps may take.
_SCRATCH_BYTES = 1024


@dataclass
class Tuned:
    """The chosen config and its guard. `screened` counts the variants that were timed."""

    config: Config
    guard: Guard
    speedup: float | None
    variants_timed: int


class _Build(NamedTuple):
    probe: Probe
    terms: dict[str, int]
    before: Compilation
    after: Compilation


def _does_not_fit(result: Compilation) -> bool:
    return bool(result.fault and result.fault.kind == "compile")


def _shared_bytes(result: Compilation) -> int:
    return sum(launch.artifact.shared_bytes for launch in result.launches if launch.artifact)


def _timed(site: Site, build: _Build) -> TimedWidth:
    width = next((build.probe.sizes.get(size, size) for size in Sizes(site.capture(build.probe.capture)).inner), None)
    return TimedWidth(
        width, build.terms, {size for launch in build.before.launches for size in launch.scalars.values()}
    )


def _near(site: Site, reaching: list[Capture], gaining: list[Capture], named: list[dict[int, int]]) -> list[Probe]:
    """Shapes around the calls that gain, where the guard will lie. Those calls need not be the heaviest."""
    chosen = distinct_captures(reaching) + distinct_captures(gaining)
    return spread(
        site.model_copy(update={"captures": reaching}), named, [capture for capture in reaching if capture in chosen]
    )


def worth_judging(variants: list[Variant[T]]) -> list[Variant[T]]:
    """The variants that gain on the calls they reach, and by enough to show in the site's total time."""
    site_us = sum({name: old for variant in variants for name, (old, _) in variant.times_us.items()}.values())

    def shows(variant: Variant[T]) -> bool:
        return variant.wins_a_shape or (variant.speedup >= MIN_GAIN and variant.saved_us >= site_us * MIN_SHARE)

    return list(filter(shows, variants))


def finalists(variants: list[Variant[T]]) -> list[Variant[T]]:
    """The best few variants of one rewrite. Of those about as fast as the best, the one that changes least is first."""
    best = max((variant.speedup for variant in variants), default=0)

    def merit(variant: Variant[T]) -> tuple[bool, int, float, float]:
        current, near = variant.rewrite.current, variant.speedup * SAME_SPEED >= best
        changes = sum(value != current.get(name) for name, value in variant.config.items())
        distance = sum(abs(math.log2(variant.config[name] / value)) for name, value in current.items())
        return (True, -changes, -distance, variant.speedup) if near else (False, 0, 0, variant.speedup)

    gaining = [variant for variant in variants if variant.speedup >= MIN_GAIN or variant.wins_a_shape]
    return sorted(gaining, key=merit, reverse=True)[:_ATTEMPTS]


@dataclass
class GuardSelection:
    """Chooses a config and a guard for one rewrite. `lost_on` holds the probes on which the judge saw it lose."""

    workers: WorkerPool
    worker: Worker
    named_shapes: list[dict[int, int]]
    lost_on: list[Probe]

    def settle(self, variants: list[Variant[T]]) -> Tuned | str:
        """The best config among one rewrite's variants, with its guard, or the reason why there is none."""
        why = f"none of {len(variants)} variants is {MIN_GAIN - 1:.0%} faster"
        for variant in finalists(variants):
            try:
                found = self._guard(variant)
            except SandboxError as error:
                found = f"it fails on a nearby shape: {error}"
            if isinstance(found, Guard):
                return Tuned(variant.config, found, variant.speedup, len(variants))
            why = found
        return why

    def _guard(self, variant: Variant[T]) -> Guard | str:
        site, captures = variant.rewrite.site_view.site, reached(variant.rewrite)
        variant.folder = self.workers.executor.variant(
            variant.rewrite.as_variant(variant.config), variant.rewrite.stale
        )
        pairs = {}
        for capture in captures:
            old, new = pairs[capture.id] = self._time_pair(variant, Probe(capture=capture.id))
            # The best of many was in part lucky.
            variant.times_us[capture.id] = (old.median_us * capture.calls, new.median_us * capture.calls)
        if variant.speedup < MIN_GAIN / SAME_SPEED and not variant.wins_a_shape:
            return "its gain did not show a second time"
        if not (variant.rewrite.needs_a_guard(variant.config) or self.lost_on):
            return Guard()
        captured = [Probe(capture=name) for name in pairs]
        gaining = [capture for capture in captures if operator.gt(*variant.times_us[capture.id])]
        others = self.workers.well_defined(site, _near(site, captures, gaining, self.named_shapes))
        others += [probe for probe in self.lost_on if probe not in captured + others]
        builds = self._build(variant, captured + others)
        points = self._beyond_shared_memory(variant, builds)
        points += [TimedShape(build.terms, loses=True, needed=False) for build in builds if _does_not_fit(build.after)]
        # Where the rewrite's own conditions fail, both sides run the same code.
        is_host = variant.rewrite.edits_only_the_host
        timed = [
            build
            for build in builds
            if not _does_not_fit(build.after) and (is_host or code_of(build.before) != code_of(build.after))
        ]
        gains, losses = [], dict[str, float]()
        for probe, terms, _, _ in timed:
            old, new = pairs[probe.capture] if probe in captured else self._time_pair(variant, probe)
            loss_us, allowed_us = new.median_us - old.median_us, old.median_us * (MAX_LOSS - 1)
            if loses := loss_us > allowed_us + RESOLUTION_US:
                losses[str(probe)] = loss_us / old.median_us
            is_needed = probe in captured and old.median_us > new.median_us * MAX_LOSS
            if is_needed or clearly_gains([old, new]):
                gains.append(terms)
            # Stricter than the judge wherever a guard can act on it, so that noise does not send the candidate back.
            is_unclear = loss_us > max(allowed_us / 2, _TICKS_US)
            is_unclear |= allowed_us < RESOLUTION_US and not clearly_gains([old, new])
            points.append(TimedShape(terms, loses or probe in self.lost_on, is_needed, is_unclear))
        guard = narrow(points)
        if guard is None and (first := next((point for point in points if point.needed), None)):
            # No one range holds all the calls that gain. The heaviest gets its own, and the rest a later attempt.
            guard = narrow([dataclasses.replace(point, needed=point is first) for point in points])
        if guard is None:
            listed = "".join(f"; {loss:.0%} on {shape}" for shape, loss in list(losses.items())[:_LOSSES_SHOWN])
            return f"it loses on nearby shapes that no guard can tell from the workload's{listed}"
        if variant.rewrite.replaces_the_site:
            return within_sizes(guard, gains)
        return guard if is_host else within_widths(guard, [_timed(site, build) for build in timed])

    def _build(self, variant: Variant[T], probes: list[Probe]) -> list[_Build]:
        """Compiles the old and the new code for those probes that reach the rewritten launch."""
        site_view, builds = variant.rewrite.site_view, []
        jobs = [(call_of(site_view.site, probe), folder) for probe in probes for folder in (None, variant.folder)]
        compiled = self.worker.compile(jobs, describe=True, settled=True, within_s=2 * compile_limit_s())
        for probe, before, after in zip(probes, compiled[::2], compiled[1::2], strict=True):
            if before.was_given_up or after.was_given_up:
                continue
            launches = [describe(launch, site_view.device) for launch in before.launches]
            terms = variant.rewrite.terms_at(probe, launches, variant.config)
            if terms is not None and not _does_not_fit(before):
                builds.append(_Build(probe, terms, before, after))
        return builds

    def _beyond_shared_memory(self, variant: Variant[T], builds: list[_Build]) -> list[TimedShape]:
        """Shapes that the guard must exclude, because buffers that grow with the call may not fit in shared memory."""
        buffered = [
            build for build in builds if _shared_bytes(build.after) > 2 * _shared_bytes(build.before) + _SCRATCH_BYTES
        ]
        sized = [build for build in buffered if not build.probe.widened]
        if not sized:
            return []
        first, largest = sized[0], max(sized, key=lambda build: _shared_bytes(build.after))
        widened = self._build(variant, [build.probe.model_copy(update={"widened": True}) for build in sized])
        beyond = [build.terms for build in widened if _does_not_fit(build.after)]
        if largest is not first:
            beyond.append(
                {
                    term: value + 1 if value > first.terms.get(term, value) else value
                    for term, value in largest.terms.items()
                }
            )
        return [TimedShape(terms, loses=True, needed=False) for terms in beyond]

    def _time_pair(self, variant: Variant[T], probe: Probe) -> list[TimedVariant]:
        """Other shapes keep the autotuners' choices, since choosing anew would compile every configuration for each."""
        pair = [TimedVariant(self.worker, folder, not probe.is_captured_shape) for folder in (None, variant.folder)]
        time_interleaved(call_of(variant.rewrite.site_view.site, probe), pair, _ROUNDS, clearly_gains)
        return pair
