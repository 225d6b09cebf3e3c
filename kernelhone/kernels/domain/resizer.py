"""Changes the sizes of a call, and sees how the baseline takes that."""

import itertools
from collections.abc import Callable

from kernelhone.errors import SandboxError
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.domain.dimensions import Dimension, Member, members_by_size
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.sandbox.protocol import DryRunResult, Expectation

MAX_TRIES = 12
_SIZES_MUST_MATCH = "must match the size of tensor"


class Resizer:
    def __init__(self, workers: WorkerPool, site: Site, base: Probe) -> None:
        self._workers, self._site, self.base = workers, site, base
        self.members = members_by_size(site.capture(base.capture))

    def scaled(self, dimension: Dimension) -> list[Probe]:
        """Probes with the dimension doubled, and halved if it can be."""
        size = dimension.size_in(self.base)
        smaller = [size // 2] if size // 2 >= dimension.step else []
        return [dimension.resized(self.base, new) for new in (2 * size, *smaller)]

    def results(self, dimension: Dimension) -> list[Expectation]:
        """How the baseline fares on the scaled probes, up to the first on which it strays."""
        results: list[Expectation] = []
        for probe in self.scaled(dimension):
            if not any(result.strays for result in results):
                results += self._workers.expectations(self._site, [probe], strictly=True)
        return results

    def is_free(self, dimension: Dimension) -> bool:
        """Whether it can change by itself. The baseline may refuse one direction, but must never stray.

        A size that another tensor's must equal makes it stray in one direction, and leave a part unread in the other.
        """
        results = self.results(dimension)
        is_taken = results[0].is_sound or (results[-1].is_sound and not self._is_broadcast_when_halved(dimension))
        return is_taken and not any(result.strays for result in results)

    def _is_broadcast_when_halved(self, part: Dimension) -> bool:
        """Whether it is halved to one, which PyTorch stretches to fit an axis that it must otherwise equal."""
        rest = tuple(member for member in self.members.get(part.size, []) if member not in part.members)
        if not (rest and part.is_set_apart and part.size_in(self.base) == 2):
            return False
        sketches = self.dry_runs([self.scaled(side)[0] for side in (part, Dimension(rest, True))])
        return any(sketch.fault and _SIZES_MUST_MATCH in sketch.fault.message for sketch in sketches)

    def free(self, options: list[Dimension]) -> list[Dimension]:
        self.compile_ahead(options)
        return list(filter(self.is_free, options))

    def dry_runs(self, probes: list[Probe]) -> list[DryRunResult]:
        return self._workers.dry_runs(self._site, probes)

    def accepted(
        self, options: list[Dimension], is_wanted: Callable[[Dimension], bool] = bool, count: int = MAX_TRIES
    ) -> list[Dimension]:
        """The first few wanted options that the host code takes in some direction."""
        taken = (
            option
            for option in options
            if not all(sketch.fault for sketch in self.dry_runs(self.scaled(option))) and is_wanted(option)
        )
        return list(itertools.islice(taken, count))

    def is_passed_on(self, part: Dimension) -> bool:
        """Whether the host code reads the part's size and launches by it."""
        base, *scaled = self.dry_runs([self.base, *self.scaled(part)])
        return any(not sketch.fault and _launched_sizes(sketch) != _launched_sizes(base) for sketch in scaled)

    def is_own_dimension(self, ones: Dimension) -> bool:
        """Whether axes of size one count something, as a batch does. A broadcast axis fits only one other size."""
        if self._site.kernels:
            return self.is_passed_on(ones)
        return not any(sketch.fault for sketch in self.dry_runs([ones.resized(self.base, size) for size in (2, 3)]))

    def compile_ahead(self, options: list[Dimension]) -> None:
        self._workers.compile_for_baseline(self._site, [probe for option in options for probe in self.scaled(option)])

    def doubled(self, members: list[Member]) -> Probe:
        """The probe with those members doubled, and not the others of their size."""
        return self.scaled(Dimension(tuple(members), is_set_apart=True))[0]

    def can_grow(self, members: list[Member]) -> bool:
        is_taken = not self.dry_runs([probe := self.doubled(members)])[0].fault
        return is_taken and self._workers.expectations(self._site, [probe], strictly=True)[0].is_sound

    def progress(self, groups: list[list[Member]]) -> list[int]:
        """How far the host code gets on its usual path with each group doubled."""
        calls = [call_of(self._site, self.doubled(group)) for group in groups]
        try:
            return self._workers.baseline.compiler.progress(call_of(self._site, self.base), calls)
        except SandboxError:
            return [0] * len(groups)


def _launched_sizes(sketch: DryRunResult) -> list[object]:
    """A call's grids and integer arguments. A stride follows any tensor's size, so it shows nothing."""
    return [
        (launch.grid, [value for name, value in launch.scalars.items() if "stride" not in name.lower()])
        for launch in sketch.launches
    ]
