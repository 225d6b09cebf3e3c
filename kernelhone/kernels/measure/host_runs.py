"""Runs a site's host code under edits, without its kernels, to see what each edit changes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kernelhone.errors import WorkerLostError
from kernelhone.evidence import Probe, Site, Symbol
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.ledger import Sources
from kernelhone.sandbox.protocol import Compilation, HostRun
from kernelhone.sandbox.requests import Executor
from kernelhone.sandbox.worker_client import Worker


class Edit(NamedTuple):
    """Edited files. `stale` holds what must be built again with them, each after those that it is built from."""

    sources: Sources
    stale: tuple[Symbol, ...] = ()


@dataclass
class HostRuns:
    """Edits are made to the source that `worker` has loaded."""

    executor: Executor
    worker: Worker
    site: Site
    _unchanged: dict[str, HostRun] = field(default_factory=dict)

    def unchanged(self, probe: Probe) -> HostRun:
        if (key := probe.model_dump_json()) not in self._unchanged:
            (self._unchanged[key],) = self.worker.host_runs(call_of(self.site, probe), [None])
        return self._unchanged[key]

    def changed(self, probe: Probe, edits: list[Edit]) -> list[HostRun | None]:
        """The run under each edit. An edit that ends the worker gives None, and costs only itself."""
        variants: list[str | None] = [self.executor.variant(*edit) for edit in edits]
        try:
            return [*self.worker.host_runs(call_of(self.site, probe), variants)] if edits else []
        except WorkerLostError:
            half = len(edits) // 2
            return self.changed(probe, edits[:half]) + self.changed(probe, edits[half:]) if half else [None]

    def compiled(self, probe: Probe, edit: Edit) -> Compilation:
        (result,) = self.worker.compile([(call_of(self.site, probe), self.executor.variant(*edit))], describe=True)
        return result
