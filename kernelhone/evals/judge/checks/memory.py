"""States by how much a candidate raises peak memory, and holds a proposer's candidates to the limit on that."""

from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Probe, Profile
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.records import GateResult, growth_order, megabytes
from kernelhone.settings import Settings

# Less than this is within the rounding of torch's allocator, and is always allowed.
_NEGLIGIBLE_BYTES = 20 << 20
_MB = 1 << 20


def max_growth_bytes(profile: Profile, settings: Settings) -> float:
    """How much more memory a call may take at its peak. The workload's peak grows by no more than a call's does."""
    return max(_NEGLIGIBLE_BYTES, settings.max_memory_growth * profile.peak_device_bytes)


def rule(case: GateInput) -> GateResult | None:
    old, new = case.workers.baseline.runner, case.candidate_version.runner
    calls = [call_of(site, Probe(capture=capture.id)) for site in case.sites for capture in site.captures]
    peaks = [(old.peak_bytes(call), new.peak_bytes(call)) for call in calls]
    old_bytes, new_bytes = max(peaks, key=growth_order, default=(0, 0))
    case.candidate.peak_bytes = (old_bytes, new_bytes) if peaks else None
    if old_bytes != new_bytes:
        case.candidate.observed.append(f"peak memory {megabytes(old_bytes)} → {megabytes(new_bytes)}")
    if (growth_bytes := new_bytes - old_bytes) < _MB:
        return None
    growth = f"a call takes {growth_bytes // _MB} MB more memory at its peak"
    if peak_bytes := case.profile.peak_device_bytes:
        growth += f", which is {growth_bytes / peak_bytes:.1%} of the workload's {peak_bytes // _MB} MB"
    # A user who brings a diff has chosen its trade-off.
    if case.candidate.record and peak_bytes and growth_bytes > max_growth_bytes(case.profile, case.settings):
        case.candidate.reopen_when = "the setting `max_memory_growth` allows more"
        reason = f"{growth}; the setting `max_memory_growth` allows {case.settings.max_memory_growth:.0%}"
        return GateResult(verdict="rejected", gate="mechanism", reason=reason)
    case.candidate.warnings.append(growth)
    return None
