"""Derives the probes that cover a call's domain, one change at a time."""

import itertools
import math
from collections.abc import Iterator

from kernelhone.domain import SEGMENTS, Pattern, TensorDomain
from kernelhone.evidence import INCOMING_GRADIENTS, Capture, Probe
from kernelhone.kernels.domain.dimensions import Dimension, with_others_cut
from kernelhone.kernels.domain.inference import Domain, float_tensors
from kernelhone.kernels.domain.tensors import changed_together
from kernelhone.kernels.measure.input_generation import MAX_WIDTH

_MAX_TENSORS = 3
_MAX_STRIDED_TENSORS = 8
_MAX_TRAINABLE_TENSORS = 4
_MAX_PREDICTING_TENSORS = 2
_MAX_BLOCKS = 2
_MAX_ROW_BLOCK = 256
_MAX_RATIO = 64
_MAX_PAIRS = 4
_DRAWS_OF_TIES = 4
_MAX_EPSILON, _RAISED_EPSILON = 1e-3, 0.125
# A sum in fp16 must drop dozens of terms before the loss stands out from the rounding of its result.
_ROWS_OF_REPEATS = (128, 64)
_PATTERNS: dict[str, list[Pattern]] = {
    "flags": ["flipped", "all", "none", "shuffled"],
    "indices": ["shuffled", "edges"],
    "permutation": ["shuffled"],
    "lengths": ["shorter", "empty", "uneven", "full"],
}
_REFILLS = {"segments": "full", "lengths": "full", "flags": "flipped", "indices": "shuffled", "permutation": "shuffled"}


def other_values(capture: Capture, domain: Domain, base: Probe) -> Iterator[Probe]:
    floats = float_tensors(capture)
    free = [index for index in floats if capture.domains[index].kind == "any"]
    yield from (base.changed(values=values) for values in ("shifted", "negative", "sparse"))
    # A tie matters only if it is between the values that get chosen, which takes some luck.
    yield from (base.changed(values="sparse", seed=seed) for seed in range(1, _DRAWS_OF_TIES))
    if any(tensor.kind == "data" for tensor in capture.domains):
        yield from (base.changed(values=values) for values in ("distant", "far negative"))
    for rank, index in enumerate(floats[: 2 * _MAX_TENSORS]):
        extremes = ("large", "tiny", "distant") if rank < 2 else ("large",)
        yield from (base.changed(values=values, only=index) for values in extremes)
    yield from (base.changed(values="far negative", only=index) for index in free[: _MAX_TENSORS + 1])
    yield from (base.changed(values="huge", only=index) for index in free[:2])
    yield from (
        base.changed(values=values, only=index) for index in domain.maskable for values in ("masked", "infinite")
    )
    yield from (base.changed(values="nan", only=index) for index in domain.takes_nan)
    # The smallest are the likeliest to be weights.
    for index in dict.fromkeys(floats[:1] + floats[-_MAX_TENSORS:]):
        yield base.changed(stale=index, seed=index + 1)


def below_epsilons(capture: Capture, domain: Domain, base: Probe) -> Iterator[Probe]:
    """Tiny values with each epsilon raised, so that they lie below a floor that the workload never comes near."""
    for name, index in itertools.product(domain.options, float_tensors(capture)[:1]):
        if type(value := capture.options.get(name)) is float and 0 < value <= _MAX_EPSILON:
            yield base.changed(values="tiny", only=index, arguments={name: _RAISED_EPSILON})


def _prime_above(number: int) -> int:
    return next(
        n for n in itertools.count(max(2, number + 1)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
    )


def other_sizes(dimension: Dimension, base: Probe, block_sizes: list[int], counts_rows: bool) -> Iterator[Probe]:
    """Sizes of one dimension: tiny, odd, prime, other powers of two, and around the blocks that may tile it."""
    size = dimension.size_in(base)
    sizes = [size - 1, size * 3 // 4, size // 2, 1, size * 2, _prime_above(size * 2 + 2)]
    if dimension.is_innermost:
        sizes[0], sizes[-1] = size - 3, size * 2 + 16
        sizes.append(_prime_above(size * 5 // 8))
    elif counts_rows and not dimension.is_set_apart:
        sizes.append(0)
    blocks = [block for block in block_sizes if block <= (MAX_WIDTH if dimension.is_innermost else _MAX_ROW_BLOCK)]
    sizes += [block + step for block in blocks[-_MAX_BLOCKS:] for step in ((-1, 0, 1) if size > 8 else (1,))]
    # Some faults need a third block, or a second that is not the last.
    sizes += [2 * block + 3 for block in blocks[-1:] if size <= 2 * block <= _MAX_ROW_BLOCK and size > 8]
    sizes = [new for new in dict.fromkeys(sizes) if new != size and (new > 0 or not dimension.is_innermost)]
    yield from (dimension.resized(base, new) for new in sizes if not dimension.is_innermost or new <= MAX_WIDTH)
    if dimension.is_innermost and size > 3:
        # What fills a tile's padding may show only beside values of another sign or scale.
        narrower = dimension.resized(base, size * 3 // 4)
        yield from (narrower.changed(values=values) for values in ("negative", "tiny", "large"))


def other_ratios(dimensions: list[Dimension], base: Probe, constants: list[int]) -> Iterator[Probe]:
    """Where one size is a multiple of another, as query heads are of key heads: other multiples, and other parts."""
    pairs = [
        (larger, smaller)
        for larger, smaller in itertools.permutations(dimensions, 2)
        if larger.size_in(base) % smaller.size_in(base) == 0 and larger.is_innermost == smaller.is_innermost
        if not larger.overlaps(smaller)
    ]
    # Axes in the same position of two tensors are the likeliest to be related.
    pairs.sort(key=lambda pair: pair[0].positions.isdisjoint(pair[1].positions))
    for larger, smaller in pairs[:_MAX_PAIRS]:
        part = max(2, smaller.size_in(base))
        for ratio in dict.fromkeys([1, 3, *(constant + 1 for constant in constants if constant <= _MAX_RATIO)]):
            yield larger.resized(smaller.resized(base, part), part * ratio)
        yield larger.resized(smaller.resized(base, 3), 3 * larger.size_in(base) // smaller.size_in(base))


def _patterns_of(tensor: TensorDomain) -> list[Pattern]:
    patterns = [*tensor.special, *_PATTERNS.get(tensor.kind, [])]
    if tensor.special:
        patterns += ["mostly special", "all special"]
    if tensor.may_repeat:
        patterns.append("repeated")
    if tensor.is_widened:
        patterns.append("large")
    return patterns


def other_integers(capture: Capture, domain: Domain, base: Probe) -> Iterator[Probe]:
    domains = dict(enumerate(capture.domains))
    for index, tensor in domains.items():
        alike = changed_together(capture, index)
        if index == alike[0]:
            yield from (base.changed(patterns=dict.fromkeys(alike, pattern)) for pattern in _patterns_of(tensor))
    # Tensors that divide a size into segments must agree with each other.
    segments = [index for index, tensor in domains.items() if tensor.kind in SEGMENTS]
    is_bounded = all(domains[index].bound for index in segments)
    names = ["empty", "uneven", "full"] if is_bounded else ["empty"]
    if domain.may_end_early or not is_bounded:
        names.append("shorter")
    for name in names if segments else []:
        yield base.changed(patterns=dict.fromkeys(segments, name))
    # A caller may refill the same buffer for the next batch, which outdates anything remembered about it.
    others = [changed_together(capture, index) for index in domains if index not in segments]
    for indices in filter(None, [segments, *others]):
        if pattern := _REFILLS.get("segments" if indices is segments else domains[indices[0]].kind):
            yield base.changed(patterns=dict.fromkeys(indices, pattern), stale=indices[0])
    has_table = any(len(capture.tensors[index].shape) == 2 for index in _indices(capture))
    # An argument that states the longest length may also size a buffer. One that is an axis is a page's size, say.
    axes = {size for tensor in capture.tensors for size in tensor.shape}
    stated = [value for value in capture.options.values() if type(value) is int and value not in axes]
    for index in (index for index, tensor in domains.items() if tensor.kind == "lengths" and has_table):
        if not any(value > (domains[index].longest or 0) for value in stated):
            yield base.changed(patterns=dict.fromkeys(changed_together(capture, index), "longer"))


def fewer_segments(capture: Capture, domain: Domain, base: Probe) -> Iterator[Probe]:
    """Every other segment empty, and the size that they divide cut to match, so that none of the others grows."""
    segments = {index: tensor for index, tensor in enumerate(capture.domains) if tensor.kind in SEGMENTS}
    totals = [
        dimension for dimension in domain.dimensions if any([dimension.size] == t.bound for t in segments.values())
    ]
    for dimension in totals[:_MAX_TENSORS]:
        cut = dimension.resized(base, max(1, dimension.size_in(base) // 2))
        yield cut.changed(patterns=dict.fromkeys(segments, "empty"))


def overlapping_indices(capture: Capture, domain: Domain, base: Probe, block_sizes: list[int]) -> Iterator[Probe]:
    """Each target of a move is the source of the next move, or of the one before, within a block and across blocks."""
    pairs = [(index, other) for index, tensor in enumerate(capture.domains) for other in tensor.may_overlap]
    for pair in pairs[:_MAX_PAIRS]:
        count = capture.tensors[pair[0]].shape[0]
        moves = next((dimension for dimension in domain.dimensions if dimension.size == count), None)
        longer = [block + 3 for block in block_sizes if block <= _MAX_ROW_BLOCK]
        for probe in [base, *(moves.resized(base, size) for size in longer if moves)]:
            places = max(math.prod(probe.sizes.get(size, size) for size in capture.domains[i].bound) for i in pair)
            if probe.sizes.get(count, count) + 2 <= places:
                for first, second in (pair, pair[::-1]):
                    yield probe.changed(patterns={first: "counting from 1", second: "counting from 2"})


def opposed_values(capture: Capture, base: Probe) -> Iterator[Probe]:
    """One tensor far below zero and the others far above it, so that every product of the two is hugely negative."""
    free = [index for index in float_tensors(capture) if capture.domains[index].kind == "any"]
    yield from (base.changed(values="opposed", only=index) for index in free[:_MAX_TENSORS])


def many_repeats(capture: Capture, base: Probe, rows: Dimension, may_be_cut: list[Dimension]) -> Iterator[Probe]:
    """If the dimension counts rows of indices that may repeat: ever cheaper calls with enough rows for a long sum.

    The indices within a row may have to differ. Then a row adds only one term to each sum, and might as well be short.
    """
    names = {member.name for member in rows.members}
    tensors = [tensor.name for tensor in capture.domains if tensor.may_repeat and f"{tensor.name}.shape[0]" in names]
    axes = tuple(f"{name}.shape[" for name in tensors)
    widths = [
        other
        for other in may_be_cut
        if not other.overlaps(rows) and any(member.name.startswith(axes) for member in other.members)
    ]
    for count in _ROWS_OF_REPEATS if tensors else ():
        *cuts, narrow = with_others_cut(rows.resized(base, count), rows, may_be_cut)
        yield from (*cuts, narrow)
        for width in widths:
            yield (narrow := width.resized(narrow, 1))


def confident_predictions(domain: Domain, base: Probe) -> Iterator[Probe]:
    """Logits that predict their targets, where `p - 1` cancels. Smoothing hides that, so such terms are turned off."""
    off = {
        name: 0.0
        for name, probes in domain.options.items()
        if any(type(value := probe.arguments.get(name)) is float and value == 0 for probe in probes)
    }
    for index in domain.predicting[:_MAX_PREDICTING_TENSORS]:
        confident = base.changed(values="confident", only=index)
        yield from (confident, confident.changed(arguments=off))


def _indices(capture: Capture) -> list[int]:
    return [index for index, tensor in enumerate(capture.domains) if tensor.kind in ("indices", "permutation")]


def other_layouts(capture: Capture, domain: Domain, base: Probe, has_backward: bool) -> Iterator[Probe]:
    """A baseline may honour the strides of one tensor and not of another, and a candidate may mix two tensors' up."""

    def layouts_for(rank: int) -> list[str]:
        return ["strided", "padded", "transposed", "permuted", "spaced"][: {0: 0, 1: 1, 2: 3}.get(rank, 5)]

    rank = max(len(tensor.shape) for tensor in capture.tensors)
    if (floats := float_tensors(capture)) and set(floats).isdisjoint(domain.contiguous):
        yield from (base.changed(layout=layout) for layout in ["offset", *layouts_for(rank)])
    free = [
        index for index, tensor in enumerate(capture.tensors) if tensor.elements > 1 and index not in domain.contiguous
    ]
    for index in free[:_MAX_STRIDED_TENSORS] if free != floats or len(floats) > 1 else ():
        yield from (
            base.changed(layout=layout, only=index) for layout in layouts_for(len(capture.tensors[index].shape))
        )
    expanded = [index for index in float_tensors(capture) if capture.tensors[index].is_expanded]
    yield from (base.changed(layout="dense", only=index) for index in expanded[:_MAX_STRIDED_TENSORS])
    if has_backward:
        yield from (base.changed(layout=layout) for layout in ("expanded", "dense"))
        yield from (base.changed(layout=layout, only=INCOMING_GRADIENTS) for layout in layouts_for(rank))


def other_gradients(capture: Capture, base: Probe, is_autograd: bool) -> Iterator[Probe]:
    """Each tensor frozen, each alone trained, none and all, and other ways to go backward."""
    trained = [index for index, tensor in enumerate(capture.domains) if tensor.requires_grad]
    if not (trained or is_autograd):
        return
    # Outside an autograd function, a result has a gradient only by the accident of which operations made it.
    possible = sorted(float_tensors(capture)) if is_autograd else trained
    subsets = [[], possible]
    for index in (trained or possible)[:_MAX_TRAINABLE_TENSORS]:
        subsets += [[index], [other for other in trained if other != index]]
    for subset in dict.fromkeys(map(tuple, subsets)):
        if list(subset) != trained:
            yield base.changed(trainable=list(subset))
    if trained:
        modes = ("twice", "after another call", "from every output", "into an earlier layer")
        yield from (base.changed(backward=mode) for mode in modes)


def other_dtypes(capture: Capture, domain: Domain, base: Probe) -> Iterator[Probe]:
    """Each other dtype, and in a narrow one the values that overflow or underflow it."""
    first = float_tensors(capture)[:1]
    for dtype, probe in domain.dtypes.items():
        yield (cast := base.changed(dtypes=probe.dtypes))
        if dtype == "float16" or dtype in domain.unstated_dtypes:
            extremes = ("large", "huge", "tiny") if dtype == "float16" else ("huge",)
            yield from (cast.changed(values=values, only=index) for values in extremes for index in first)
