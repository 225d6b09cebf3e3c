"""Makes probes on both sides of the thresholds in a candidate's code.

The host code is dry-run on many sizes, which is cheap, and only the sizes that exercise something new become probes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.branches import Additions, Threshold
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.domain.dimensions import Dimension, with_others_cut
from kernelhone.kernels.measure.input_generation import blocks, probe_bytes
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.sandbox.protocol import DryRunResult

_MAX_WIDTH = 1 << 17
_SEVERAL = 3
# These limits are keyed by whether there is a GPU. The interpreter takes milliseconds for each program.
_MAX_PROBES = {True: 20, False: 40}
_MAX_SKETCHES = {True: 160, False: 400}
_MAX_BYTES = {True: 1 << 30, False: 8 << 20}
_CHEAP_PROGRAMS = {True: math.inf, False: 300}
_MAX_PROGRAMS = {True: math.inf, False: 4200}


class _Feature(NamedTuple):
    """Something that a probe exercises: a branch, or a value near a threshold."""

    target: object
    # The value minus the threshold, clamped to the range from -2 to 2. It is 1 for a branch that is taken.
    distance: int
    is_a_guess: bool = False


def _sizes_around(capture: Capture, base: Probe, dimension: Dimension, threshold: Threshold) -> Iterator[int]:
    """Yields sizes of the dimension that put the call on either side of the threshold.

    The threshold may apply to the size itself, to the rows of a flattened tensor, or to a tensor's elements or bytes.
    """
    largest = max(capture.tensors, key=lambda tensor: tensor.stored_bytes)
    shape, size = [base.sizes.get(size, size) for size in largest.shape], dimension.size_in(base)
    totals = (math.prod(shape[:-1]), math.prod(shape), math.prod(shape) * largest.item_bytes)
    for factor in {1, *(total // size for total in totals if dimension.size in largest.shape and total > size)}:
        edge = -(-threshold.number // factor)
        # The compared term may also be half of the size, or its next power of two.
        below = [edge // 2, edge - 1, edge] if threshold.is_new else []
        sizes = [*below, edge + 1, 2 * edge + 2]
        yield from (new for new in sizes if new > 0 and (new <= _MAX_WIDTH or not dimension.is_innermost))


def _features(branch_count: int, thresholds: list[Threshold], sketch: DryRunResult) -> set[_Feature]:
    """What one dry run exercised. A sketch numbers the watched branches first, and the thresholds after them."""
    features = {_Feature(branch, 1) for branch in sketch.reached if branch < branch_count}
    if any(threshold.is_new for threshold in thresholds):
        # Work may be split by a threshold in ways that its own term does not show.
        axes = [(launch.kernel, *axis) for launch in sketch.launches for axis in enumerate(launch.grid)]
        features |= {_Feature((kernel, axis), min(_SEVERAL, programs) - _SEVERAL) for kernel, axis, programs in axes}
    for index, threshold in enumerate(thresholds, branch_count):
        if not threshold.is_new:
            if sketch.terms.get(index, 0) > threshold.number:
                features.add(_Feature(threshold, 1))
            continue
        # A loop over such blocks carries a maximum or a state in earnest only from one whole block to another.
        for launch in (launch for launch in sketch.launches if threshold.number in blocks([launch])):
            long = [name for name, value in launch.scalars.items() if value > 2 * threshold.number]
            features |= {_Feature((launch.kernel, name, threshold.number), 0, is_a_guess=True) for name in long}
        values: dict[object, int] = {}
        if index in sketch.terms:
            values[None] = sketch.terms[index]
        else:
            # A term that a kernel computes cannot be read here. It may depend on a program's id or an argument.
            for launch in sketch.launches:
                for name, value in [*launch.scalars.items(), *enumerate(launch.grid)]:
                    values[launch.kernel, name] = value
        for name, value in values.items():
            features.add(
                _Feature((index, name), max(-2, min(2, value - threshold.number)), is_a_guess=name is not None)
            )
    return features


def _resized_probes(
    capture: Capture, base: Probe, dimensions: list[Dimension], thresholds: list[Threshold], max_bytes: int
) -> list[Probe]:
    """Probes with sizes around each threshold, the smallest first."""
    resized: dict[str, Probe] = {}
    for threshold, dimension in itertools.product(thresholds, dimensions):
        for size in _sizes_around(capture, base, dimension, threshold):
            options = list(with_others_cut(dimension.resized(base, size), dimension, dimensions))
            limits = (max_bytes >> shift for shift in (8, 4, 0))
            fitting = (probe for limit in limits for probe in options if probe_bytes(capture, probe) <= limit)
            # The host code may refuse the other sizes once they are cut, so the uncut call is kept too.
            for probe in [*itertools.islice(fitting, 1), *options[:1]]:
                if probe_bytes(capture, probe) <= max_bytes:
                    resized[str(probe)] = probe
    return sorted(resized.values(), key=lambda probe: probe_bytes(capture, probe))


def probes(
    case: GateInput,
    additions: Additions,
    thresholds: list[Threshold],
    site: Site,
    plain: Probe,
    dimensions: list[Dimension],
) -> list[Probe]:
    """The well-defined probes of `plain`'s capture that exercise the site's thresholds and the new branches."""
    can_time, workers = case.profile.device.can_time, case.workers
    capture = site.capture(plain.capture)
    if not (resized := _resized_probes(capture, plain, dimensions, thresholds, _MAX_BYTES[can_time])):
        return []
    # Evenly spaced ones stand for the rest.
    tried = [plain, *resized[:: -(-len(resized) // _MAX_SKETCHES[can_time])]]
    watched = additions.stretches + [threshold.stretch for threshold in thresholds]
    try:
        sketches = case.candidate_version.compiler.sketch([call_of(site, probe) for probe in tried], watched)
    except SandboxError:
        return []
    choose = functools.partial(_choose, list(zip(tried, sketches, strict=True)), additions, thresholds, can_time)
    # Most probes are well defined, so the likely choice is compiled together before any of it is tried.
    workers.compile_for_baseline(site, choose(lambda probe: not workers.is_known_undefined(site, probe)))
    return choose(lambda probe: bool(workers.well_defined(site, [probe])))


def _choose(
    sketched: list[tuple[Probe, DryRunResult]],
    additions: Additions,
    thresholds: list[Threshold],
    can_time: bool,
    is_valid: Callable[[Probe], bool],
) -> list[Probe]:
    """Picks the probes that exercise something that no earlier pick did. Cheap probes are considered first."""

    def programs(sketch: DryRunResult) -> int:
        return sum(launch.programs for launch in sketch.launches)

    def is_slow(sketch: DryRunResult) -> bool:
        return programs(sketch) > _CHEAP_PROGRAMS[can_time]

    def is_first_past_a_new_threshold(feature: _Feature) -> bool:
        was_passed = not seen.isdisjoint({feature._replace(distance=1), feature._replace(distance=2)})
        return feature.distance > 0 and not isinstance(feature.target, Threshold) and not was_passed

    chosen, seen = list[Probe](), set[_Feature]()
    ordered = sorted(sketched, key=lambda pair: is_slow(pair[1]))
    # What is known to be a branch or a threshold's own term comes before what only may be.
    for takes_guesses, (probe, sketch) in itertools.product((False, True), ordered):
        if probe in chosen or len(chosen) == _MAX_PROBES[can_time]:
            continue
        features = _features(len(additions.branches), thresholds, sketch)
        unseen = {feature for feature in features - seen if takes_guesses or not feature.is_a_guess}
        if is_slow(sketch):
            unseen = set(filter(is_first_past_a_new_threshold, unseen))
        is_informative = unseen or (takes_guesses and sketch.fault and additions.thresholds)
        if is_informative and programs(sketch) <= _MAX_PROGRAMS[can_time] and is_valid(probe):
            seen |= features
            chosen.append(probe)
    return chosen
