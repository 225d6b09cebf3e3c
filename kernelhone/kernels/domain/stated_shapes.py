"""Shapes that integer arguments state and that no tensor has, such as that of a packed tensor's contents."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelhone.evidence import Capture, Probe

_ENTRY_OF_A_SHAPE = re.compile(r"(.*(?:shape|sizes?|dims))\[\d+\]", re.IGNORECASE)
_NAMED_SIZE = re.compile(
    r"(.*\.|)(?:(?:n_?|num_)?(?:rows|cols|columns|elements)|numel|(?:in|out)_features|height|width|[mn])", re.IGNORECASE
)
# A tile has a shape too, which is seldom meant to be odd.
_NAMED_TILE = re.compile(r"(block|tile|group|chunk|page)[^.]*$", re.IGNORECASE)


def _stated_shapes(capture: Capture, names: Iterable[str]) -> list[dict[str, int]]:
    """The sizes among those options, grouped by the tuple or the object that holds them."""
    found = defaultdict[str, dict[str, int]](dict)
    for name in names:
        match, value = _ENTRY_OF_A_SHAPE.fullmatch(name) or _NAMED_SIZE.fullmatch(name), capture.options[name]
        if match and type(value) is int and value > 0 and not _NAMED_TILE.search(name):
            found[match[1]][name] = value
    # Sizes that tensors have too are varied with those tensors.
    known = {size for tensor in capture.tensors for size in (*tensor.shape, math.prod(tensor.shape[:-1]))}
    return [shape for shape in found.values() if not known.issuperset(shape.values())]


def odd_shapes(capture: Capture, base: Probe, names: Iterable[str]) -> Iterator[list[Probe]]:
    """For each stated shape, guesses at the call in which all its sizes are odd. Those that cut more tensors are first.

    A vector may hold an entry for every few elements, as packed values and their scales do. Or it may be a table.
    """
    axes = {size for tensor in capture.tensors for size in tensor.shape}
    vectors = {tensor.elements for tensor in capture.tensors if tensor.elements > 1 and tensor.elements in tensor.shape}
    for shape in _stated_shapes(capture, names):
        now = {size: base.sizes.get(size, size) for size in shape.values()}
        odd = {size: (value - 1) | 1 for size, value in now.items()}
        if odd == now:
            continue
        stated = base.changed(arguments={name: odd[size] for name, size in shape.items()})
        with_axes = stated.changed(sizes={size: new for size, new in odd.items() if size in axes})
        old_count, count = math.prod(shape.values()), math.prod(odd[size] for size in shape.values())
        cuts = [(size, -(-count * size // old_count)) for size in sorted(vectors, reverse=True) if not old_count % size]
        cuts = [(size, new) for size, new in cuts if new != size]
        yield [with_axes.changed(sizes=dict(cuts)), with_axes.changed(sizes=dict(cuts[:1])), with_axes, stated]
