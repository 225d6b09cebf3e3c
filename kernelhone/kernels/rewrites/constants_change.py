"""The base class of the rewrites that give numbers in host code other values."""

from kernelhone.evidence import Launch, Probe
from kernelhone.kernels.analysis.inline_helpers import with_helpers_inlined
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.constants.experiments import Statement, statement_of
from kernelhone.kernels.constants.guard_terms import guard_terms
from kernelhone.kernels.constants.places import Constant, Expression
from kernelhone.kernels.constants.writing import Values, written
from kernelhone.kernels.launch.gpu_test import gpu_test
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.rewrites.change import Change, Config
from kernelhone.ledger import Sources


class ConstantsChange(Change):
    """A config has a value for each of `constants`. `statement` is the first launch that they steer."""

    def __init__(self, site_view: SiteView, statement: Statement, constants: dict[str, Constant]) -> None:
        launches = (launch for launches in site_view.launches.values() for launch in launches)
        launch = next(launch for launch in launches if statement_of(launch) == statement)
        kernel = Kernel.find(site_view.code, launch.kernel)
        assert kernel and launch.caller
        function = site_view.code[launch.caller.file].symbol_at(launch.caller.line).rpartition(".")[2]
        super().__init__(site_view, launch, with_helpers_inlined(kernel), function)
        self.constants = constants
        self.current = {name: constant.value for name, constant in constants.items()}
        places = [place for constant in constants.values() for place in constant.places]
        stale = (symbol for place in places if isinstance(place, Expression) for symbol in place.stale)
        self.stale = tuple(dict.fromkeys(stale))

    def changes(self, config: Config) -> Config:
        return {name: value for name, value in config.items() if value != self.current[name]}

    def _values(self, config: Config) -> Values:
        return {place: value for name, value in config.items() for place in self.constants[name].places}

    def is_reached(self, launches: list[Launch]) -> bool:
        return statement_of(self.launch) in map(statement_of, launches)

    def terms_at(self, probe: Probe, launches: list[Launch], config: Config) -> dict[str, int] | None:
        if not self.is_reached(launches):
            return None
        run = self.site_view.host_runs.unchanged(probe)
        return guard_terms(self.site_view.code, run, self._values(self.changes(config)))

    def full_guard(self, guard: Guard) -> Guard:
        device = self.site_view.device
        is_guarded = any(place.anchor for place in self._values(self.current))
        return Guard(guard.bounds, (gpu_test(device),) if device.generation and is_guarded else ())

    def edit(self, config: Config, guard: Guard) -> Sources:
        return written(self.site_view.code, self._values(config), guard, self.site_view.device, "patch")

    def as_variant(self, config: Config) -> Sources:
        return written(self.site_view.code, self._values(config), Guard(), self.site_view.device, "variant")

    def sample(self, config: Config) -> Sources:
        return written(self.site_view.code, self._values(config), Guard(), None, "sample")

    def title(self, config: Config) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.changes(config).items())
