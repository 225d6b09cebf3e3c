"""Tunes a number that steers more than one launch's tiles: a chunk size, a split count or a threshold."""

from kernelhone.kernels.constants.experiments import Statement, find_constants
from kernelhone.kernels.constants.places import Constant
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.rewrites.change import NO_NEW_SPILLS, Config, Findings, Reasoning
from kernelhone.kernels.rewrites.constants_change import ConstantsChange

NAME = "host-constants"
_EIGHTHS = (1, 2, 4, 8, 16, 32, 64)
# Where the host loops over chunks, these larger ones are tried too.
_CHUNK_FACTORS = (16, 32, 64)


class HostConstant(ConstantsChange):
    name, keeps_bits, edits_only_the_host = NAME, False, True

    def __init__(self, site_view: SiteView, statement: Statement, constant: Constant) -> None:
        super().__init__(site_view, statement, {constant.name: constant})
        self._constant, value = constant, constant.value
        values = {max(1, value * eighth // 8) for eighth in _EIGHTHS}
        seeds = [value // 2, value * 2]
        counts = (sum(launch.kernel == self.launch.kernel for launch in call) for call in site_view.launches.values())
        self._is_a_chunk = constant.changes_the_sequence and max(counts) > 2
        if self._is_a_chunk:
            values |= {value * factor for factor in _CHUNK_FACTORS}
            seeds = [value * 4, value * 16]
        if constant.crossing:
            values, seeds = {value, constant.crossing}, [constant.crossing]
        self.search_space = {constant.name: sorted(values)}
        self.seeds = [{constant.name: seed} for seed in seeds if seed]

    @property
    def key(self) -> str:
        homes = [place.anchor.function.name if place.anchor else place.file for place in self._constant.places]
        return f"{NAME}: {self._constant.name} in {' and '.join(dict.fromkeys(homes))}"

    def reasoning(self, config: Config) -> Reasoning:
        name, old = self._constant.name, self._constant.value
        predicted = self.expects("launches" if self._constant.changes_the_sequence else "programs", "!=")
        return Reasoning(
            bad_relation=f"With {name}={old}, the host divides the work in a way that does not suit this shape.",
            preconditions=[f"With another {name}, the captured calls gave the same results within rounding"],
            changed_relation=f"Work to launches: {self.title(config)}.",
            predicted_evidence=[predicted],
            new_cost="Whatever memory the buffers that follow it take.",
            falsifier=self.expects("launches", "==") if self._is_a_chunk else NO_NEW_SPILLS,
        )


def find(site_view: SiteView) -> Findings:
    found = find_constants(site_view).of_the_host
    return Findings(HostConstant(site_view, statement, constant) for constant, statement in found)
