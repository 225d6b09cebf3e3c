"""Checks a variant on one captured call, so that the search spends nothing more on one that cannot be accepted."""

from dataclasses import dataclass, field

from kernelhone.errors import SandboxError
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import WorkerPool, call_of
from kernelhone.kernels.tuning.evaluate import T, Variant, reached
from kernelhone.sandbox.protocol import Call
from kernelhone.sandbox.worker_client import Worker


@dataclass
class QuickCheck:
    """Says whether a variant gives the baseline's results, within rounding, and keeps to the limit on memory."""

    workers: WorkerPool
    worker: Worker
    max_growth_bytes: float
    # The call whose results the baseline's worker holds, and the baseline's peak memory in it.
    _expected: tuple[Call, int] | None = field(init=False, default=None)

    def __call__(self, variant: Variant[T]) -> bool:
        view = variant.rewrite.site_view
        call = call_of(view.site, Probe(capture=reached(variant.rewrite)[0].id))
        variant.write_sample(self.workers.executor)
        if not self._expected or self._expected[0] != call:
            self._expected = call, self.workers.baseline.runner.peak_bytes(call)
            self.workers.expect(view.site, call.probe)
        peak_bytes = self._expected[1]
        # A baseline that disagrees with itself in another process cannot tell a wrong variant here.
        if self._differs(call, variant.folder, view.policy) and not self._differs(call, None, view.policy):
            return False
        try:
            return self.worker.peak_bytes(call, variant.folder) - peak_bytes <= self.max_growth_bytes
        except SandboxError:
            return False

    def _differs(self, call: Call, folder: str | None, policy: str) -> bool:
        try:
            results = self.worker.run(call, variant=folder).results
            comparison = self.workers.baseline.runner.compare(
                results, policy, self.workers.executor.settings.max_error or 0
            )
        except SandboxError:
            return True
        return bool(comparison.fault) and (policy == "exact" or not comparison.is_rounding)
