"""Derives probes from a capture: other values, sizes and strides to check on, and other shapes to time on."""

from typing import Any

from kernelhone.evidence import Capture, Probe, Site, TensorSpec

_INDEX_DTYPES = ("int32", "int64")
_MAX_OUTER_SIZES = 2
_MAX_TIMED_BYTES = 1 << 30
# A kernel that holds a wider row than this in one block takes tens of seconds to compile.
_MAX_TIMED_WIDTH = 1 << 15


class Sizes:
    """Which sizes of a call may change. An index may point anywhere, so it pins the sizes it could be pointing into."""

    def __init__(self, capture: Capture) -> None:
        tensors = sorted((each for each in capture.tensors if each.shape), key=lambda each: -each.stored_bytes)
        indices = [each for each in tensors if each.dtype in _INDEX_DTYPES and not capture.integers_are_data]
        data: list[TensorSpec] = [each for each in tensors if each not in indices] or tensors
        self.indexed = bool(indices) and data is not tensors
        outer = [size for each in data for size in sorted(each.shape[:-1] or each.shape, reverse=True)]
        if self.indexed:
            outer = [each.shape[0] for each in indices]
        self.outer = [size for size in dict.fromkeys(outer) if size > 1][:_MAX_OUTER_SIZES]
        widths = [each.shape[-1] for each in data if len(each.shape) > 1 and each.shape[-1] > 1]
        self.inner = list(dict.fromkeys(widths))[:2]
        self.has_floats = any(each.is_float for each in capture.tensors)
        self.has_halves = any(each.is_float and each.item_bytes == 2 for each in capture.tensors)


def distinct_captures(site: Site) -> list[Capture]:
    """The heaviest capture of each path through the site."""
    paths: dict[str, Capture] = {}
    for capture in site.captures:
        path = str(([launch.kernel for launch in capture.launches], [each.dtype for each in capture.tensors]))
        paths.setdefault(path, capture)
    return list(paths.values())


def shrunk(capture: Capture, limit_bytes: int) -> Probe | None:
    """The call with fewer rows, if it is too large to repeat for every probe."""
    sizes = Sizes(capture)
    if capture.stored_bytes <= limit_bytes or not sizes.outer:
        return None
    rows = sizes.outer[0]
    # A quarter fewer at least, and no power of two, so that the last block is partly filled.
    fewer = max(2, rows * limit_bytes // capture.stored_bytes * 3 // 4) | 1
    return Probe(capture=capture.id, values="fresh", sizes={rows: fewer}) if fewer < rows else None


def derived(capture: Capture, small: Probe | None) -> list[Probe]:
    sizes, base = Sizes(capture), small.sizes if small else {}

    def probe(**changes: Any) -> Probe:
        return Probe(
            **{"capture": capture.id, "values": "shifted", **changes, "sizes": base | changes.get("sizes", {})}
        )

    probes = [probe(values=values) for values in ("shifted", "large", "tiny") if sizes.has_floats]
    for size in sizes.inner:
        probes += [probe(sizes={size: new}) for new in (size - 3, size * 3 // 4, size * 2 + 16) if new > 0]
        if size in sizes.outer:
            # In a square, one size stands for two dimensions.
            probes += [probe(sizes={size: size * 3 // 4 | 1}, axes=axes) for axes in ("outer", "inner")]
    for size in (size for size in sizes.outer if size not in sizes.inner):
        others = [size - 1, 1] if sizes.indexed else [size - 1, 1, base.get(size, size) * 2 + 1]
        probes += [probe(sizes={size: new}) for new in others]
    probes += [probe(layout=layout) for layout in ("padded", "offset", "transposed") if sizes.has_floats]
    return list({str(each): each for each in probes}.values())


def spread(site: Site, named: list[dict[int, int]]) -> list[Probe]:
    """Shapes that other people may run, for timing. `named` are the user's own, and come first."""
    probes = []
    for capture in site.captures:
        present = {size for tensor in capture.tensors for size in tensor.shape}
        probes += [Probe(capture=capture.id, values="fresh", sizes=each) for each in named if each.keys() <= present]
    for capture in distinct_captures(site):
        sizes, changes = Sizes(capture), []
        rows = sizes.outer[0] if sizes.outer else 0
        room = _MAX_TIMED_BYTES // max(1, capture.stored_bytes)
        changes += [{rows: rows // factor} for factor in (4, 16, 128) if rows >= factor]
        changes += [{rows: rows * 4}] * (bool(rows) and room >= 4 and not sizes.indexed)
        for width in sizes.inner[:1]:
            changes += [{width: width * eighths // 8} for eighths in (2, 4, 6) if width >= 16]
            for factor in (factor for factor in (2, 4, 8) if width * factor <= _MAX_TIMED_WIDTH):
                fewer = {rows: rows // factor} if rows >= factor and rows != width else {}
                changes += [fewer | {width: width * factor}] * (bool(fewer) or room >= factor * factor)
        probes += [Probe(capture=capture.id, values="fresh", sizes=change) for change in changes]
        probes += [Probe(capture=capture.id, widened=True)] * (sizes.has_halves and room >= 2)
    return probes
