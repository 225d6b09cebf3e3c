"""Divides the profiled device time among kernels and sites, and places each on the roofline."""

import re
from collections import Counter, defaultdict

from kernelhone.evidence import Compiled, Device, KernelUse, Limit, OtherKernel, Site, SiteCost, Symbol
from kernelhone.kernels.profiling.roofline import place
from kernelhone.kernels.profiling.tracing import Tracing
from kernelhone.sandbox.protocol import Cost

MAX_OTHERS = 6
_ORIGINS = {
    r"^triton_(poi|red|per|tem|for|unk)_": "Inductor",
    r"cudnn": "cuDNN",
    r"flash|fmha": "attention library",
    r"nvjet|cublas|cutlass|gemm|gemv|xmma": "cuBLAS",
    r"nccl": "NCCL",
    r"^Mem(cpy|set)": "copy",
    r"at::|at_cuda": "PyTorch",
}


def _captured_work(kernel: Symbol, sites: list[Site]) -> list[tuple[Compiled, float]]:
    """The kernel's captured launches in those sites, each with its number of calls."""
    launches = [(launch, capture.calls) for site in sites for capture in site.captures for launch in capture.launches]
    return [(launch.compiled, calls) for launch, calls in launches if launch.kernel == kernel and launch.compiled]


class Attribution:
    def __init__(self, tracing: Tracing, sites: list[Site], device: Device) -> None:
        self._sites, self._device = sites, device
        self._launches: Counter[Symbol] = Counter()
        names = self._names = dict[Symbol, str]()
        self._is_compiled = any(trace.torch_compiled for trace in tracing.real.traces)
        for launch in tracing.launches:
            self._launches[launch.kernel] += launch.count
            names[launch.kernel] = launch.device_name
        self._packages = {name: package for trace in tracing.eager for name, package in trace.packages.items()}
        self._time_us: dict[Symbol, float] = dict.fromkeys(names, 0.0)
        self._events: dict[Symbol, float] = dict.fromkeys(names, 0.0)
        self._other_us: dict[str, float] = {}
        for name, timed in (item for trace in tracing.real.traces for item in trace.device_times.items()):
            for kernel in (owners := self._owners(name)):
                weight = (self._launches[kernel] + 1) / sum(self._launches[owner] + 1 for owner in owners)
                self._time_us[kernel] += timed.time_us * weight
                self._events[kernel] += timed.count * weight
            if not owners:
                self._other_us[name] = self._other_us.get(name, 0) + timed.time_us
        self.total_us = sum(self._time_us.values()) + sum(self._other_us.values())

    def _owners(self, name: str) -> list[Symbol]:
        """The repository's kernels that may be the one of that name on the GPU."""
        # Inductor may number its copy of a kernel, and two files may each hold a kernel of one name.
        plain = name if name in self._names.values() else re.sub(r"_\d+$", "", name)
        return [kernel for kernel, own in self._names.items() if own == plain]

    def site_cost(self, site: Site, calls: list[Cost]) -> SiteCost | None:
        """Adds up the cost of one call of each capture. It is None if the site's own work was not timed."""
        kernels_us, others_us = defaultdict[str, float](float), defaultdict[str, float](float)
        for capture, cost in zip(site.captures, calls, strict=True):
            for name, time_us in cost.kernels_us.items():
                if owners := self._owners(name):
                    kernels_us[owners[0].name] += time_us * capture.calls
                else:
                    others_us[self._origin(name)] += time_us * capture.calls
        host_us = sum(cost.host_us * capture.calls for capture, cost in zip(site.captures, calls, strict=True))
        is_timed = sum((kernels_us if site.kernels else others_us).values()) > 0
        return SiteCost(kernels_us=kernels_us, others_us=others_us, host_us=host_us) if is_timed else None

    def _placed(self, kernels: list[Symbol], sites: list[Site]) -> tuple[float | None, Limit]:
        """Where those kernels' work in those sites lies on the roofline.

        Replays are preferred to the workload's run, in which other processes may have shared the GPU.
        """
        if not self._device.ceilings:
            return None, "unknown"
        if all(site.cost for site in sites):
            work = [entry for kernel in kernels for entry in _captured_work(kernel, sites)]
            costs = [site.cost.kernels_us for site in sites if site.cost]
            time_us = sum(cost.get(name, 0) for cost in costs for name in {kernel.name for kernel in kernels})
        else:
            work = [entry for kernel in kernels for entry in self._work(kernel, sites)]
            time_us = sum(self._site_time_us(site, kernel) for site in sites for kernel in kernels)
        return place(work, time_us, self._device.ceilings) if work and time_us else (None, "unknown")

    def _work(self, kernel: Symbol, sites: list[Site]) -> list[tuple[Compiled, float]]:
        """The kernel's captured launches in these sites, scaled to as many as the profiler timed."""
        scale = self._events[kernel] / max(1, sum(calls for _, calls in _captured_work(kernel, self._sites)))
        return [(compiled, calls * scale) for compiled, calls in _captured_work(kernel, sites) if scale]

    def _site_time_us(self, site: Site, kernel: Symbol) -> float:
        def weight(sites: list[Site]) -> float:
            return sum((compiled.moved_bytes + 1) * times for compiled, times in self._work(kernel, sites))

        users = [user for user in self._sites if kernel in user.kernels]
        part = weight([site]) / weight(users) if all(weight([user]) for user in users) else 1 / len(users)
        return self._time_us[kernel] * part

    def kernels(self) -> list[KernelUse]:
        uses = []
        for kernel, launches in self._launches.items():
            use = KernelUse(name=kernel.name, file=kernel.file, launches=launches)
            if self.total_us:
                use.time_us, use.share = self._time_us[kernel], self._time_us[kernel] / self.total_us
            use.roof_fraction, use.limit = self._placed(
                [kernel], [site for site in self._sites if kernel in site.kernels]
            )
            uses.append(use)
        return sorted(uses, key=lambda use: (-(use.share or 0), -use.launches))

    def ranked_sites(self) -> list[Site]:
        """The sites in order of their share of device time or, without a GPU, of the bytes that they move.

        A share includes the library calls, tensor operations and copies inside the site.
        """
        for site in (site for site in self._sites if self.total_us and site.kernels):
            time_us = sum(self._site_time_us(site, kernel) for kernel in site.kernels)
            # Under torch.compile the workload fuses the operations that a replay runs one by one.
            if site.cost and not self._is_compiled:
                time_us = min(time_us / site.cost.triton_share, time_us + sum(self._other_us.values()))
            site.share = time_us / self.total_us
            site.roof_fraction, site.limit = self._placed(site.kernels, [site])
        for site in self._sites:
            if self.total_us and site.cost and not site.kernels:
                site.share = min(1, site.cost.device_us / self.total_us)
        return sorted(self._sites, key=lambda site: (-(site.share or 0), -site.moved_bytes))

    def others(self) -> list[OtherKernel]:
        hottest = sorted(self._other_us.items(), key=lambda item: -item[1])[:MAX_OTHERS]
        return [OtherKernel(name=name, origin=self._origin(name), share=us / self.total_us) for name, us in hottest]

    def _origin(self, name: str) -> str:
        if name in self._packages:
            return f"the package `{self._packages[name]}`"
        return next((origin for pattern, origin in _ORIGINS.items() if re.search(pattern, name)), "a library")
