"""Chooses the call that the other probes depart from: the captured one, made small enough to repeat often."""

import contextlib
from collections.abc import Callable, Sequence

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.domain.dimensions import members_by_size
from kernelhone.kernels.measure.input_generation import probe_bytes, with_related_sizes
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.sandbox.protocol import SourceSpan

# This is keyed by whether there is a GPU.
PROBE_BYTES = {True: 16 << 20, False: 32 << 10}
# Sizes are cut to each of these in turn, so that none becomes tiny while another is still huge.
_OUTER_FLOORS = (4096, 256, 32, 3)
_INNER_FLOOR = 256
_ALIGNMENT = 16


def _cuts(capture: Capture) -> list[tuple[int, int]]:
    """Each size with a floor for it, in the order to cut them. Widths come last, since code is compiled for them."""
    widths = {tensor.shape[-1] for tensor in capture.tensors if len(tensor.shape) > 1 and tensor.is_float}
    sizes = sorted(members_by_size(capture), reverse=True)
    outer = [(size, floor) for floor in _OUTER_FLOORS for size in sizes if size not in widths]
    return outer + [(size, _INNER_FLOOR) for size in sizes if size in widths]


def _smaller(capture: Capture, probe: Probe, limit_bytes: int, is_accepted: Callable[[Probe], bool]) -> Probe:
    """The probe with sizes cut until it fits the limit, as far as it stays accepted."""
    for size, floor in _cuts(capture):
        now, needed = probe.sizes.get(size, size), probe_bytes(capture, probe)
        if needed <= limit_bytes:
            break
        new = now
        # Halving keeps a size's factors, and with them the compiled code.
        while new // 2 >= floor and probe_bytes(capture, probe.changed(sizes={size: new})) > limit_bytes:
            new = new // 2 if new // 2 < _ALIGNMENT or size % _ALIGNMENT else new // 2 // _ALIGNMENT * _ALIGNMENT
        while new < now:
            alone = probe.changed(sizes={size: new})
            related = with_related_sizes(capture, Probe(capture=capture.id, sizes={size: new}))
            options = [alone, *([probe.changed(sizes=related.sizes)] if related else [])]
            if found := next(filter(is_accepted, options), None):
                probe = found
                break
            new *= 2
    return probe


class BaseProbes:
    """The base probes of one capture."""

    def __init__(self, case: GateInput, site: Site, capture: Capture, watched: Sequence[SourceSpan] = ()) -> None:
        self._case, self._site, self._capture, self._watched = case, site, capture, watched
        self._limit_bytes = PROBE_BYTES[case.profile.device.can_time]
        captured = Probe(capture=capture.id)
        small = _smaller(capture, captured.changed(values="fresh"), self._limit_bytes, self._is_sound)
        self.smallest = small if self._is_sound(small) else captured

    def _is_sound(self, probe: Probe) -> bool:
        return self._case.workers.expectations(self._site, [probe], strictly=bool(probe.sizes))[0].is_sound

    def path(self, probe: Probe) -> set[object]:
        """The kernels that the candidate launches for the probe, and the watched branches that it takes."""
        with contextlib.suppress(SandboxError):
            (sketch,) = self._case.candidate_version.compiler.sketch([call_of(self._site, probe)], self._watched)
            return {*(launch.kernel for launch in sketch.launches), *sketch.reached}
        return set()

    def on_the_workloads_path(self) -> Probe:
        """The smallest probe that no guard sends past code which the workload's own call runs."""
        whole = Probe(capture=self._capture.id, values=self.smallest.values)
        if not self.smallest.sizes or (wanted := self.path(whole)) <= self.path(self.smallest):
            return self.smallest
        return _smaller(
            self._capture, whole, self._limit_bytes, lambda probe: wanted <= self.path(probe) and self._is_sound(probe)
        )
