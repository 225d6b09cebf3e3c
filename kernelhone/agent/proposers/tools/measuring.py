"""The tools that compile, check, time and profile one version of a site. None of their figures reaches a report."""

import re
from dataclasses import dataclass, field

from kernelhone.agent.proposers.base import ProposalContext
from kernelhone.agent.proposers.prompt_context import describe_launch
from kernelhone.agent.proposers.tools.calls import CodeCall, CountersCall, Variation
from kernelhone.agent.proposers.tools.reading import page
from kernelhone.errors import DraftError, SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import ncu
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.stages import scope
from kernelhone.evidence import Capture, Probe
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.measure.input_generation import resized_bytes
from kernelhone.kernels.measure.interleaved_timing import TimedVariant, time_interleaved
from kernelhone.kernels.measure.worker_pool import Version, call_of
from kernelhone.sandbox.protocol import Call

_MAX_GPU_PROBE_BYTES = 4 << 30
_MAX_INTERPRETED_PROBE_BYTES = 1 << 20
_TIMING_TURNS = 2
_LINES_SHOWN = 25
_NOISE = re.compile(r"\s*loc\(.*\)$|^#loc.*|^\s*(\.loc|\.b8|\.file|//|\$L__tmp).*|\s*/\* 0x[0-9a-f]+ \*/")


@dataclass
class Tried:
    """What one try found. `times_us` has the current best's time and the draft's, for one call of each capture."""

    fault: str = ""
    rounding_error: float = 0
    # The changed kernels that none of the calls ran.
    unlaunched: list[str] = field(default_factory=list)
    times_us: list[tuple[Capture, float, float]] = field(default_factory=list)
    # These two are of the heaviest capture.
    launches: list[str] = field(default_factory=list)
    kernels_us: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float:
        return sum(capture.calls * new_us for capture, _, new_us in self.times_us)

    @property
    def speedup(self) -> float:
        return sum(capture.calls * old_us for capture, old_us, _ in self.times_us) / self.time_us


def _agreement(checker: Checker) -> str:
    """What to say of a probe on which the draft did not fail."""
    if checker.undefined:
        return "The judge does not count that call, so your draft was not compared on it."
    if checker.rounding_error:
        return f"Your draft has an error of {checker.rounding_error:.2g} there, which is more than the policy allows."
    return "Your draft agrees."


@dataclass
class Measuring:
    """Measures the draft that `case` holds. If that changes nothing, it is the current best."""

    context: ProposalContext
    case: GateInput

    def __post_init__(self) -> None:
        self._site, self._device = self.context.site_view.site, self.context.profile.device
        self._own_calls = [Probe(capture=capture.id) for capture in self._site.captures]

    @property
    def _version(self) -> Version:
        return self.case.candidate_version if self.case.edited else self.case.current_best

    def _call(self, probe: Probe) -> Call:
        return call_of(self._site, probe)

    def _times_us(self, probe: Probe) -> list[float]:
        """The time of the current best, and then that of the draft if there is one."""
        versions = [self.case.current_best, *([self._version] if self.case.edited else [])]
        self.case.workers.precompile(self._site, *((version, [probe]) for version in versions), to_time=True)
        timed = [TimedVariant(version.runner) for version in versions]
        time_interleaved(self._call(probe), timed, _TIMING_TURNS)
        return [variant.median_us for variant in timed]

    def try_out(self) -> Tried:
        try:
            return self._try_out()
        except SandboxError as error:
            return Tried(fault=f"it fails: {error}")

    def _try_out(self) -> Tried:
        site, version, checker = self._site, self._version, Checker(self.case)
        version.launches(site, self._device)
        for probe in [*self._own_calls, self._own_calls[0].changed(values="fresh")]:
            if failure := checker.check(site, probe, version.runner.run):
                return Tried(fault=f"it is wrong: {failure}")
        tried = Tried(rounding_error=checker.rounding_error, unlaunched=self._unlaunched(checker))
        if self._device.can_time:
            for capture, probe in zip(site.captures, self._own_calls, strict=True):
                times_us = self._times_us(probe)
                tried.times_us.append((capture, times_us[0], times_us[-1]))
            tried.kernels_us = version.runner.cost(self._call(self._own_calls[0])).kernels_us
        launches = version.tuned_launches(site, self._device)[site.captures[0].id]
        tried.launches = list(dict.fromkeys(map(describe_launch, launches)))
        return tried

    def _unlaunched(self, checker: Checker) -> list[str]:
        return [symbol.name for symbol in scope.unlaunched(self.case, checker.launched)] if self.case.edited else []

    def generated_code(self, call: CodeCall) -> str:
        jobs: list[tuple[Call, str | None]] = [(self._call(probe), None) for probe in reversed(self._own_calls)]
        results = self._version.compiler.compile(jobs, describe=True, sass=call.stage == "sass")
        found = {
            launch.kernel.name: launch.artifact for result in results for launch in result.launches if launch.artifact
        }
        if not (artifact := found.get(call.code)):
            faults = "".join(f" ({result.fault.message})" for result in results[-1:] if result.fault)
            raise DraftError(
                f"with the interpreter off, the captured calls launch: {', '.join(found) or 'no kernel'}{faults}"
            )
        text = artifact.assembly if call.stage == "ptx" else getattr(artifact, call.stage)
        lines = [" ".join(_NOISE.sub("", line).split()) for line in text.splitlines()]
        return page(list(filter(None, lines)), call.from_line)

    def _probe_of(self, variation: Variation) -> Probe:
        if variation.call > len(captures := self._site.captures):
            raise DraftError(f"the site has {len(captures)} captured calls")
        capture = captures[variation.call - 1]
        present = {size for tensor in capture.tensors for size in tensor.shape}
        if not variation.sizes.keys() <= present or min(variation.sizes.values(), default=0) < 0:
            raise DraftError(f"the sizes that can be changed are {sorted(present)}")
        max_bytes = _MAX_GPU_PROBE_BYTES if self._device.can_time else _MAX_INTERPRETED_PROBE_BYTES
        if resized_bytes(capture, variation.sizes) > max(capture.stored_bytes, max_bytes):
            raise DraftError("that call is too large")
        return Probe(capture=capture.id, **variation.model_dump(exclude={"call"}))

    def probe(self, variation: Variation) -> str:
        probe = self._probe_of(variation)
        if why_not := self.case.workers.baseline.runner.expect(self._call(probe)).undefined:
            return f"The original is not well defined there, so the judge does not count it: {why_not}."
        lines = ["The original is well defined there."]
        if self.case.edited:
            failure = (checker := Checker(self.case)).check(self._site, probe, self._version.runner.run)
            lines.append(f"Your draft is wrong: {failure.fault}." if failure else _agreement(checker))
            if not failure and (idle := self._unlaunched(checker)):
                lines.append(f"This call does not run {', '.join(f'`{name}`' for name in idle)}.")
            if failure and failure.cost_a_worker:
                return "\n".join(lines)
        (compilation,) = self._version.compiler.compile([(self._call(probe), None)], describe=True)
        lines += [describe_launch(describe(launch, self._device)) for launch in compilation.launches]
        if self._device.can_time:
            names = ("The site as it stands", "Your draft")
            lines += [
                f"{name} takes {time_us:.1f} µs." for name, time_us in zip(names, self._times_us(probe), strict=False)
            ]
        return "\n".join(lines)

    def counters(self, call: CountersCall) -> str:
        if not self._device.can_time:
            raise DraftError("there is no GPU")
        workers, sources, heaviest = self.case.workers, self._version.sources, self._call(self._own_calls[0])
        workers.release()
        if call.counters == "kernels":
            if isinstance(counts := ncu.read(workers, sources, heaviest), str):
                raise DraftError(counts)
            names = dict.fromkeys(name for name, _ in counts)
            rows = {name: {metric: ncu.total(metric, counts, name) for metric in ncu.COUNTERS} for name in names}
            return "\n".join(
                f"- `{name[:100]}`: "
                + ", ".join(f"{metric} {value:.4g}" for metric, value in row.items() if value is not None)
                for name, row in rows.items()
            )
        launches = self._version.launches(self._site, self._device)[self._site.captures[0].id]
        if isinstance(
            lines := ncu.read_lines(workers, sources, heaviest, {launch.kernel.name for launch in launches}), str
        ):
            raise DraftError(lines)
        return "\n".join(
            f"- {line.share:.0%} of `{line.kernel}`, {line.file}:{line.number}: `{line.text}`"
            for line in lines[:_LINES_SHOWN]
        )
