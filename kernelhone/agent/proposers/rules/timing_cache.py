"""The built-in proposer's timings, kept through a run's wins and, in the tuning cache, for later runs."""

from kernelhone import cache
from kernelhone.agent.proposers.rules.history import History
from kernelhone.evidence import Device, Launch, Probe, Site
from kernelhone.kernels.rewrites.change import Change
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.tuning.evaluate import Variant
from kernelhone.records import Candidate


def _machine(device: Device) -> list[str]:
    return [device.name, device.torch_version, device.triton_version]


def _code(launch: Launch) -> tuple[list[int], str]:
    return launch.grid, launch.compiled.code_sha256 if launch.compiled else ""


class TimingCache:
    def __init__(self) -> None:
        # The key is a rewrite and what its launches compile to, so a win in one kernel leaves another's timings valid.
        self._timed: dict[str, list[Variant[Change]]] = {}

    def recall(self, rewrite: Change, history: History, uses_cache: bool) -> list[Variant[Change]]:
        """The variants timed so far, with their savings taken from the site's present time. The search adds to it."""
        launches = list(map(_code, rewrite.launches))
        key = f"{rewrite.site_view.site.id} {rewrite.key} {launches}"
        now_us = {
            capture.id: timing.candidate_us * capture.calls
            for win in history.wins[-1:]
            for timing in win.timings
            for capture in rewrite.site_view.site.captures
            if timing.probe == Probe(capture=capture.id)
        }
        if key not in self._timed:
            self._timed[key] = _from_earlier_runs(rewrite) if uses_cache else []
        self._timed[key] = [variant.carried_over(rewrite, now_us) for variant in self._timed[key]]
        return self._timed[key]


def _cache_key(rewrite: Change) -> str:
    """The rewrite's key in the tuning cache. The code of its first seed stands for both the source and the rewrite."""
    site_view = rewrite.site_view
    calls = [(capture.tensors, capture.scalars, capture.calls) for capture in site_view.site.captures]
    code = (
        sorted(rewrite.sample(rewrite.seeds[0]).items()),
        [_code(launch) for launches in site_view.launches.values() for launch in launches],
    )
    return cache.digest(rewrite.key, code, calls, _machine(site_view.device))


def _from_earlier_runs(rewrite: Change) -> list[Variant[Change]]:
    """The variants in the tuning cache, except for the best, which becomes a seed so that it is timed again."""
    capture_ids = [capture.id for capture in rewrite.site_view.site.captures]
    variants = [
        Variant(rewrite, config, times_us={capture_ids[index]: (old_us, new_us) for index, old_us, new_us in times})
        for config, times in cache.recall(_cache_key(rewrite)) or []
    ]
    if best := max(
        (variant for variant in variants if variant.times_us), key=lambda variant: variant.saved_us, default=None
    ):
        rewrite.seeds = [*rewrite.seeds, best.config]
    # A variant that failed may have met a busy or a full device.
    return [variant for variant in variants if variant is not best and variant.times_us]


def save_variants(tried: dict[Change, list[Variant[Change]]]) -> None:
    """Saves the variants' times in the tuning cache."""
    for rewrite, variants in tried.items():
        capture_ids = [capture.id for capture in rewrite.site_view.site.captures]
        rows = [
            (variant.config, [(capture_ids.index(name), *pair) for name, pair in variant.times_us.items()])
            for variant in variants
        ]
        cache.remember(_cache_key(rewrite), rows)


def save_baseline_times(candidate: Candidate, sites: list[Site], code: Codebase, device: Device) -> None:
    """Saves the times of the code that the candidate was timed against, for `estimate` to use."""
    for site in sites:
        reached = sorted(code.reach(site.entries), key=str)
        source = cache.digest([code[symbol.file].fingerprints.get(symbol.name) for symbol in reached])
        for capture in site.captures:
            moved_bytes = sum(launch.compiled.moved_bytes for launch in capture.launches if launch.compiled)
            for timing in candidate.timings:
                if timing.probe.capture != capture.id or timing.probe.widened:
                    continue
                call = cache.Measured(
                    name=site.root.name,
                    source=source,
                    device=device.name,
                    shapes=[
                        [timing.probe.sizes.get(size, size) for size in tensor.shape] for tensor in capture.tensors
                    ],
                    item_bytes=[tensor.item_bytes for tensor in capture.tensors],
                    time_us=timing.baseline_us,
                    ceilings=device.ceilings,
                    traffic=moved_bytes / max(1, capture.stored_bytes),
                )
                cache.note(call)
