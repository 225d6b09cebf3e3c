"""Finds the other values that a site's options may take, and tensors to pass where the workload passes None."""

import itertools
import math
import re
from collections.abc import Iterator

from kernelhone.domain import GivenTensor, Kind, Option
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.domain.source import SourceEvidence, key_of
from kernelhone.kernels.domain.tensors import NAMED_INDICES, NAMED_LENGTHS, NAMED_OFFSETS
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.sandbox.protocol import Expectation

_MAX_VALUES = 6
_MAX_SHAPES = 40
# A guess has at most this many elements more than the largest tensor, and this many if they are integers.
_MAX_EXTRA_ELEMENTS = 1 << 24
_MAX_INTEGERS = 1 << 18
_MAX_GUESSES = 3
# A float this large is a cap or a base, which may be far larger still.
_LEAST_CAP = 5
_NAMED_FLAGS = re.compile(r"mask|^(has|is)_|reset")
_NAMED_GATE = re.compile(r"^(g|g[kv]|g_\w+)$|log_|decay")
_NAMED_FLOAT = re.compile(r"scale|eps|prob|temp|cap|alpha|beta|smooth|limit|clip|thresh|^(top_|min_|dropout_)?p$")


def _sizes(capture: Capture) -> set[int]:
    return {size for tensor in capture.tensors for size in tensor.shape if size > 1}


def marked_by(capture: Capture, name: str) -> list[int]:
    """The tensors in which the option's value is a special one, as an `ignore_index` is among targets."""
    value = capture.options.get(name)
    return [index for index, tensor in enumerate(capture.domains) if type(value) is int and value in tensor.special]


def other_values(capture: Capture, name: str, source: SourceEvidence) -> list[Option]:
    """The values to try for an option that is not None. Those that the source names come first."""
    current = capture.options[name]
    named = capture.members.get(name) or source.values(name, current)
    kinds = (int, float) if type(current) is float else (type(current),)
    found = [float(value) if type(current) is float else value for value in named if type(value) in kinds]  # type: ignore[arg-type]
    if isinstance(current, bool):
        found = [not current]
    elif isinstance(current, int):
        found = [*found[:_MAX_VALUES], *_other_integers(current, _sizes(capture))]
    elif isinstance(current, float):
        found = [*found[: _MAX_VALUES // 2], *_other_floats(current)]
    # Zero is a value like any other here, though a careless test takes it for None.
    if type(current) is int and (source.may_be_none(name) or marked_by(capture, name)):
        found.insert(0, 0)
    if source.may_be_none(name):
        found.insert(0, None)
    return [value for value in dict.fromkeys(found) if value != current][: 2 * _MAX_VALUES]


def _other_floats(value: float) -> list[float]:
    """A probability stays one, and an exponent stays above one. An epsilon grows, and a cap shrinks, enough to show."""
    if value <= 1:
        return [value / 2 + 0.125, value / 2 if value >= 0.25 else 0.5]
    return [2.0, (value + 1) / 2, value * 4] if value >= _LEAST_CAP else [(value + 1) / 2]


def _other_integers(value: int, sizes: set[int]) -> list[int]:
    if value <= 0:
        return [1, 5, 19, 0] if value == -1 else [1, 5, 19]
    # The size of a group or of a block is seldom meant to be odd.
    is_a_block = value >= 8 and value & (value - 1) == 0 and any(size % value == 0 for size in sizes)
    return [value // 2, value * 3 // 4, value * 2] if is_a_block else [value + 1, 1, value * 2 + 1, value // 2 or 1]


def with_option(capture: Capture, base: Probe, name: str, value: Option) -> list[Probe]:
    """The probe with that option. If the option is the size of a group, other sizes may have to change with it.

    Either the number of groups changes, or the sizes that are made of groups do.
    """
    probe, current = base.changed(arguments={name: value}), capture.options.get(name)
    if type(current) is not int or type(value) is not int or current < 2 or value < 1:
        return [probe]
    now = {size: base.sizes.get(size, size) for size in sorted(_sizes(capture))}
    counts = [{size: -(-now[size] * current // value)} for size in now if size * current in now]
    wholes = [{size: now[size] // current * value} for size in now if size % current == 0 and now[size] >= current]
    together = [{size: new for change in wholes for size, new in change.items()}] if len(wholes) > 1 else []
    # A count that is too large only leaves some data unread, so the changed counts are tried first.
    return [probe.changed(sizes=change) for change in [*counts, {}, *wholes, *together]]


class Guesser:
    """Searches for what can be passed in place of None. The smallest tensor that the baseline runs soundly on fits."""

    def __init__(self, workers: WorkerPool, site: Site, base: Probe, source: SourceEvidence) -> None:
        self._workers, self._site, self._base, self._source = workers, site, base, source
        self._capture = site.capture(base.capture)
        self._result_shapes = workers.expectations(site, [Probe(capture=base.capture)])[0].result_shapes

    def guess(self, names: list[str]) -> dict[str, list[Probe]]:
        """For each option, a few probes of which at least one passes what is meant."""
        groups = {name: list(self._groups(name)) for name in names}
        likeliest = [self._taken(group)[:1] for found in groups.values() for group in found[:1]]
        self._workers.compile_for_baseline(self._site, list(itertools.chain(*likeliest)))
        found = {name: probes for name in names if (probes := self._sound(groups[name]))}
        # Two tensors, such as a mean and a variance, may have to be given together.
        for first, second in itertools.pairwise(name for name in names if name not in found):
            if probes := self._sound(
                [_in_pairs(group, second) for group in groups[first][:1] if group and group[0].given]
            ):
                found[first] = probes
        return found

    def _taken(self, probes: list[Probe]) -> list[Probe]:
        sketches = self._workers.dry_runs(self._site, probes[:_MAX_SHAPES])
        return [probe for probe, sketch in zip(probes, sketches, strict=False) if not sketch.fault]

    def _sound(self, groups: list[list[Probe]]) -> list[Probe]:
        def sound(probes: list[Probe]) -> Iterator[Probe]:
            for probe in probes:
                (result,) = self._workers.expectations(self._site, [probe], strictly=True)
                if result.is_sound and self._has_an_effect(probe, result):
                    yield probe
                elif result.is_sound:
                    # The argument is ignored here, so nothing shows what it is meant to be.
                    return
                elif result.does_not_compile:
                    # Then neither would another shape of this dtype.
                    return

        found: list[Probe] = []
        for group in groups:
            has_a_tensor = any(probe.given for probe in found)
            if group and not (group[0].given and has_a_tensor):
                group = self._taken(group)
                found += itertools.islice(sound(group), _MAX_GUESSES - 1)
                # The host may broadcast a tensor that is too small, so one like a result is kept too.
                like_results = [probe for probe in group if probe.given and probe.given[0].shape in self._result_shapes]
                found += itertools.islice(sound(like_results), 1) if found else ()
        return list({str(probe): probe for probe in found}.values())

    def _has_an_effect(self, probe: Probe, result: Expectation) -> bool:
        """Whether the guess changes the results or the launches. A string need not, since the source names it."""
        if any(isinstance(value, str) for value in probe.arguments.values()):
            return True
        (plain,) = self._workers.expectations(self._site, [self._base], strictly=True)
        before, after = self._workers.dry_runs(self._site, [self._base, probe])
        return result.result_sums != plain.result_sums or before.variants != after.variants

    def _groups(self, name: str) -> Iterator[list[Probe]]:
        """Probes for each type that the option may have, the likeliest type first."""
        annotation, key = self._source.annotation(name), key_of(name)
        named = [value for value in self._source.values(name, None) if value is not None]
        if "Tensor" in annotation or not (annotation or named):
            for kind, dtype in self._tensor_kinds(key):
                yield [self._base.changed(given=[tensor]) for tensor in self._tensors(name, kind, dtype)]
        if "Tensor" in annotation:
            return
        is_float = "float" in annotation or ("int" not in annotation and _NAMED_FLOAT.search(key))
        usual: list[Option] = [0.75] if is_float else [5, 19]
        if "dtype" in annotation + key:
            usual = ["torch.float32", "torch.float16"]
        elif re.search("bool|str", annotation):
            usual = [True] if "bool" in annotation else []
        # A number that the option is compared with, such as zero, may be where its range ends.
        values = [value for value in named if value] or usual
        yield [self._base.changed(arguments={name: value}) for value in values]

    def _tensor_kinds(self, key: str) -> list[tuple[Kind, str]]:
        tensors = sorted(self._capture.tensors, key=lambda tensor: -tensor.stored_bytes)
        floats = next((tensor.dtype for tensor in tensors if tensor.is_float and tensor.item_bytes > 1), "float32")
        named: list[tuple[re.Pattern[str], Kind, str]] = [
            (_NAMED_FLAGS, "flags", "bool"),
            (NAMED_OFFSETS, "offsets", "int32"),
            (NAMED_LENGTHS, "lengths", "int32"),
            (NAMED_INDICES, "indices", "int64"),
            (_NAMED_GATE, "negative", "float32"),
        ]
        kinds = [(kind, dtype) for pattern, kind, dtype in named if pattern.search(key)]
        sign: Kind = "positive" if re.search("scale|weight", key) else "any"
        usual: list[tuple[Kind, str]] = [(sign, floats), (sign, "float32"), ("indices", "int64")]
        return list(dict.fromkeys([*kinds, *usual]))

    def _tensors(self, name: str, kind: Kind, dtype: str) -> Iterator[GivenTensor]:
        shapes = [tensor.shape for tensor in self._capture.tensors if tensor.shape] + self._result_shapes
        sizes = sorted({size for shape in shapes for size in shape if size > 1})
        has_gradients = any(domain.requires_grad for domain in self._capture.domains)
        tensor = GivenTensor(name=name, kind=kind, shape=[], dtype=dtype, requires_grad=has_gradients and kind == "any")
        if kind == "offsets":
            # The segments fill a size, and may be as many as another.
            pairs = [(count, total) for total in sizes[::-1] for count in (*sizes, 3) if count < total]
            options = [([count + 1], [total]) for count, total in pairs]
        elif kind in ("lengths", "indices"):
            outer = sorted({size for shape in shapes for size in shape[:-1] if size > 1}) or sizes
            bounds = outer[::-1] if kind == "lengths" else None
            leading = [list(shape) for shape in dict.fromkeys(tuple(shape[:end]) for shape in shapes for end in (1, 2))]
            options = [(shape, [bound]) for shape in leading if shape for bound in bounds or [shape[0], *outer]]
            options.sort(key=lambda option: math.prod(option[0]))
        else:
            options = [(shape, []) for shape in (self._result_shapes if name.startswith("out") else _shapes(shapes))]
        # A name such as `key_mask` says which tensor it goes with.
        captured = zip(self._capture.domains, self._capture.tensors, strict=True)
        owners = [own.shape for domain, own in captured if key_of(name).startswith(f"{key_of(domain.name)}_")]
        options.sort(key=lambda option: kind == "flags" and not any(option[0] == shape[:-1] for shape in owners))
        largest = max(tensor.elements for tensor in self._capture.tensors)
        limit = _MAX_INTEGERS if kind in ("offsets", "lengths", "indices") else largest + _MAX_EXTRA_ELEMENTS
        for shape, bound in (option for option in options if math.prod(option[0]) <= limit):
            yield tensor.model_copy(update={"shape": shape, "bound": bound, "distinct": "everywhere"})


def _in_pairs(probes: list[Probe], name: str) -> list[Probe]:
    """The probes with a second, positive tensor like the one that they give."""
    like = {"name": name, "kind": "positive"}
    return [probe.changed(given=[probe.given[0].model_copy(update=like)]) for probe in probes]


def _shapes(known: list[list[int]]) -> list[list[int]]:
    """Shapes that are made from the known ones, the smallest first. A single element comes last."""
    lasts = {shape[-1] for shape in known if shape}
    found = [shape[start:stop] for shape in known for stop in range(len(shape) + 1) for start in range(stop)]
    without_an_axis = [shape[:axis] + shape[axis + 1 :] for shape in known for axis in range(len(shape))]
    # A state has a row of one width for each column of another, and a mask has one for each pair of positions.
    found += without_an_axis + [[*shape, last] for shape in without_an_axis for last in lasts if len(shape) > 1]
    found += [[*left[:-1], right[-2]] for left in known for right in known if len(left) == len(right) > 1]
    distinct = [list(shape) for shape in dict.fromkeys(map(tuple, found)) if math.prod(shape) > 1]
    return [*sorted(distinct, key=math.prod), [1]]
