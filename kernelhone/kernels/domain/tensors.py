"""Infers each tensor's domain from its captured values, and from what the kernels do with its integers."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from kernelhone.domain import SEGMENTS, FloatKind, IntegerKind, TensorDomain
from kernelhone.evidence import Capture, Probe, Site, TensorSpec
from kernelhone.kernels.domain.source import SourceEvidence
from kernelhone.kernels.ir.integer_uses import IntegerUse, integer_uses
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.sandbox.protocol import CompiledLaunch, ObservedTensor

# Values and uses cannot always tell these apart, so a name that says which it is counts too.
NAMED_OFFSETS = re.compile(r"cu_|cum|offs|indptr|start|bound", re.IGNORECASE)
NAMED_LENGTHS = re.compile(r"len|count|size|num_", re.IGNORECASE)
NAMED_INDICES = re.compile(r"idx|ind(ex|ices)|ids?\b|slot|table|map|order|target|label|pos", re.IGNORECASE)
_NAMED_COUNT = re.compile(r"(\b|_)(n|num|total)_|vocab|experts|classes|bins|\bE$", re.IGNORECASE)
_NAMED_POSITIVE = re.compile(
    r"scal|weight|prob|var|std|rms|norm|temp|freq|count|mass|sum|max|step|decay|gate|rate|delta|alpha|beta|gamma|denom"
    r"|\b\w{1,2}$",
    re.IGNORECASE,
)
_NAMED_SIGNED = re.compile(r"bias|logit|score|shift|resid|reward|advant", re.IGNORECASE)
_WIDE_INTEGERS = ("int16", "int32", "int64")
# Among fewer values than this, one sign or one order may be chance.
_MIN_EVIDENCE = 8


def observe(site: Site, workers: WorkerPool) -> None:
    """Fills in the domains and the options of each of the site's captures."""
    baseline = workers.baseline
    for capture in site.captures:
        call = call_of(site, Probe(capture=capture.id))
        observed = baseline.runner.observed_inputs(call)
        has_integers = not all(tensor.is_float for tensor in capture.tensors)
        launches = baseline.compiler.compile([(call, None)], describe=True)[0].launches if has_integers else []
        capture.options, capture.scalars = observed.options, observed.scalars
        capture.members, capture.undescribed = observed.members, observed.undescribed
        uses = _uses_by_input(capture, launches)
        changes_inputs = has_integers and workers.expectations(site, [call.probe])[0].changes_inputs
        if changes_inputs:
            # The host may write where the kernels read.
            for use in (use for use in uses.values() if use.addresses == {"load"}):
                use.addresses.add("store")
        capture.domains = infer(capture, observed.tensors, uses)
        if changes_inputs:
            _find_overlaps(capture, launches)
        _free_chance_signs(site, capture, workers)


def _find_overlaps(capture: Capture, launches: list[CompiledLaunch]) -> None:
    """Marks vectors of indices that the baseline uses one after the other. Within one launch, an overlap is a race."""
    vectors = [
        index
        for index, (tensor, domain) in enumerate(zip(capture.tensors, capture.domains, strict=True))
        if domain.kind in ("indices", "permutation") and len(tensor.shape) == 1
    ]
    for first, second in itertools.combinations(vectors, 2):
        are_used_together = any({first, second} <= {*launch.inputs.values()} for launch in launches)
        if capture.tensors[first].shape == capture.tensors[second].shape and not are_used_together:
            capture.domains[first].may_overlap.append(second)


def _free_chance_signs(site: Site, capture: Capture, workers: WorkerPool) -> None:
    """Activations are positive only by chance, as those of `torch.rand` are, if the baseline is sound on either sign.

    Then so may be the other tensors of their kind.
    """
    floats = [domain for domain, tensor in zip(capture.domains, capture.tensors, strict=True) if tensor.is_float]
    if not floats or (kind := floats[0].kind) not in ("positive", "unit"):
        return
    largest = max(tensor.elements for tensor in capture.tensors)
    for domain, tensor in zip(capture.domains, capture.tensors, strict=True):
        if domain.kind == kind and (tensor.elements == largest or (kind == "unit" and floats[0].kind == "any")):
            domain.kind = "any"
            if not workers.expectations(site, [Probe(capture=capture.id, values="fresh")])[0].is_sound:
                domain.kind = kind


def widen(
    capture: Capture, base: Probe, source: SourceEvidence, is_sound: Callable[[Probe], bool], stated: Collection[str]
) -> None:
    """Adds what the source suggests for each tensor that the user has not `stated`, if the baseline is sound on it."""
    for index, domain in (entry for entry in enumerate(capture.domains) if entry[1].name not in stated):
        if domain.kind == "indices":
            end = math.prod(domain.bound) if domain.bound else None
            for value in sorted(source.special_indices(domain.name, capture.options, end) - {*domain.special}):
                if is_sound(base.changed(patterns={index: value})):
                    domain.special.append(value)
        elif _may_take_either_sign(domain) and not source.is_said_to_be_positive(domain.name):
            kind, domain.kind = domain.kind, "any"
            if not is_sound(base.changed(values="negative")):
                domain.kind = kind


def changed_together(capture: Capture, index: int) -> list[int]:
    """Lengths of one shape may have an order, as a prompt's and a whole sequence's do. A change to all keeps it."""
    shapes = {
        number: tensor.shape
        for number, (tensor, domain) in enumerate(zip(capture.tensors, capture.domains, strict=True))
        if domain.kind == "lengths"
    }
    return [number for number, shape in shapes.items() if shape == shapes.get(index)] or [index]


def _may_take_either_sign(domain: TensorDomain) -> bool:
    if domain.kind == "positive":
        return not _NAMED_POSITIVE.search(domain.name)
    return domain.kind in ("unit", "negative") and bool(_NAMED_SIGNED.search(domain.name))


def _uses_by_input(capture: Capture, launches: list[CompiledLaunch]) -> dict[int, IntegerUse]:
    found = defaultdict[int, IntegerUse](IntegerUse)
    passed = {index for launch in launches for index in launch.inputs.values()}
    for launch in launches:
        for name, use in integer_uses(launch.artifact.ttir, launch).items() if launch.artifact else ():
            # The host may have converted or copied an input, which keeps its number of elements.
            alike = [
                index
                for index, tensor in enumerate(capture.tensors)
                if index not in passed and not tensor.is_float and tensor.elements == launch.tensors[name].elements
            ]
            for index in [launch.inputs[name]] if name in launch.inputs else alike:
                found[index].add(use)
    return dict(found)


def infer(capture: Capture, observed: list[ObservedTensor], uses: dict[int, IntegerUse]) -> list[TensorDomain]:
    domains, specs = [], capture.tensors
    # An argument such as `num_experts` bounds indices just as an axis does.
    counts = [value for name, value in capture.options.items() if type(value) is int and _NAMED_COUNT.search(name)]
    stated = [TensorSpec(shape=[count], strides=[1], dtype="float32", item_bytes=4) for count in counts if count > 1]
    starting_at_zero = {
        index
        for index, seen in enumerate(observed)
        if seen.rows and seen.is_sorted and seen.lowest == 0 and NAMED_OFFSETS.search(seen.name)
    }
    for index, (spec, seen) in enumerate(zip(specs, observed, strict=True)):
        domain = TensorDomain(name=seen.name, aliases=seen.aliases, requires_grad=seen.requires_grad)
        if spec.is_float:
            domain.kind = _float_kind(spec, seen)
        elif seen.rows:
            # Two vectors of offsets have the same extra entry, so neither shows a size that the other must fit.
            alike = {
                number for number in starting_at_zero if index in starting_at_zero and specs[number].shape == spec.shape
            }
            others = [other for number, other in enumerate(specs) if number not in {index, *alike}]
            _describe_integers(domain, spec, seen, uses.get(index), others + stated)
            domain.equals = [number for number, other in enumerate(observed[:index]) if other.rows == seen.rows]
        domains.append(domain)
    _find_starts(domains, observed)
    _find_targets(domains, specs)
    return domains


def _find_targets(domains: list[TensorDomain], specs: list[TensorSpec]) -> None:
    """Marks the float tensors that have one index for each row: of a column, or of a row of a weight as wide."""
    matrices = [index for index, spec in enumerate(specs) if spec.is_float and len(spec.shape) > 1]
    vectors = [index for index, domain in enumerate(domains) if domain.kind == "indices" and len(domain.bound) == 1]
    for index, targets in itertools.product(matrices, reversed(vectors)):
        (*leading, width), (classes,), shape = specs[index].shape, domains[targets].bound, specs[targets].shape
        # A sequence's last position has logits and no target.
        if math.prod(leading) != specs[targets].elements and shape != [*leading[:-1], leading[-1] - 1]:
            continue
        heads = (
            other for other in matrices if other != index and sorted(specs[other].shape) == sorted([classes, width])
        )
        head = None if width == classes else next(heads, None)
        if width == classes or head is not None:
            domains[index].targets, domains[index].head = targets, head


def _float_kind(spec: TensorSpec, seen: ObservedTensor) -> FloatKind:
    if seen.lowest == seen.highest and spec.elements > 1:
        # A weight of ones or a buffer of zeros says nothing about the values that it may come to hold.
        return "any"
    if seen.normalised:
        return seen.normalised
    if seen.highest <= 0 and seen.lowest < 0 and spec.elements >= _MIN_EVIDENCE // 2:
        return "negative"
    if seen.is_sorted and spec.shape and spec.shape[-1] >= _MIN_EVIDENCE and seen.lowest < 0:
        return "sorted"
    if seen.lowest >= 0 and seen.highest > 0:
        return "unit" if 0.5 < seen.highest <= 1 and spec.elements >= _MIN_EVIDENCE // 2 else "positive"
    return "any"


def _integer_kind(spec: TensorSpec, seen: ObservedTensor, use: IntegerUse | None, sizes: set[int]) -> IntegerKind:
    is_binary = seen.lowest >= 0 and seen.highest <= 1
    is_named = {pattern: bool(pattern.search(seen.name)) for pattern in (NAMED_OFFSETS, NAMED_LENGTHS, NAMED_INDICES)}
    only_tested = use is None or (use.is_compared and not (use.addresses or use.limits))
    if spec.dtype == "bool" or (is_binary and only_tested and not any(is_named.values())):
        return "flags"
    may_steer_the_host = is_named[NAMED_OFFSETS] or is_named[NAMED_INDICES]
    if (use and use.is_data and not may_steer_the_host) or (spec.dtype not in _WIDE_INTEGERS and only_tested):
        return "data"
    values, is_vector = seen.rows[0], len(spec.shape) == 1 and seen.lowest >= 0
    if is_vector and seen.is_sorted and len(values) > 1:
        has_an_extra_entry = len(values) not in sizes and (values[-1] in sizes or len(values) - 1 in sizes)
        fills_a_size = is_named[NAMED_OFFSETS] and values[-1] in sizes and values[-1] > len(values)
        if values[0] == 0 and (has_an_extra_entry or fills_a_size):
            return "offsets"
        if fills_a_size:
            return "ends"
    is_a_limit = is_named[NAMED_LENGTHS] or bool(use and use.limits and not is_named[NAMED_INDICES])
    # Where no kernel takes it, the host may have turned it into offsets.
    may_be_counts = is_a_limit or (use is None and not is_named[NAMED_INDICES])
    # Ones add up to their own number, whatever they stand for.
    if may_be_counts and is_vector and len(values) > 1 and sum(values) in sizes and set(values) != {1}:
        return "counts"
    if is_a_limit:
        return "lengths"
    everything = sorted(itertools.chain(*seen.rows))
    return "permutation" if spec.elements > 2 and everything == list(range(spec.elements)) else "indices"


def _describe_integers(
    domain: TensorDomain, spec: TensorSpec, seen: ObservedTensor, use: IntegerUse | None, others: list[TensorSpec]
) -> None:
    sizes = {size for other in others for size in other.shape}
    kind = _integer_kind(spec, seen, use, sizes)
    # Indices that count up from zero may be the first places of something larger.
    has_own_size = any(other.is_float and spec.elements in other.shape for other in others)
    domain.kind = kind = "indices" if kind == "permutation" and seen.is_sorted and not has_own_size else kind
    values = [value for row in seen.rows for value in row]
    if kind in SEGMENTS:
        lengths = values if kind == "counts" else [high - low for low, high in itertools.pairwise([0, *values])]
        domain.bound, domain.longest = [sum(lengths)] if sum(lengths) in sizes else [], max(lengths)
    use = use or IntegerUse()
    domain.is_widened = kind == "data" and use.is_data and use.is_widened
    if kind not in ("indices", "permutation", "lengths"):
        return
    special = {value for value in values if value < 0} | use.equals | ({-1} if use.may_be_negative else set())
    if kind != "lengths":
        special |= {ceiling for ceiling in use.ceilings if ceiling >= seen.highest}
    domain.special = sorted(special if kind != "lengths" else (value for value in special if value < 0))
    ordinary = [[value for value in row if value not in domain.special] for row in seen.rows]
    highest = max((value for row in ordinary for value in row), default=0)
    if kind == "lengths":
        domain.bound, domain.longest = _bound(highest, others, of_rows=False), highest or None
        return
    # Another vector of as many indices is a companion, and not what these count.
    counted = [other for other in others if other.is_float or other.shape != spec.shape] if seen.is_sorted else others
    domain.bound = _bound(highest + 1, [*others, spec] if kind == "permutation" else counted, of_rows=True)
    flat = [value for row in ordinary for value in row]
    if len(set(flat)) == len(flat):
        domain.distinct = "everywhere"
    elif len(spec.shape) > 1 and spec.shape[-1] > 1 and all(len(set(row)) == len(row) for row in ordinary):
        domain.distinct = "rows"
    domain.is_sorted = seen.is_sorted and len(seen.rows[0]) >= _MIN_EVIDENCE // 2
    is_order_free = "atomic" in use.addresses or (not use.is_data and "store" not in use.addresses)
    domain.may_repeat = domain.distinct != "everywhere" or (kind == "indices" and is_order_free)


def _bound(least: int, tensors: list[TensorSpec], of_rows: bool) -> list[int]:
    """The sizes with the smallest product of at least `least`. They are one axis, or two that may be used as one.

    Indices may count the rows of two leading axes, and lengths may fill a row of a table whose entries are pages.
    """
    options = [[size] for tensor in tensors for size in tensor.shape]
    if of_rows:
        options += [tensor.shape[:2] for tensor in tensors if len(tensor.shape) > 2 or not tensor.is_float]
    else:
        widths = [tensor.shape[1] for tensor in tensors if len(tensor.shape) == 2 and not tensor.is_float]
        paged = [size for tensor in tensors if len(tensor.shape) > 2 for size in tensor.shape[1:-1]]
        options = [[width, size] for width in widths for size in paged] + options
    # Between equal products, an axis that comes first is the likelier.
    return min((sizes for sizes in options if sizes and math.prod(sizes) >= least), key=math.prod, default=[])


def _find_starts(domains: list[TensorDomain], observed: list[ObservedTensor]) -> None:
    """Marks each vector that holds the starts of another's counts, so that the two are changed together."""
    for counts, seen in zip(domains, observed, strict=True):
        starts = [0, *itertools.accumulate(seen.rows[0])][:-1] if counts.kind == "counts" else None
        for domain in (domain for domain, other in zip(domains, observed, strict=True) if other.rows == [starts]):
            domain.kind, domain.bound, domain.longest, domain.special = "starts", counts.bound, counts.longest, []
