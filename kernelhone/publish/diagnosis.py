"""Says in words where a site's time goes, and why its kernels are as slow as they are."""

from kernelhone.evidence import Launch, Profile, Site
from kernelhone.publish.layout import quantity

# A part of a site's time below this is not named.
_MIN_PART = 0.05
_LOW_OCCUPANCY = 0.2
_RECOMPILES = "it compiles or tunes a kernel again for each value of a size that the workload varies"


def time_split(site: Site) -> str:
    """The parts of the site's time, as in "cuBLAS 81%, Triton 12%", or "" if it is all in its Triton kernels."""
    if not (cost := site.cost):
        return ""
    parts = {"Triton": sum(cost.kernels_us.values()), **cost.others_us}
    shares = {origin: time_us / cost.device_us for origin, time_us in parts.items()}
    largest_first = sorted(shares.items(), key=lambda part: -part[1])
    named = [f"{origin} {share:.0%}" for origin, share in largest_first if share >= _MIN_PART]
    return "" if cost.triton_share > 1 - _MIN_PART else ", ".join(named)


def _launch_findings(launch: Launch, sm_count: int) -> list[str]:
    found, compiled = [], launch.compiled
    if launch.programs < sm_count:
        found.append(f"{launch.programs} programs on {sm_count} SMs")
    elif compiled and compiled.occupancy < _LOW_OCCUPANCY:
        found.append(f"{compiled.occupancy:.0%} occupancy")
    if compiled and compiled.spill_bytes:
        found.append(f"{compiled.spill_bytes} bytes of spills for each thread")
    return found


def why_slow(site: Site, profile: Profile) -> str:
    """What holds the site back, from its cost and its slowest kernel. It may be empty if the site was not timed."""
    if not site.kernels:
        traffic = f"fusing its operations could save up to {quantity(site.fusible_bytes, 'B')} of memory traffic"
        split = f"its time is {time_split(site)}" if site.cost else ""
        return "; ".join(filter(None, ["it is eager PyTorch", traffic if site.fusible_bytes else "", split]))
    if not (cost := site.cost):
        return _RECOMPILES if site.recompiles else ""
    slowest = max(cost.kernels_us, key=cost.kernels_us.__getitem__)
    use = next(use for use in profile.kernels if use.name == slowest)
    if use.limit == "unknown":
        found = [f"`{slowest}` has no roofline figure, since its work cannot be counted"]
    else:
        roof = "" if use.roof_fraction is None else f" at {use.roof_fraction:.0%} of its roof"
        found = [f"`{slowest}` is {use.limit}-bound{roof}"]
    launches = [launch for capture in site.captures for launch in capture.launches if launch.kernel.name == slowest]
    found += [finding for launch in launches[:1] for finding in _launch_findings(launch, profile.device.sm_count)]
    if split := time_split(site):
        found.append(f"the site's time is {split}")
    if profile.host_bound and cost.host_us > cost.device_us:
        found.append(f"its host code takes {cost.host_us / cost.device_us:.1f} times as long as its kernels")
    if site.recompiles:
        found.append(_RECOMPILES)
    return "; ".join(found)
