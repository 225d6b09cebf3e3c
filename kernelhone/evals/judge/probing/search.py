"""Runs a site's probes in stages, the cheapest and likeliest to show a fault first, until one does."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from kernelhone import cancel
from kernelhone.errors import UncheckableError
from kernelhone.evals.judge.checks import branch_coverage, large_inputs, other_calls
from kernelhone.evals.judge.checks.branches import Additions
from kernelhone.evals.judge.checks.checker import Checker, ProbeFailure, Runner
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evals.judge.probing.plan import Plan
from kernelhone.evals.judge.probing.site_domain import prepare_tensors
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.domain import bit_widths

# So many probes are compiled together. A fault among them spares compiling the rest.
_BATCH = 64
Stage = Callable[[], ProbeFailure | None]


@dataclass
class FaultSearch:
    checker: Checker
    additions: Additions
    site: Site

    @property
    def _run(self) -> Runner:
        return functools.partial(self.checker.case.candidate_version.runner.run, watched=self.additions.stretches)

    @functools.cached_property
    def _plans(self) -> list[Plan]:
        case = self.checker.case
        return [Plan(case, self.site, capture, self.additions) for capture in representatives(case, self.site)]

    def stages(self) -> dict[str, Stage]:
        """Each stage, under the words for what it checks."""
        counted = self.checker.counted
        return {
            "the captured calls": self._captured_calls,
            "the other calls": lambda: other_calls.first_failure(self.checker, self.site, self._run),
            "the input domain": self._domain,
            "the thresholds": lambda: self._planned(Plan.around_thresholds),
            "the autotune configurations": lambda: self._planned(Plan.each_autotune_config),
            "combinations of inputs": lambda: self._planned(lambda plan: plan.combined(counted)),
            "the equal integers": self._equal_integers,
            "the second derivatives": self._second_derivatives,
            "the unreached branches": self._unreached_branches,
        }

    def _captured_calls(self) -> ProbeFailure | None:
        case, site = self.checker.case, self.site
        prepare_tensors(case, site)
        # The interpreter takes kernels that no GPU would, so they are compiled first. Later checks on a GPU need the
        # current best's worker too, and each worker takes seconds to import the repository.
        device = case.profile.device
        versions = [case.candidate_version, case.current_best] if device.can_time else [case.candidate_version]
        for version in versions:
            # Processes are started one at a time.
            version.compiler.sources()
        cancel.together([functools.partial(version.launches, site, device) for version in versions])
        if device.can_time:
            # It would hold the call's tensors while the baseline and the candidate need the memory.
            case.current_best.runner.release()
        probes = [Probe(capture=capture.id) for capture in site.captures]
        return self._check_all([*probes, *(probe.changed(values="fresh") for probe in probes)])

    def _domain(self) -> ProbeFailure | None:
        guesses = [probes for plan in self._plans for probes in plan.guesses()]
        self._precompile([probes[0] for probes in guesses])
        if failure := next(filter(None, map(self._check_guesses, guesses)), None):
            return failure
        # Planning needs the workers that compile, so it must end before they are given other work.
        planned = {plan: plan.one_change_each() for plan in self._plans}
        with large_inputs.compiling_ahead(self.checker.case, self.site):
            return self._planned(planned.__getitem__)

    def _check_guesses(self, probes: list[Probe]) -> ProbeFailure | None:
        """The candidate is wrong only if it fails on every guess at an argument, since most guesses are wrong too."""
        failures, passed = [], False
        for probe in probes:
            if failure := self.checker.check(self.site, probe, self._run):
                failures.append(failure)
            else:
                passed |= probe in self.checker.counted
        return failures[0] if failures and not passed else None

    def _equal_integers(self) -> None:
        """Leaves the verdict open if the candidate needs two tensors to be equal, and the baseline does not."""

        def differs(probe: Probe) -> bool | None:
            own = Checker(self.checker.case, rounding_error=self.checker.rounding_error)
            has_failed = own.check(self.site, probe, self._run) or own.rounding_error > self.checker.rounding_error
            return None if own.undefined else bool(has_failed)

        for (first, second), probes in (pair for plan in self._plans for pair in plan.with_integers_apart()):
            if {*map(differs, probes)} - {None} == {True}:
                self.checker.doubts.append(
                    f"it agrees with the baseline only while `{first}` and `{second}` are equal, as they are in the "
                    f"workload's calls of `{self.site.root.name}`"
                )
                return

    def _second_derivatives(self) -> ProbeFailure | None:
        """Plain PyTorch has them. Kernels seldom do, so they must be right only if they are used or have a path."""
        case, site = self.checker.case, self.site
        trained = [
            plan.base for plan in self._plans if plan.is_trained and (site.takes_second_derivatives or not site.kernels)
        ]
        probes = [base.changed(backward="to the second order") for base in trained]
        in_backward = (branch for branch in self.additions.branches if branch.symbol.name.endswith("backward"))
        if site.takes_second_derivatives or any("is_grad_enabled" in branch.condition for branch in in_backward):
            return self._check_all(probes)
        try:
            are_lost = any(Checker(case).check(site, probe, self._run, judges_precision=False) for probe in probes)
        except UncheckableError as error:
            case.candidate.unchecked.append(f"the second derivatives of `{site.root.name}`: {error}")
            return None
        if are_lost:
            case.candidate.warnings.append(
                f"`{site.root.name}` no longer gives second derivatives, which a gradient penalty needs"
            )
        return None

    def _unreached_branches(self) -> ProbeFailure | None:
        if not (gaps := branch_coverage.unreached(self.checker, self.additions)[0]):
            return None
        return self._planned(lambda plan: plan.reaching(self.checker.counted, set(gaps)))

    def _planned(self, probes_of: Callable[[Plan], list[Probe]]) -> ProbeFailure | None:
        return next(
            filter(None, (self._check_all(probes_of(plan), plan.judges_precision) for plan in self._plans)), None
        )

    def _precompile(self, probes: list[Probe]) -> list[Probe]:
        """Compiles for both versions at once, and returns the probes that are too slow to compile."""
        checker, workers = self.checker, self.checker.case.workers
        due = [probe for probe in probes if not workers.is_known_undefined(self.site, probe)]
        expected = list(map(checker.for_baseline, due))
        return workers.precompile(self.site, (workers.baseline, expected), (checker.case.candidate_version, due))

    def _check(self, probe: Probe, judges_precision: bool) -> ProbeFailure | None:
        """A failure is only a doubt if the probe may be an impossible call."""
        failure = self.checker.check(self.site, probe, self._run, judges_precision)
        if failure and (names := bit_widths.moved_apart(failure.capture, probe)):
            self.checker.doubts.append(f"it is right only if callers derive `{names[1]}` from `{names[0]}`: {failure}")
            return None
        return failure

    def _check_all(
        self, probes: list[Probe], judges_precision: Callable[[Probe], bool] = lambda _: True
    ) -> ProbeFailure | None:
        checker, skipped = self.checker, []
        for start in range(0, len(probes), _BATCH):
            too_slow = self._precompile(batch := probes[start : start + _BATCH])
            for probe in batch:
                if probe in too_slow:
                    skipped.append(probe)
                elif failure := self._check(probe, judges_precision(probe)):
                    return failure
            checker.case.log(f"    {len(checker.counted)} probes agree")
        if 2 * len(skipped) > max(len(probes), _BATCH):
            raise UncheckableError(f"for this `--budget`, most probes of `{self.site.root.name}` compile too slowly")
        if skipped:
            first = skipped[0].describe(self.site.capture(skipped[0].capture).domains)
            checker.case.candidate.unchecked.append(
                f"{len(skipped)} probes of `{self.site.root.name}` that take too long to compile, such as {first}"
            )
        return None
