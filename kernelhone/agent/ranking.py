"""Which site to work on next: the one that could still give the most, end to end."""

import math

from kernelhone.evidence import Profile, Site
from kernelhone.kernels.profiling.roofline import AT_ROOFLINE
from kernelhone.ledger import Skip
from kernelhone.records import Candidate

MIN_POSSIBLE_GAIN = 0.001
# With the device idle this much of the time, a faster kernel only waits longer for the host.
HOPELESSLY_IDLE = 0.7
# A site that makes this many launches in one call is itself what keeps the host busy.
_MANY_LAUNCHES = 4
_UNKNOWN_ROOF_FRACTION = 0.5
_DISCOUNT_PER_ATTEMPT = 0.7
# The origins of the work that a fused kernel can take over.
_FUSIBLE = ("PyTorch", "copy")


def _net_roof_fraction(site: Site) -> float:
    """The fraction of its roofline that the site reaches, if all the work around its kernels counts as waste."""
    if site.cost and not site.kernels:
        return (
            sum(time_us for origin, time_us in site.cost.others_us.items() if origin not in _FUSIBLE)
            / site.cost.device_us
        )
    own = _UNKNOWN_ROOF_FRACTION if site.roof_fraction is None else site.roof_fraction
    return own * (site.cost.triton_share if site.cost else 1)


def possible_gain(site: Site, profile: Profile, candidates: list[Candidate]) -> float:
    """The share of the workload's time that would go if the site, with its wins so far, reached its roofline."""
    if site.share is None:
        return (site.moved_bytes + 1) / sum(other.moved_bytes + 1 for other in profile.sites)
    speedup = math.prod(
        candidate.alone.ratio
        for candidate in candidates
        if candidate.site == site.id and candidate.is_win and candidate.alone
    )
    return site.share * (profile.busy_fraction or 1) * max(0.02, 1 / speedup - _net_roof_fraction(site))


def reason_to_skip(site: Site, profile: Profile, is_named: bool = False) -> str:
    """Why the site is not worth a search, or an empty string. A site that the user named is tried if it can be."""
    if not site.captures:
        return site.caveat or "it was not named"
    if site.share is None or is_named or site.recompiles:
        return ""
    has_many_launches = not site.kernels or any(len(capture.launches) >= _MANY_LAUNCHES for capture in site.captures)
    device_is_idle = profile.busy_fraction is not None and 1 - profile.busy_fraction >= HOPELESSLY_IDLE
    # Profiling slows the host, so the site's own replays must not say otherwise.
    outlasts_its_host = site.cost is not None and site.cost.device_us > site.cost.host_us
    if device_is_idle and not has_many_launches and not outlasts_its_host:
        return "the host is the limit"
    if _net_roof_fraction(site) >= AT_ROOFLINE:
        return "at the roofline"
    return "too small a share" if possible_gain(site, profile, []) < MIN_POSSIBLE_GAIN else ""


def open_sites(profile: Profile, candidates: list[Candidate], skips: list[Skip]) -> list[Site]:
    """The sites that may yet gain, the most promising first."""
    attempted_sites = [candidate.site for candidate in candidates] + [skip.site for skip in skips]

    def expected_gain(site: Site) -> float:
        attempts = attempted_sites.count(site.id)
        return possible_gain(site, profile, candidates) * _DISCOUNT_PER_ATTEMPT**attempts

    closed = {skip.site for skip in skips if not skip.move}
    return sorted((site for site in profile.sites if site.id not in closed), key=expected_gain, reverse=True)
