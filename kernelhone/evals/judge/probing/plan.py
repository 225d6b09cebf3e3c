"""The probes of one captured call, in stages."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import boundary_inputs
from kernelhone.evals.judge.checks.branches import Additions
from kernelhone.evals.judge.probing.base_probe import PROBE_BYTES, BaseProbes
from kernelhone.evals.judge.probing.combinations import combinations, pairs, with_each_option
from kernelhone.evals.judge.probing.site_domain import domain_of
from kernelhone.evals.judge.stages import scope
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.domain import equal_tensors
from kernelhone.kernels.domain import probes as derive
from kernelhone.kernels.domain.dimensions import with_others_cut
from kernelhone.kernels.domain.source import key_of
from kernelhone.kernels.measure.input_generation import Sizes, blocks, probe_bytes, ragged
from kernelhone.kernels.measure.worker_pool import call_of

_MAX_AUTOTUNE_CONFIGS = 64
_MAX_TABLE_KEYS = 16
# This is keyed by whether there is a GPU, where each one must be compiled.
_COMBINATIONS = {True: 12, False: 24}
_MAX_AWKWARD_TRIES = 3
_MAX_PAIRS = 12
_COMBINATIONS_TO_SEARCH = 128
# A probe may be this many times as large as the base.
_MAX_GROWTH = 4
# The interpreter takes milliseconds for each program.
_CHEAP_PROGRAMS = 128
# A dimension of this size is long enough as it is.
_LONG = 64


class Plan:
    def __init__(self, case: GateInput, site: Site, capture: Capture, additions: Additions) -> None:
        self._case, self._site, self._capture, self._additions = case, site, capture, additions
        self._bases = BaseProbes(case, site, capture, additions.stretches)
        self.domain = domain_of(case, site, capture, self._bases.smallest)
        self._on_path = self._bases.on_the_workloads_path()
        limit_bytes = PROBE_BYTES[case.profile.device.can_time]
        # The interpreter cannot afford every probe at a size that a guard asks for.
        is_affordable = case.profile.device.can_time or probe_bytes(capture, self._on_path) <= _MAX_GROWTH * limit_bytes
        self.base = self._on_path if is_affordable else self.domain.base
        self._max_bytes = _MAX_GROWTH * max(limit_bytes, probe_bytes(capture, self.base))
        self._is_base_on_path = is_affordable
        self._grow_axes_of_one()

    def _grow_axes_of_one(self) -> None:
        """A batch of one hides a wrong stride or a wrong index, so the base gets two wherever it can."""
        for dimension in (dimension for dimension in self.domain.dimensions if dimension.size == 1):
            grown = dimension.resized(self.base, 2)
            keeps_kernels = all(isinstance(part, int) for part in self._bases.path(self.base) - self._bases.path(grown))
            if keeps_kernels and self._is_affordable(grown) and self._is_sound(grown):
                self.base = grown

    def _moved(self, probe: Probe) -> Probe:
        """A probe of the domain, which departs from the smallest call, as the same departure from the base."""
        own = {size: new for size, new in probe.sizes.items() if self.domain.base.sizes.get(size) != new}
        return probe.model_copy(update={"sizes": self.base.sizes | own, "dimensions": self.base.dimensions})

    @property
    def is_trained(self) -> bool:
        return any(tensor.requires_grad for tensor in self._capture.domains)

    def judges_precision(self, probe: Probe) -> bool:
        """Huge and opposed values are there to show overflow, and an unstated dtype to show that it still works."""
        return probe.values not in ("huge", "opposed") and self.domain.unstated_dtypes.isdisjoint(probe.dtypes.values())

    def guesses(self) -> list[list[Probe]]:
        return [list(map(self._moved, probes)) for probes in self.domain.guesses.values()]

    def with_integers_apart(self) -> list[equal_tensors.SetApart]:
        return list(equal_tensors.separate_integers(self._capture, self.base))

    def one_change_each(self) -> list[Probe]:
        capture, base, domain = self._capture, self.base, self.domain
        overlapping = derive.overlapping_indices(capture, domain, base, self._block_sizes)
        probes = [
            base,
            *derive.other_integers(capture, domain, base),
            *derive.fewer_segments(capture, domain, base),
            *(probe for probe in overlapping if self._is_affordable(probe, 2)),
            *(self._moved(probe) for probes in domain.options.values() for probe in probes),
            *derive.other_values(capture, domain, base),
            *(derive.other_values(capture, domain, self._on_path) if not self._is_base_on_path else ()),
            *(derive.opposed_values(capture, base) if self._additions.has_finite_mask else ()),
            *self._options_that_the_candidate_tests(),
            *derive.below_epsilons(capture, domain, base),
            *equal_tensors.separate_data(capture, base),
            *domain.unread,
            *domain.shapes,
            *derive.other_gradients(capture, base, self._site.kind == "autograd"),
            *self._other_sizes(),
            *derive.other_layouts(capture, domain, base, has_backward=self.is_trained),
            *derive.other_dtypes(capture, domain, base),
            *self._in_half_precision(),
        ]
        return _distinct(probes)

    def _options_that_the_candidate_tests(self) -> Iterator[Probe]:
        """The values that only the candidate's code compares an option with, as it does before a shortcut."""
        for name, current in self._capture.options.items():
            for value in self._additions.compared_with(key_of(name)) if name in self.domain.options else ():
                if isinstance(current, int | float) and not isinstance(current, bool):
                    yield self.base.changed(arguments={name: float(value) if isinstance(current, float) else value})

    @functools.cached_property
    def _block_sizes(self) -> list[int]:
        launches = self._case.candidate_version.launches(self._site, self._case.profile.device)[self._capture.id]
        found = blocks(launches) or blocks(self._capture.launches)
        # A length may have a name in capitals too.
        lengths = {size for tensor in self._capture.tensors for size in tensor.shape[:-1] if size > _LONG}
        widths = {tensor.shape[-1] for tensor in self._capture.tensors if tensor.shape}
        return [size for size in found if size not in lengths - widths]

    def _other_sizes(self) -> Iterator[Probe]:
        dimensions, new_blocks = self.domain.dimensions, set(self._block_sizes) - set(blocks(self._capture.launches))
        constants = sorted(new_blocks | {threshold.number for threshold in self._additions.thresholds})
        first = self._capture.tensors[0].shape
        # Values that are not centred on zero show padding that enters a mean.
        base = shifted if self._is_sound(shifted := self.base.changed(values="shifted")) else self.base
        for dimension in dimensions:
            block_sizes = self._block_sizes if not new_blocks else sorted({*new_blocks, *self._block_sizes[-1:]})
            # A batch may be empty. A set of experts or heads never is.
            counts_rows = dimension.size in {*first[:1], max(first[:-1], default=0)}
            for probe in derive.other_sizes(dimension, base, block_sizes, counts_rows):
                yield from itertools.islice(
                    filter(self._is_affordable, with_others_cut(probe, dimension, dimensions)), 1
                )
        # A size that is the key of a changed entry of a table is likely to select that entry.
        for size, dimension in itertools.product(scope.changed_sizes(self._case)[:_MAX_TABLE_KEYS], dimensions):
            cuts = with_others_cut(dimension.resized(self.base, size), dimension, dimensions)
            yield from itertools.islice(filter(self._is_affordable, cuts), 1)
        yield from filter(self._is_affordable, derive.other_ratios(dimensions, self.base, constants))

    def _in_half_precision(self) -> Iterator[Probe]:
        """The inputs on which it shows that a step was rounded to 16 bits too early."""
        half = self.domain.dtypes.get("float16")
        if half or Sizes(self._capture).has_halves:
            base = self.base.changed(dtypes=half.dtypes if half else {})
            yield from self._long_sums(base)
            yield from derive.confident_predictions(self.domain, base)

    def _long_sums(self, half: Probe) -> Iterator[Probe]:
        """Each dimension much longer. A sum that is kept in half precision then falls behind."""
        capture, dimensions = self._capture, self.domain.dimensions
        repeats = {index: "repeated" for index, tensor in enumerate(capture.domains) if tensor.may_repeat}
        base = half.changed(values="shifted", patterns=repeats)
        # With fewer places to name, indices that must differ within a row would no longer fit.
        counted = {size for index in repeats for size in capture.domains[index].bound}
        may_be_cut = [dimension for dimension in dimensions if dimension.size not in counted]
        for dimension in dimensions:
            if (size := dimension.size_in(base)) >= _LONG:
                # Its sums are long in every probe, except those over the repeats of an index.
                yield from [base.changed(values="lopsided")] if repeats else []
                continue
            longer = (dimension.resized(base, size * factor) for factor in (16, 8, 4))
            cuts = (cut for probe in longer for cut in with_others_cut(probe, dimension, may_be_cut))
            options = itertools.chain(derive.many_repeats(capture, base, dimension, may_be_cut), cuts)
            if probe := next((option for option in options if self._is_affordable(option, 2)), None):
                yield from (probe, probe.changed(values="lopsided"))

    def _is_affordable(self, probe: Probe, times: int = 1) -> bool:
        if probe_bytes(self._capture, probe) > self._max_bytes:
            return False
        if self._case.profile.device.can_time:
            return True
        sketches = self._case.workers.dry_runs(self._site, [self.base, probe])
        usual, programs = (sum(launch.programs for launch in sketch.launches) for sketch in sketches)
        return programs <= times * max(_CHEAP_PROGRAMS, 2 * usual)

    def around_thresholds(self) -> list[Probe]:
        """Probes on both sides of the new tests of a size or of the GPU's generation."""
        thresholds = self._additions.thresholds_of(
            self._site, set(self._block_sizes) - set(blocks(self._capture.launches))
        )
        sizes = boundary_inputs.probes(
            self._case, self._additions, thresholds, self._site, self.base, self.domain.dimensions
        )
        return [*sizes, *(self.base.changed(generation=number) for number in self._additions.other_generations)]

    def each_autotune_config(self) -> list[Probe]:
        """Probes that force each autotune configuration, since the others run only the one that is chosen."""
        case, site, base = self._case, self._site, self._on_path
        configs = case.candidate_version.compiler.compile([(call_of(site, base), None)])[0].autotune_configs
        if configs < 2:
            return []
        # The newest configuration is usually the last.
        numbers = range(configs)[-_MAX_AUTOTUNE_CONFIGS:]
        if numbers[0]:
            case.candidate.unchecked.append(f"the first {numbers[0]} autotune configurations of `{site.root.name}`")
        odd = case.workers.well_defined(site, ragged(self._capture, base))
        wanted = self._bases.path(base)
        shape = next((probe for probe in odd if wanted <= self._bases.path(probe)), base)
        return [shape.changed(autotune_config=number) for number in numbers]

    def _combinations(self, counted: list[Probe], count: int) -> list[Probe]:
        series = itertools.islice(combinations(self.base, self._singles(counted)), count)
        return [probe for probe in _distinct(series) if self._is_affordable(probe)]

    def combined(self, counted: list[Probe]) -> list[Probe]:
        """Combinations of the changes in the probes that counted."""
        random = self._combinations(counted, _COMBINATIONS[self._case.profile.device.can_time])
        empty = itertools.islice(pairs(self.base, self._singles(counted)), _MAX_PAIRS)
        return _distinct([*self._on_awkward_sizes(counted), *empty, *random])

    def _on_awkward_sizes(self, counted: list[Probe]) -> Iterator[Probe]:
        """Each option and each pattern of integers again, with as many sizes as possible larger and ragged at once."""
        # The least that is larger and is no multiple of a block, and failing that the most that is smaller.
        awkward = self._all_resized(counted, 8, prefers_larger=True)
        yield from with_each_option(self.base, awkward, self._singles(counted))
        # A count of elements is odd only if every size is.
        if any(dimension.size_in(awkward) // dimension.step % 2 == 0 for dimension in self.domain.dimensions):
            yield self._all_resized(counted, 2, prefers_larger=False)

    def _all_resized(self, counted: list[Probe], factor: int, prefers_larger: bool) -> Probe:
        """The base with each dimension at the nearest size that has counted and is no multiple of the factor."""
        resized, dimensions = self.base, self.domain.dimensions
        for number, dimension in enumerate(dimensions):
            # Two dimensions that add up to one axis would each set that axis.
            if not dimension.is_set_apart and any(map(dimension.overlaps, dimensions[:number])):
                continue
            size = dimension.size_in(self.base)
            sizes = {dimension.size_in(probe) for probe in counted if probe.capture == self._capture.id}
            ragged_sizes = [new for new in sizes if new // dimension.step % factor and new > 1]
            ragged_sizes.sort(key=lambda new: ((new > size) != prefers_larger, abs(new - size)))
            options = (dimension.resized(resized, new) for new in ragged_sizes[:_MAX_AWKWARD_TRIES])
            resized = next(
                (probe for probe in options if self._is_affordable(probe) and self._is_taken(probe)), resized
            )
        return resized

    def _is_taken(self, probe: Probe) -> bool:
        """Whether the baseline takes the probe. On a GPU a run would need compiling, so only the host code is asked."""
        if self._case.profile.device.can_time:
            return not self._case.workers.dry_runs(self._site, [probe])[0].fault
        return self._is_sound(probe)

    def _singles(self, counted: list[Probe]) -> list[Probe]:
        return [probe for probe in counted if probe.capture == self._capture.id and self.judges_precision(probe)]

    def reaching(self, counted: list[Probe], unreached: set[int]) -> list[Probe]:
        """Further combinations, picked by dry runs to reach the branches with those numbers."""
        tried = [*pairs(self.base, self._singles(counted)), *self._combinations(counted, _COMBINATIONS_TO_SEARCH)]
        chosen: list[Probe] = []
        # A call that ends its worker takes the rest of its request with it, so each request is short.
        for start in range(0, len(tried), _MAX_PAIRS):
            batch = tried[start : start + _MAX_PAIRS] if unreached and len(chosen) < _MAX_PAIRS else []
            with contextlib.suppress(SandboxError):
                calls = [call_of(self._site, probe) for probe in batch]
                sketches = self._case.candidate_version.compiler.sketch(calls, self._additions.stretches, is_brief=True)
                for probe, sketch in zip(batch, sketches, strict=True):
                    if sketch.reached & unreached and probe not in counted:
                        chosen.append(probe)
                        unreached = unreached - sketch.reached if self._is_sound(probe) else unreached
        return chosen

    def _is_sound(self, probe: Probe) -> bool:
        return self._case.workers.expectations(self._site, [probe])[0].is_sound


def _distinct(probes: Iterable[Probe]) -> list[Probe]:
    return list({probe.model_dump_json(): probe for probe in probes}.values())
