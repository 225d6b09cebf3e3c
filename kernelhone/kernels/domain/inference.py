"""Infers the domain of one captured call. Each guess about it is put to the baseline before it counts."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelhone.domain import SEGMENTS, Kind, Option, Pattern
from kernelhone.errors import SandboxError
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.domain import broadcasts
from kernelhone.kernels.domain.dimension_search import find_dimensions
from kernelhone.kernels.domain.dimensions import Dimension, members_by_size
from kernelhone.kernels.domain.options import Guesser, marked_by, other_values, with_option
from kernelhone.kernels.domain.resizer import Resizer
from kernelhone.kernels.domain.source import SourceEvidence
from kernelhone.kernels.domain.stated_shapes import odd_shapes
from kernelhone.kernels.domain.tensors import changed_together, widen
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.sandbox.protocol import Expectation

_MAX_OPTIONS = 24
_MAX_MAIN_TENSORS = 3
_MAX_IGNORED_PARTS = 4
_LEAVING_GAPS: dict[str, list[Pattern]] = {"flags": ["shuffled"], "lengths": ["shorter"]}
_FLOATS = ("float16", "bfloat16", "float32")
Stated = dict[str, Kind | list[Option]]


@dataclass
class Domain:
    """What a call may differ in. Each probe here is `base` with one change, and the baseline is sound on it."""

    base: Probe
    dimensions: list[Dimension] = field(default_factory=list)
    options: dict[str, list[Probe]] = field(default_factory=dict)
    # For an argument that was None, guesses of which at least one is what it is meant to be.
    guesses: dict[str, list[Probe]] = field(default_factory=dict)
    dtypes: dict[str, Probe] = field(default_factory=dict)
    # A dtype that the site runs on, though nothing says that it is meant to. Its precision is not judged.
    unstated_dtypes: set[str] = field(default_factory=set)
    # The tensors in which -inf acts as a mask, and those whose NaNs the baseline passes on or handles.
    maskable: list[int] = field(default_factory=list)
    takes_nan: list[int] = field(default_factory=list)
    # The tensors from which a softmax may predict targets.
    predicting: list[int] = field(default_factory=list)
    # The tensors that the documentation requires to be contiguous, or that every caller makes so.
    contiguous: list[int] = field(default_factory=list)
    # Whether segments may stop short of the size that they divide.
    may_end_early: bool = False
    # The probes with another rank, with an axis of one that is broadcast, or with odd sizes in a stated shape.
    shapes: list[Probe] = field(default_factory=list)
    # The probes that fill a tensor's ignored elements with NaN.
    unread: list[Probe] = field(default_factory=list)


def float_tensors(capture: Capture) -> list[int]:
    """The indices of the float tensors. By custom the activations come first, and then they are ordered by size."""
    floats = [index for index, tensor in enumerate(capture.tensors) if tensor.is_float and tensor.elements]
    return floats[:1] + sorted(floats[1:], key=lambda index: -capture.tensors[index].stored_bytes)


class Inference:
    """`stated` is the user's own word on the site's domain, which replaces what would be inferred."""

    def __init__(self, workers: WorkerPool, site: Site, base: Probe, source: SourceEvidence, stated: Stated) -> None:
        self._workers, self._site, self._base, self._source, self._stated = workers, site, base, source, stated
        self._capture = site.capture(base.capture)

    def infer(self) -> Domain:
        domain = Domain(self._base)
        widen(self._capture, self._base, self._source, self._is_sound, self._stated)
        options = {name: list(self._option_probes(name)) for name in self._option_names()}
        dtypes = dict(self._dtype_probes(domain))
        tries = [*(alternatives for probes in options.values() for alternatives in probes), *dtypes.values()]
        self._workers.compile_for_baseline(self._site, [alternatives[0] for alternatives in tries])
        domain.options = {name: found for name, probes in options.items() if (found := self._first_sound(probes))}
        domain.dtypes = {name: found for name, probes in dtypes.items() for found in self._first_sound([probes])}
        absent = [name for name, value in self._capture.options.items() if value is None and name not in self._stated]
        guesser = Guesser(self._workers, self._site, self._base, self._source)
        domain.guesses = guesser.guess(list(filter(self._source.is_read, absent))[:_MAX_OPTIONS])
        domain.dimensions = find_dimensions(Resizer(self._workers, self._site, self._base))
        self._leave_out_pairs(domain)
        self._find_special_values(domain)
        self._find_other_ranks(domain)
        domain.shapes += self._with_other_broadcasts(domain.dimensions)
        domain.shapes += self._with_new_axes()
        free = [name for name in self._capture.options if self._source.is_read(name) and name not in self._stated]
        domain.shapes += self._first_sound(list(odd_shapes(self._capture, self._base, free)))
        domain.may_end_early = any(
            self._source.speaks_of_padding(tensor.name) for tensor in self._capture.domains if tensor.kind in SEGMENTS
        )
        if self._source.may_take_a_softmax:
            tensors = enumerate(self._capture.domains)
            domain.predicting = [index for index, own in tensors if own.targets is not None and own.kind == "any"]
        names = [tensor.name for tensor in self._capture.domains]
        domain.contiguous = [index for index, name in enumerate(names) if self._source.is_always_contiguous(name)]
        return domain

    def _expectation(self, probe: Probe) -> Expectation:
        return self._workers.expectations(self._site, [probe], strictly=True)[0]

    def _is_sound(self, probe: Probe) -> bool:
        return self._expectation(probe).is_sound

    def _first_sound(self, tries: list[list[Probe]]) -> list[Probe]:
        """The first probe of each list on which the baseline is sound."""
        return list(filter(None, (next(filter(self._is_sound, alternatives), None) for alternatives in tries)))

    def _leave_out_pairs(self, domain: Domain) -> None:
        """Two optional tensors, such as a mean and a variance, may have to be left out together."""
        needed = [name for name in self._optional_tensors() if name not in domain.options]
        for first, second in itertools.pairwise(needed):
            if self._is_sound(probe := self._base.changed(arguments={first: None, second: None})):
                domain.options[first] = [probe]

    def _optional_tensors(self) -> list[str]:
        return [tensor.name for tensor in self._capture.domains if self._source.may_be_none(tensor.name)]

    def _option_names(self) -> list[str]:
        """The options that are free to change. One that states a size, a stride or the longest length follows it."""
        capture = self._capture
        tied = {size for tensor in capture.tensors for size in (*tensor.shape, *tensor.strides, tensor.elements)}
        tied |= {domain.longest for domain in capture.domains if domain.longest}
        tied |= {size for domain in capture.domains for size in domain.bound}

        def is_free(name: str, value: Option) -> bool:
            # One for which the source lists other values equals a size only by chance.
            listed = [other for other in self._source.values(name, value) if type(other) is int and 1 < other != value]
            return type(value) is not int or value < 2 or value not in tied or bool(listed)

        read = {name: value for name, value in capture.options.items() if self._source.is_read(name)}
        free = [name for name, value in read.items() if value is not None and is_free(name, value)]
        stated = [name for name in self._stated if name in capture.options]
        return list(dict.fromkeys([*stated, *free[:_MAX_OPTIONS], *self._optional_tensors()]))

    def _option_probes(self, name: str) -> Iterator[list[Probe]]:
        capture, stated = self._capture, self._stated.get(name)
        values: list[Option] = [None]
        if name in capture.options:
            values = other_values(capture, name, self._source) if stated is None else []
            values += stated if isinstance(stated, list) else []
        marked = marked_by(capture, name)
        for value in values:
            probes = with_option(capture, self._base, name, value)
            # Where the option names a special index, the indices must hold its new value for it to matter.
            patterns = dict.fromkeys(marked, value) if type(value) is int else {}
            yield [probe.changed(patterns=patterns) for probe in probes]

    def _dtype_probes(self, domain: Domain) -> Iterator[tuple[str, list[Probe]]]:
        """Each other dtype: for all tensors of the main one, or else only for those of the most dimensions."""
        tensors = self._capture.tensors
        floats = [index for index in float_tensors(self._capture) if tensors[index].dtype in (*_FLOATS, "float64")]
        for own in {tensors[index].dtype for index in floats[:1]} | {"int32", "int64"}:
            alike = [index for index, tensor in enumerate(tensors) if tensor.dtype == own]
            rank = max((len(tensors[index].shape) for index in alike), default=0)
            sets = [alike, [index for index in alike if len(tensors[index].shape) == rank], alike[:1]]
            for dtype in self._other_dtypes(own, domain) if alike else ():
                yield dtype, [self._base.changed(dtypes=dict.fromkeys(chosen, dtype)) for chosen in sets]

    def _other_dtypes(self, own: str, domain: Domain) -> list[str]:
        is_float = "float" in own
        if is_float and isinstance(stated := self._stated.get("dtypes"), list):
            return [str(dtype) for dtype in stated if dtype != own]
        listed = {dtype for dtype in self._source.dtypes_listed_with(own) if ("float" in dtype) == is_float}
        if not listed and is_float and (own != "float32" or self._source.converts_its_inputs):
            listed = set(_FLOATS)
        if is_float and own != "float32" and "float32" not in self._source.dtypes_listed_with(own):
            domain.unstated_dtypes.add("float32")
        return sorted(listed - {own, "float64"})

    def _find_special_values(self, domain: Domain) -> None:
        base, kinds = self._base, [tensor.kind for tensor in self._capture.domains]
        for index in float_tensors(self._capture)[:_MAX_MAIN_TENSORS]:
            masked, nan = (base.changed(values=values, only=index) for values in ("masked", "nan"))
            with_mask, with_nan = self._workers.expectations(self._site, [masked, nan])
            if (
                kinds[index] in ("any", "positive", "log_probabilities")
                and with_mask.is_sound
                and not with_mask.spreads_infinity
                and not self._source.is_said_to_be_finite(self._capture.domains[index].name)
            ):
                domain.maskable.append(index)
            if not with_nan.undefined and (with_nan.has_nan or self._source.handles_nan):
                domain.takes_nan.append(index)
        # Padding, and the slots of a cache that nothing has written yet, may hold anything.
        patterns = [
            dict.fromkeys(alike, pattern)
            for index, tensor in enumerate(self._capture.domains)
            if index == (alike := changed_together(self._capture, index))[0]
            for pattern in [*tensor.special[:1], *_LEAVING_GAPS.get(tensor.kind, [])]
        ]
        for probe in [base, *(base.changed(patterns=pattern) for pattern in patterns[:_MAX_MAIN_TENSORS])]:
            with contextlib.suppress(SandboxError):
                found = (
                    self._workers.baseline.runner.ignored(call_of(self._site, probe)) if self._is_sound(probe) else []
                )
                filled = (probe.changed(unread={index: ranges}) for index, ranges in found[:_MAX_IGNORED_PARTS])
                domain.unread += filter(self._is_sound, filled)

    def _find_other_ranks(self, domain: Domain) -> None:
        """Finds whether the site takes another rank."""
        base, tensors = self._base, self._capture.tensors
        if self._source.flattens_leading_axes and len(tensors[0].shape) > 1:
            rows = base.sizes.get(first := tensors[0].shape[0], first)
            even = base if rows % 2 == 0 and rows > 2 else base.changed(sizes={first: max(4, 2 * rows)})
            ranks = [even.changed(rank=rank) for rank in ("higher", "lower")[: len(tensors[0].shape) - 1]]
            for probe, dry_run in zip(ranks, self._workers.dry_runs(self._site, ranks), strict=True):
                # Code that was not written for that rank computes something else.
                if not dry_run.fault and self._is_sound(probe) and self._is_sound(even):
                    sums = (self._expectation(either).result_sums for either in (probe, even))
                    domain.shapes += [probe] if _are_close(*sums) else []

    def _with_other_broadcasts(self, dimensions: list[Dimension]) -> list[Probe]:
        base, shapes = self._base, self._expectation(self._base).result_shapes
        members = [member for alike in members_by_size(self._capture).values() for member in alike]

        def giving(wanted: list[list[int]], probes: list[Probe]) -> Iterator[Probe]:
            for probe, dry_run in zip(probes, self._workers.dry_runs(self._site, probes), strict=True):
                is_sound = not dry_run.fault and self._is_sound(probe)
                if is_sound and self._expectation(probe).result_shapes[: len(wanted)] == wanted:
                    yield probe

        found = list(giving(shapes, broadcasts.cut_to_one(self._capture, base, members, self._source)))
        # PyTorch checks sizes itself, where a kernel may run on a longer axis only because it reads none of the rest.
        for probes in broadcasts.filled_out(base, members, dimensions) if not self._site.kernels else ():
            # The tensor's own gradient grows with it, so only the first result must keep its shape.
            found += itertools.islice(giving(shapes[:1], probes), 1)
        return found

    def _with_new_axes(self) -> list[Probe]:
        """Where the host code adds an axis of one only if it is missing, callers may pass that axis with any size."""

        def added_axes(probe: Probe) -> dict[int, int]:
            with contextlib.suppress(SandboxError):
                return self._workers.baseline.compiler.added_axes(call_of(self._site, probe))
            return {}

        def with_axis(indices: list[int], axis: int, size: int) -> Probe:
            return self._base.changed(new_axes=dict.fromkeys(indices, (axis, size)))

        def may_be_passed(indices: list[int], axis: int) -> bool:
            plain, given = self._workers.dry_runs(self._site, [self._base, probe := with_axis(indices, axis, 1)])
            is_same_call = [launch.grid for launch in given.launches] == [launch.grid for launch in plain.launches]
            return is_same_call and added_axes(probe).keys().isdisjoint(indices)

        added, found = added_axes(self._base), list[Probe]()
        for axis in sorted(set(added.values())):
            seen = [index for index in added if added[index] == axis and self._capture.tensors[index].is_float]
            # Code gives its arguments their ranks before it adds axes for broadcasting.
            first_ones = (seen[:count] for count in range(len(seen), 0, -1))
            probes = (with_axis(indices, axis, 3) for indices in first_ones if may_be_passed(indices, axis))
            found += itertools.islice(filter(self._is_sound, probes), 1)
        return found


def _are_close(left: list[float], right: list[float]) -> bool:
    return len(left) == len(right) and all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(left, right, strict=True))
