"""A site as the proposers see it: its source, and what each of its launches compiles to."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from kernelhone.evidence import Compiled, Device, Launch, Site, Symbol
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.launch.call_site import CallSite
from kernelhone.kernels.launch.specialization import left_out, specialized
from kernelhone.kernels.measure.host_runs import HostRuns
from kernelhone.kernels.measure.worker_pool import Version, WorkerPool
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.settings import Policy


@dataclass
class LaunchInstance:
    """One launch statement, with the heaviest captured launch that it made."""

    call_site: CallSite
    launch: Launch
    compiled: Compiled

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.call_site.kernel, self.launch)

    @functools.cached_property
    def whole_flow(self) -> Flow:
        """The dataflow of the kernel with its helpers inlined."""
        whole = self.call_site.whole_kernel
        return self.flow if whole is self.call_site.kernel else Flow(whole, self.launch)

    @functools.cached_property
    def left_out(self) -> set[ast.AST]:
        """The nodes that this launch may not compile. If no probe reaches an edit there, the verdict stays open."""
        kernels = {self.call_site.kernel, self.call_site.whole_kernel}
        return {node for kernel in kernels for node in left_out(kernel, self.launch)}

    @functools.cached_property
    def as_compiled(self) -> tuple[Flow, list[str]]:
        """The dataflow without the branches that this launch leaves out, and the host's conditions for that."""
        kernel, conditions = specialized(self.call_site, self.launch)
        return Flow(kernel, self.launch), conditions

    def with_fewest_flags(self, suffices: Callable[[Flow], object]) -> tuple[Flow, list[str]]:
        """Like `as_compiled`, but a flag is left open wherever the dataflow then still `suffices` for a proof."""
        flow, conditions = self.as_compiled
        undecided: list[str] = []
        for name in self.call_site.kernel.parameters:
            kernel, fewer = specialized(self.call_site, self.launch, [*undecided, name])
            if len(fewer) < len(conditions) and suffices(wider := Flow(kernel, self.launch)):
                flow, conditions, undecided = wider, fewer, [*undecided, name]
        return flow, conditions


@dataclass(eq=False)
class SiteView:
    """A site with every win so far applied. `launches` is by capture, the heaviest first."""

    code: Codebase
    site: Site
    device: Device
    launches: dict[str, list[Launch]]
    host_runs: HostRuns
    policy: Policy = "safe"

    @classmethod
    def of(cls, version: Version, workers: WorkerPool, site: Site, device: Device, policy: Policy = "safe") -> Self:
        """The site in that version of the source."""
        code, host_runs = (
            Codebase(workers.executor.base, version.sources),
            HostRuns(workers.executor, version.compiler, site),
        )
        return cls(code, site, device, version.tuned_launches(site, device), host_runs, policy)

    @functools.cached_property
    def instances(self) -> list[LaunchInstance]:
        """The launch statements whose arguments are all known."""
        found: list[LaunchInstance] = []
        for launch in (launch for launches in self.launches.values() for launch in launches):
            known = any(instance.call_site.covers(launch) for instance in found)
            if not known and launch.compiled and (call_site := CallSite.find(self.code, launch)):
                found.append(LaunchInstance(call_site, launch, launch.compiled))
        return [instance for instance in found if instance.call_site.knows_its_arguments]

    @functools.cached_property
    def reach(self) -> set[Symbol]:
        return self.code.reach(self.site.entries)
