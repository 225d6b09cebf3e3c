"""Runs a probe on the baseline and on the candidate, compares the results, and counts what was checked."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone.errors import SandboxError, UncheckableError, WorkerLostError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Capture, Probe, Site, Symbol
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.sandbox.protocol import Call, Comparison, Replayed

Runner = Callable[[Call], Replayed]
# An error within this many times its limit may be one unlucky draw.
_NEAR_THE_LIMIT = 3
_FAR_FROM_THE_LIMIT = 100
_MIN_BUG_ERROR = 2e-3
_ORDINARY = ("captured", "fresh", "shifted")
_RETRY_SEEDS = (1001, 1002)
# Once a candidate is known to be this imprecise, smaller errors need not be told from bugs one by one.
_MAX_UNEXAMINED_ERROR = 0.03


@dataclass
class ProbeFailure:
    """A probe on which the candidate is wrong.

    `cost_a_worker` says that the candidate crashed or hung its worker, so another try could take the whole time limit.
    """

    site: Site
    probe: Probe
    fault: str
    cost_a_worker: bool

    @property
    def capture(self) -> Capture:
        return self.site.capture(self.probe.capture)

    def __str__(self) -> str:
        return f"{self.fault} [`{self.site.root.name}` on {self.capture}: {self.probe.describe(self.capture.domains)}]"


@dataclass
class Checker:
    """Checks one candidate on one probe at a time, and keeps the totals."""

    case: GateInput
    counted: list[Probe] = field(default_factory=list)
    undefined: list[Call] = field(default_factory=list)
    # Only the workload's own calls count here. Where a probe's result cancels to nothing, any version's error is huge.
    worst_error: float = 0
    # Whether every result had the baseline's bits: on the workload's own calls, and on all probes.
    has_same_bits: bool = True
    _always_had_same_bits: bool = True
    # The largest error that is beyond the policy, and that a lower precision explains.
    rounding_error: float = 0
    oracles: set[str] = field(default_factory=set)
    replays: list[tuple[Call, Replayed]] = field(default_factory=list)
    # By the index of a replay, the branches that the compiler keeps for it, where that was asked.
    compiled_branches: dict[int, set[int]] = field(default_factory=dict)
    # The differences on inputs that may be outside the domain.
    doubts: list[str] = field(default_factory=list)
    # What the latest run raised, if it failed.
    _error: SandboxError | None = None

    @property
    def launched(self) -> set[Symbol]:
        """The kernels that the candidate launched in the probes that counted."""
        return {kernel for _, replayed in self.replays for kernel in replayed.kernels}

    def check(self, site: Site, probe: Probe, run: Runner, judges_precision: bool = True) -> ProbeFailure | None:
        """Returns the candidate's failure on the probe, if any. `run` runs the candidate.

        A lack of precision is no failure, and is noted in `rounding_error`. A probe on which the baseline is not well
        defined does not count. If that probe is the workload's own call, `UncheckableError` is raised.
        """
        comparison = self._attempt(site, probe, run)
        is_real, error = probe == Probe(capture=probe.capture), self._error
        if comparison.is_rounding:
            counts = judges_precision and self._is_repeatable(site, probe, run, comparison)
            if not (counts and self._is_a_small_bug(probe, comparison)):
                self.rounding_error = max(self.rounding_error, comparison.worst_error if counts else 0)
                comparison.fault = ""
            else:
                # The new draws have taken the place of this probe's expected results.
                self.case.workers.expect(site, self.for_baseline(probe))
        crashed_on_real = is_real and error is not None
        if comparison.fault and not crashed_on_real and (fault := self._second_baseline_fault(site, probe)):
            comparison = Comparison(undefined=f"the baseline disagrees with itself in another process ({fault})")
        if comparison.undefined and is_real:
            raise UncheckableError(f"on the workload's own call of `{site.root.name}`, {comparison.undefined}")
        if comparison.undefined:
            self.undefined.append(call_of(site, probe))
        elif not comparison.fault:
            self.counted.append(probe)
        self.oracles.update(comparison.oracles)
        self._always_had_same_bits &= not comparison.has_other_bits
        if is_real:
            self.worst_error = max(self.worst_error, comparison.worst_error)
            self.has_same_bits &= not (comparison.has_other_bits or comparison.fault)
        if not comparison.fault:
            return None
        return ProbeFailure(site, probe, comparison.fault, cost_a_worker=isinstance(error, WorkerLostError))

    def _is_repeatable(self, site: Site, probe: Probe, run: Runner, comparison: Comparison) -> bool:
        """Whether new draws show the lack of precision too. Near the limit, every one must."""
        is_near = comparison.excess <= _NEAR_THE_LIMIT
        if self.rounding_error or (probe == Probe(capture=probe.capture) and not is_near):
            return True
        values = "fresh" if probe.values == "captured" else probe.values
        failures = (
            bool(self._attempt(site, probe.changed(values=values, seed=seed), run).fault) for seed in _RETRY_SEEDS
        )
        return all(failures) if is_near else any(failures)

    def _is_a_small_bug(self, probe: Probe, comparison: Comparison) -> bool:
        """Whether a candidate that was precise so far is far off on ordinary values. Rounding would have shown."""
        is_ordinary = probe.values in _ORDINARY and probe.values != "captured" and not probe.dtypes
        is_far = comparison.excess > _FAR_FROM_THE_LIMIT and comparison.worst_error > _MIN_BUG_ERROR
        # Other lengths or indices do not change how code rounds, if it has given the same bits until now.
        is_far |= bool(probe.patterns) and self._always_had_same_bits
        is_a_departure = probe != Probe(capture=probe.capture, values=probe.values)
        return is_ordinary and is_far and is_a_departure and bool(self.counted) and not self.rounding_error

    def _attempt(self, site: Site, probe: Probe, run: Runner) -> Comparison:
        workers = self.case.workers
        if workers.is_known_undefined(site, expected := self.for_baseline(probe)):
            return Comparison(undefined="the baseline is not well defined")
        expectation = workers.expect(site, expected)
        if expectation.undefined:
            return Comparison(undefined=expectation.undefined)
        is_ordinary = probe.values in _ORDINARY
        changes = (probe.patterns, probe.arguments, probe.given, probe.dimensions, probe.new_axes)
        changes_structure = is_ordinary and (any(changes) or probe.rank != "captured")
        if changes_structure and not expectation.is_sound:
            return Comparison(undefined="the baseline strays or gives NaN")
        return self._compare(call_of(site, probe), run)

    def for_baseline(self, probe: Probe) -> Probe:
        """The probe as the baseline runs it. Only for equal bits need its autotuners be steered too."""
        return probe if self.case.policy == "exact" else probe.changed(autotune_config=None)

    def _compare(self, call: Call, run: Runner, counts: bool = True) -> Comparison:
        self._error = None
        try:
            replayed = run(call)
        except UncheckableError:
            raise
        except SandboxError as error:
            self._error = error
            # An autotuner skips a configuration that does not fit the device.
            skipped = call.probe.autotune_config is not None and error.exception == "OutOfResources"
            return Comparison(undefined=str(error)) if skipped else Comparison(fault=f"it fails: {error}")
        budget = max(self.case.settings.max_error or 0, min(self.rounding_error, _MAX_UNEXAMINED_ERROR))
        try:
            comparison = self.case.workers.baseline.runner.compare(replayed.results, self.case.policy, budget)
        except SandboxError as error:
            raise UncheckableError(f"the comparison itself failed: {error}") from None
        if counts and not comparison.undefined:
            self.replays.append((call, replayed))
        return comparison

    def _second_baseline_fault(self, site: Site, probe: Probe) -> str:
        """How a second process of the baseline fails the same check. If it does, the candidate is not to blame."""
        comparison = self._compare(call_of(site, probe), self.case.workers.second_baseline().runner.run, counts=False)
        return "" if comparison.is_rounding else comparison.fault or comparison.undefined
