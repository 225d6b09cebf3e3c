"""Finds the sizes for each of whose values a site compiles or tunes a kernel again."""

import itertools

from kernelhone.evidence import Probe, Site
from kernelhone.kernels.measure.input_generation import Sizes, fitted
from kernelhone.kernels.measure.worker_pool import Version, call_of

_LENGTHS = range(33, 49, 2)
_MAX_BYTES = 16 << 20
# A size varies if the workload gives it this many values.
MIN_VALUES = 3


def sizes_of(site: Site) -> list[int]:
    """The sizes of the site's heaviest call."""
    sizes = Sizes(site.captures[0])
    return list(dict.fromkeys(sizes.outer + sizes.inner))


def varies(site: Site, size: int) -> bool:
    """Whether three or more of the workload's own calls differ in that dimension."""
    tensors = site.captures[0].tensors
    number, axis = next(
        (number, tensor.shape.index(size)) for number, tensor in enumerate(tensors) if size in tensor.shape
    )
    ranks = [len(tensor.shape) for tensor in tensors]
    alike = [other for other in site.captures if [len(tensor.shape) for tensor in other.tensors] == ranks]
    return len({other.tensors[number].shape[axis] for other in alike}) >= MIN_VALUES


def variant_counts(version: Version, site: Site, size: int) -> list[int]:
    """How many variants each launch and each autotuner of the site would need for eight values of the size."""
    capture = site.captures[0]
    changes = (fitted(capture, {size: length}, _MAX_BYTES) for length in _LENGTHS)
    calls = [call_of(site, Probe(capture=capture.id, sizes=change)) for change in changes if change]
    by_launch = itertools.zip_longest(*(sketch.variants for sketch in version.compiler.sketch(calls, is_brief=True)))
    return [len(set(filter(None, variants))) for variants in by_launch]


def follows_the_size(count: int) -> bool:
    return count >= len(_LENGTHS)


def recompiles(version: Version, site: Site) -> int:
    """The number of launches and autotuners that start anew for each value of a size that the workload varies."""
    counts = (variant_counts(version, site, size) for size in sizes_of(site) if varies(site, size))
    return sum(map(follows_the_size, itertools.chain(*counts)))
