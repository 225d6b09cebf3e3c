"""Resizes a capture: to fit a limit, to sizes that no block divides, and to other shapes to time on."""

import math

from kernelhone.evidence import Capture, Launch, Probe, Site, TensorSpec

_MAX_OUTER_SIZES = 2
_MAX_TIMED_BYTES = 1 << 30
# A kernel that holds a wider row than this in one block takes tens of seconds to compile.
MAX_WIDTH = 1 << 15


class Sizes:
    """The sizes of a call that may change. An index may point anywhere, so it pins the sizes it could point into."""

    def __init__(self, capture: Capture) -> None:
        tensors = sorted(
            (tensor for tensor in capture.tensors if tensor.shape), key=lambda tensor: -tensor.stored_bytes
        )
        steering = [
            tensor
            for tensor, domain in zip(capture.tensors, capture.domains, strict=False)
            if tensor.dtype in ("int32", "int64") and domain.kind != "data"
        ]
        indices = [tensor for tensor in tensors if tensor in steering]
        data: list[TensorSpec] = [tensor for tensor in tensors if tensor not in indices] or tensors
        self.indexed = bool(indices) and data is not tensors
        widths = [tensor.shape[-1] for tensor in data if len(tensor.shape) > 1 and tensor.shape[-1] > 1]
        # A vector as long as a row is a weight, and no count of rows.
        rows = [
            tensor.shape[:-1] or tensor.shape for tensor in data if tensor.shape[1:] or tensor.shape[0] not in widths
        ]
        outer = [size for shape in rows for size in sorted(shape, reverse=True)]
        if self.indexed:
            outer = [tensor.shape[0] for tensor in indices]
        self.outer = [size for size in dict.fromkeys(outer) if size > 1][:_MAX_OUTER_SIZES]
        self.inner = list(dict.fromkeys(widths))[:2]
        self.has_halves = any(tensor.is_float and tensor.item_bytes == 2 for tensor in capture.tensors)


def distinct_captures(captures: list[Capture]) -> list[Capture]:
    """The heaviest capture of each path through their site."""
    paths: dict[str, Capture] = {}
    for capture in captures:
        path = str(([launch.kernel for launch in capture.launches], [tensor.dtype for tensor in capture.tensors]))
        paths.setdefault(path, capture)
    return list(paths.values())


def ragged(capture: Capture, plain: Probe) -> list[Probe]:
    """The call with sizes that no block divides: its rows and widths, or else its rows alone."""
    sizes = Sizes(capture)
    rows = {size: (plain.sizes.get(size, size) - 1) | 1 for size in sizes.outer[:1]}
    widths = {size: (plain.sizes.get(size, size) - 3) | 1 for size in sizes.inner if size > 3}
    changes = ({old: new for old, new in wanted.items() if old != new} for wanted in (rows | widths, rows))
    return [probe for change in changes if (probe := plain.changed(sizes=change)) != plain]


def fitted(capture: Capture, changes: dict[int, int], limit_bytes: int) -> dict[int, int] | None:
    """The changes, with other sizes made smaller until the call fits the limit, if it can be made to."""
    sizes = Sizes(capture)
    for size in (size for size in sizes.outer + sizes.inner if size not in changes):
        if (needed := resized_bytes(capture, changes)) > limit_bytes:
            fixed = resized_bytes(capture, changes | {size: 0})
            room = size * (limit_bytes - fixed) // max(1, needed - fixed)
            changes = changes | {size: min(size, max(2 if size in sizes.outer else 16, room))}
    return changes if resized_bytes(capture, changes) <= limit_bytes else None


def resized_bytes(capture: Capture, changes: dict[int, int]) -> int:
    return sum(
        math.prod(changes.get(size, size) for size in tensor.shape) * tensor.item_bytes for tensor in capture.tensors
    )


def probe_bytes(capture: Capture, probe: Probe) -> int:
    names = [domain.name for domain in capture.domains] or [""] * len(capture.tensors)
    return sum(
        tensor.item_bytes
        * math.prod(
            probe.dimensions.get(f"{name}.shape[{axis}]", probe.sizes.get(size, size))
            for axis, size in enumerate(tensor.shape)
            if tensor.strides[axis]
        )
        for name, tensor in zip(names, capture.tensors, strict=True)
    )


def with_related_sizes(capture: Capture, probe: Probe) -> Probe | None:
    """The probe with the sizes that are tied to its changed ones changed too, or None if there are none.

    A packed pair has twice the width, for example.
    """
    present = {size for tensor in capture.tensors for size in tensor.shape if size > 2} - probe.sizes.keys()
    changes = dict(probe.sizes)
    for old, new in probe.sizes.items():
        factor = max((ratio for ratio in (2, 3, 4, 8) if old % ratio == 0 and old // ratio in present), default=1)
        new = changes[old] = -(-new // factor) * factor
        changes |= {old * ratio: new * ratio for ratio in (2, 3, 4, 8) if old * ratio in present}
        changes |= {
            old // ratio: new // ratio for ratio in (2, 3, 4, 8) if factor % ratio == 0 and old // ratio in present
        }
    return probe.model_copy(update={"sizes": changes}) if changes != probe.sizes else None


def blocks(launches: list[Launch]) -> list[int]:
    """The launches' block sizes. By Triton's custom, a block size is a power of two under a name in capitals."""
    scalars = [scalar for launch in launches for scalar in launch.scalars.items()]
    return sorted({size for name, size in scalars if name.isupper() and size > 2 and size & (size - 1) == 0})


def spread(site: Site, named: list[dict[int, int]], around: list[Capture] | None = None) -> list[Probe]:
    """Probes for timing, with shapes that other people may run. `named` are the user's own, and come first."""
    probes = []
    for capture in site.captures:
        present = {size for tensor in capture.tensors for size in tensor.shape}
        probes += [
            Probe(capture=capture.id, values="fresh", sizes=change) for change in named if change.keys() <= present
        ]
    for capture in around or distinct_captures(site.captures):
        sizes = Sizes(capture)
        room = _MAX_TIMED_BYTES // max(1, capture.stored_bytes)
        probes += [Probe(capture=capture.id, values="fresh", sizes=change) for change in _timed_sizes(sizes, room)]
        if sizes.has_halves and room >= 2:
            probes.append(Probe(capture=capture.id, widened=True))
    return probes


def _timed_sizes(sizes: Sizes, room: int) -> list[dict[int, int]]:
    """Other row counts and widths to time. `room` is how many times larger the call may grow."""
    rows = sizes.outer[0] if sizes.outer else 0
    may_add_rows = rows > 0 and not sizes.indexed
    changes = [{rows: rows // factor} for factor in (4, 16, 128) if rows >= factor]
    if may_add_rows and room >= 4:
        changes.append({rows: rows * 4})
    if not sizes.inner:
        return changes
    width = sizes.inner[0]
    if width >= 16:
        changes += [{width: width * eighths // 8} for eighths in (2, 4, 6)]
    for factor in (factor for factor in (2, 4, 8) if width * factor <= MAX_WIDTH):
        if rows >= factor and rows != width:
            changes.append({rows: rows // factor, width: width * factor})
        elif room >= factor * factor:
            changes.append({width: width * factor})
    if rows == width:
        return changes
    # Without a narrow call that is no smaller, and a wide one with all its rows, a guard could test the wrong size.
    if may_add_rows and width >= 16:
        changes.append({width: width // 4, rows: rows * 4})
    wider = [{width: width * factor} for factor in (4, 2) if factor <= room and width * factor <= MAX_WIDTH]
    if wider and wider[0] not in changes:
        changes.append(wider[0])
    return changes
