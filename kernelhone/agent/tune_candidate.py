"""Tunes a candidate that a model or an agent wrote, so that poor numbers do not count against a good idea."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.checks.memory import max_growth_bytes
from kernelhone.evidence import Probe, Symbol
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.worker_pool import Version
from kernelhone.kernels.rewrites.change import Tunable
from kernelhone.kernels.rewrites.config import launch_options
from kernelhone.kernels.tuning.evaluate import SAME_SPEED, Evaluator, Variant
from kernelhone.kernels.tuning.guard_selection import GuardSelection
from kernelhone.kernels.tuning.markers import MarkedParameters
from kernelhone.kernels.tuning.quick_check import QuickCheck
from kernelhone.kernels.tuning.search import Search
from kernelhone.ledger import Screening, Sources

_MAX_CHECKED = 4
_MAX_LAUNCHES = 3


@dataclass
class CandidateTuner:
    """Tunes one candidate in workers of its own, so that the judge's workers never see a variant."""

    case: GateInput
    out_of_time: Callable[[], bool]
    screening: Screening

    def tune(self, draft: Sources) -> tuple[Sources, str]:
        """Returns the files that tuning changes, and a description of what it did."""
        try:
            with self._opened({}) as (version, site_view):
                if not self._is_correct(version):
                    return {}, "none, since it is wrong as it stands"
                if (parameters := MarkedParameters(site_view, draft)).search_space:
                    return self._tune_markers(version, parameters)
                changed = self._changed_launches(site_view)
            return self._tune_launch_options(changed)
        except SandboxError as error:
            return {}, f"it failed: {error}"

    @contextlib.contextmanager
    def _opened(self, tuned: Sources) -> Iterator[tuple[Version, SiteView]]:
        case, device = self.case, self.case.profile.device
        sources, site = case.accumulated | case.edited | tuned, case.profile.site(str(case.candidate.site))
        with contextlib.closing(case.workers.fresh(sources)) as version:
            yield version, SiteView.of(version, case.workers, site, device, case.policy)

    def _is_correct(self, version: Version, edited: Sources | None = None, stale: Sequence[Symbol] = ()) -> bool:
        """Whether the version is correct on the workload's own calls. A wrong variant is often the fastest."""
        run = functools.partial(
            version.runner.run, variant=self.case.workers.executor.variant(edited, stale) if edited else None
        )
        site = self.case.profile.site(str(self.case.candidate.site))
        return not any(Checker(self.case).check(site, Probe(capture=capture.id), run) for capture in site.captures)

    def _search(self, version: Version, tunable: Tunable) -> list[Variant[Tunable]]:
        evaluator = Evaluator(self.case.workers, version.runner, tunable.site_view, self.screening)
        check = QuickCheck(self.case.workers, version.runner, max_growth_bytes(self.case.profile, self.case.settings))
        return Search[Tunable](evaluator, self.out_of_time, passes=check).run([tunable])

    def _tune_markers(self, version: Version, parameters: MarkedParameters) -> tuple[Sources, str]:
        note, variants = "", self._search(version, parameters)
        gaining = [variant for variant in variants if variant.unguarded_speedup > SAME_SPEED]
        for tuned in sorted(gaining, key=lambda variant: -variant.unguarded_speedup)[:_MAX_CHECKED]:
            edited = parameters.edit(tuned.config, Guard())
            chosen = ", ".join(f"{name} = {value}" for name, value in tuned.config.items())
            if self._is_correct(version, edited):
                return edited, f"the best of {len(variants)} variants has {chosen}{note}"
            note = f"; it is wrong with {chosen}"
        return {}, f"each marker keeps its first number{note}"

    def _changed_launches(self, site_view: SiteView) -> list[str]:
        before = self.case.current_best.launches(site_view.site, site_view.device).values()
        known = {launch.compiled.code_sha256 for launches in before for launch in launches if launch.compiled}
        rewrites = [rewrite for rewrite in launch_options.find(site_view) if rewrite.compiled.code_sha256 not in known]
        return [
            rewrite.key
            for rewrite in sorted(rewrites, key=lambda rewrite: -rewrite.compiled.moved_bytes)[:_MAX_LAUNCHES]
        ]

    def _tune_launch_options(self, keys: list[str]) -> tuple[Sources, str]:
        edited: Sources = {}
        titles = []
        for key in keys:
            with self._opened(edited) as (version, site_view):
                rewrite = next((rewrite for rewrite in launch_options.find(site_view) if rewrite.key == key), None)
                selection = GuardSelection(self.case.workers, version.runner, self.case.settings.shapes, [])
                if rewrite is None or isinstance(tuned := selection.settle(self._search(version, rewrite)), str):
                    continue
                if self._is_correct(version, rewrite.as_variant(tuned.config), rewrite.stale):
                    edited |= rewrite.edit(tuned.config, tuned.guard)
                    titles.append(f"{rewrite.title(tuned.config)} for {rewrite.launch.kernel.name}")
        return edited, "; ".join(titles) or "no other launch options are faster"
