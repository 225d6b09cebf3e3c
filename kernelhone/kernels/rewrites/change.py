"""The base classes of whatever is tuned, and of whatever the built-in proposer proposes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from kernelhone.errors import DeclinedError
from kernelhone.evidence import Launch, Model, Probe, Symbol
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.ledger import Sources
from kernelhone.records import Condition

Config = dict[str, int]
WARPS = [1, 2, 4, 8, 16, 32]
VECTOR_BYTES = 16
_MAX_PER_THREAD = 64
_MAX_THREADS = 1024
NO_NEW_SPILLS = Condition(metric="spill_bytes", relation=">", value=1, of_baseline=True)
FEWER_OPERATIONS = Condition(metric="tensor_operations", relation="<", value=1, of_baseline=True)


class Reasoning(Model):
    """The fields of a candidate's record that the rewrite fills in."""

    bad_relation: str
    preconditions: list[str]
    changed_relation: str
    predicted_evidence: list[Condition]
    new_cost: str
    falsifier: Condition = NO_NEW_SPILLS


class Tunable(ABC):
    """What the tuner needs from anything that has numbers to choose.

    `search_space` holds the values that it may try, and the search starts from the configs in `seeds`.
    """

    # Such a change may gain even though every kernel compiles as before.
    edits_only_the_host = False
    # Whether it changes the site's whole call, and not just one launch.
    replaces_the_site = False
    # A variant that spills more than this beyond the present code is not timed.
    spare_spill_bytes = 0

    def __init__(self, site_view: SiteView) -> None:
        self.site_view = site_view
        self.search_space: dict[str, list[int]] = {}
        self.seeds: list[Config] = [{}]
        # The config that leaves the code as it is, if there is one.
        self.current: Config = {}
        # What is built from the edited code on import.
        self.stale: tuple[Symbol, ...] = ()

    def is_reached(self, launches: list[Launch]) -> bool:
        """Whether a call that made these launches runs the code that is changed."""
        return True

    def terms_at(self, probe: Probe, launches: list[Launch], config: Config) -> dict[str, int] | None:
        """The host expressions that a guard could test, with their values on a probe that made these launches.

        The result is None if that call never reaches the change.
        """
        return {}

    def needs_a_guard(self, config: Config) -> bool:
        """Whether other shapes must be timed to find where the change applies. The judge times them in any case."""
        return True

    def fits_registers(self, config: Config) -> bool:
        return True

    def max_shared_bytes(self, config: Config) -> int | None:
        """The most shared memory that the config may take, if the GPU's own limit is not the only one."""
        return None

    @abstractmethod
    def edit(self, config: Config, guard: Guard) -> Sources:
        """The files that it changes, with their new contents."""

    def as_variant(self, config: Config) -> Sources:
        """The change with no guard, in Python files alone, since a running worker can switch only to those."""
        return self.edit(config, Guard())

    def sample(self, config: Config) -> Sources:
        """The edited files that the search times for this config."""
        return self.as_variant(config)


class Change(Tunable):
    """What the built-in proposer can propose. It is about one `launch`, which the host function `function` makes."""

    name: str
    # Whether results keep their bits, which the policy `exact` requires.
    keeps_bits = True
    # If no variant can be timed, the judge still gets one, so that the ledger says why the obvious change was not made.
    is_judged_if_it_spills = False
    # Whether its gain is in time that the tuner cannot see, so that it goes straight to the judge.
    skips_the_tuner = False

    def __init__(self, site_view: SiteView, launch: Launch, kernel: Kernel, function: str) -> None:
        super().__init__(site_view)
        assert launch.compiled
        self.launch, self.compiled, self.kernel, self.function = launch, launch.compiled, kernel, function

    @property
    def key(self) -> str:
        return f"{self.name} of {self.launch.kernel.name} in {self.function}"

    @property
    def launches(self) -> list[Launch]:
        """The launches that it changes."""
        return [self.launch]

    def evident_seeds(self) -> list[Config]:
        """The seeds that are worth proposing where nothing can be timed."""
        return []

    @property
    def possible_warps(self) -> list[int]:
        fitting = [warps for warps in WARPS if warps * self.site_view.device.warp_size <= _MAX_THREADS]
        is_small = Change.elements(self, {}) <= _MAX_PER_THREAD * self.site_view.device.warp_size
        return fitting[0 if is_small else 1 : 4] if self.kernel.has_dot else fitting

    @property
    def warp_elements(self) -> int:
        """The number of elements that a warp moves with one access of the widest kind."""
        largest = max(self.launch.tensors.values(), key=lambda tensor: tensor.stored_bytes, default=None)
        return self.site_view.device.warp_size * VECTOR_BYTES // (largest.item_bytes if largest else 4)

    def tile_sides(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that size the kernel's tiles. The side of a square tile is listed twice."""
        return [*filter(self.kernel.shapes_tiles, names), *self.kernel.square_sizes]

    def elements(self, config: Config) -> float:
        """The number of elements in the kernel's largest tile under this config."""
        given = self.launch.scalars | config
        sizes = [given[name] for name in self.tile_sides(given) if name in given]
        return math.prod(sorted(sizes)[-2:])

    def fits_registers(self, config: Config) -> bool:
        """Whether the config is worth compiling.

        A tile far beyond what threads can hold spills, and compiles slowly.
        """
        warp_size, most = self.site_view.device.warp_size, _MAX_PER_THREAD * (2 if self.kernel.has_dot else 1)
        now = Change.elements(self, {}) / (self.compiled.num_warps * warp_size)
        held = self.elements(config) / (config.get("num_warps", self.compiled.num_warps) * warp_size)
        # The source overstates a tile that has more elements per thread than the compiled kernel has registers.
        overstated = max(1, now / (self.compiled.registers or now))
        return held <= max(now, most * overstated)

    @abstractmethod
    def full_guard(self, guard: Guard) -> Guard:
        """The guard plus the change's own conditions and a test for the kind of GPU that was timed."""

    @abstractmethod
    def title(self, config: Config) -> str:
        """A few words on the change, for reports and commit messages."""

    @abstractmethod
    def reasoning(self, config: Config) -> Reasoning:
        """Why the change should gain, and what the judge should see in the compiled code if it does."""

    def expects(self, metric: Any, relation: Any, value: float = 1, of_baseline: bool = True) -> Condition:
        """A prediction about the kernel's metric. By default it compares the metric with the baseline's."""
        kernel = self.launch.kernel.name
        return Condition(metric=metric, relation=relation, value=value, of_baseline=of_baseline, kernel=kernel)


def nearest(values: list[int], ideal: float) -> int:
    return min(values, key=lambda value: max(value / ideal, ideal / value))


class Findings(list[Change]):
    """The rewrites of one kind that fit a site. `declined` holds the reason for each attempt that did not fit."""

    def __init__(self, rewrites: Iterable[Change] = (), declined: Iterable[str] = ()) -> None:
        super().__init__(rewrites)
        self.declined = list(declined)


def viable(*constructors: Callable[[], Change]) -> Findings:
    """Builds each rewrite and writes its first seed, since either step may decline."""
    found = Findings()
    for construct in constructors:
        try:
            rewrite = construct()
            rewrite.edit(rewrite.seeds[0], Guard())
        except DeclinedError as error:
            found.declined.append(str(error))
        else:
            found.append(rewrite)
    return found
