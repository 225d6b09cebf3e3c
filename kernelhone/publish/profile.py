"""A profile as a user reads it."""

from kernelhone.evidence import Launch, Profile, Site
from kernelhone.publish.diagnosis import why_slow
from kernelhone.publish.layout import limit, machine, percent, quantity, table

_LAUNCH_COLUMNS = ["kernel", "grid", "warps", "registers", "spills", "shared", "occupancy", "bytes", "operations"]


def host_bound_notice(profile: Profile) -> str:
    if not profile.host_bound or profile.busy_fraction is None:
        return ""
    return (
        f"The workload is host-bound: while profiled, the GPU sat idle {1 - profile.busy_fraction:.0%} of the time. "
        "A faster kernel changes little there; look at launch overhead, CUDA graphs or larger batches."
    )


def _launch_row(launch: Launch) -> list[str]:
    row, compiled = [f"    {launch.kernel.name}", "×".join(map(str, launch.grid))], launch.compiled
    if compiled is None:
        return row + ["–"] * (len(_LAUNCH_COLUMNS) - 2)
    at_most, at_least = ("", "") if compiled.counts_are_complete else ("≤ ", "≥ ")
    return [
        *row,
        str(compiled.num_warps),
        "–" if compiled.registers is None else str(compiled.registers),
        "–" if compiled.spill_bytes is None else quantity(compiled.spill_bytes, "B"),
        quantity(compiled.shared_bytes, "B"),
        f"{compiled.occupancy:.0%}",
        at_most + quantity(compiled.moved_bytes, "B"),
        at_least + quantity(compiled.matrix_flops + compiled.vector_flops, "FLOP"),
    ]


def _site(site: Site, profile: Profile) -> str:
    lines = [f"{site.root.name} ({site.root.file})"]
    if site.caveat:
        lines.append(f"  Note: {site.caveat}.")
    if why := why_slow(site, profile):
        lines.append(f"  {why}.")
    for capture in site.captures:
        lines.append(f"  {capture.calls} calls on {', '.join(list(dict.fromkeys(map(str, capture.tensors)))[:5])}")
        rows = list({str(row): row for row in map(_launch_row, capture.launches)}.values())
        if rows:
            lines.append(table([f"    {_LAUNCH_COLUMNS[0]}", *_LAUNCH_COLUMNS[1:]], rows, right=tuple(range(1, 9))))
    return "\n".join(lines)


def _ranks(profile: Profile) -> str:
    if profile.ranks == 1:
        return ""
    collectives = ", ".join(f"{name} {count} times" for name, count in profile.collectives.items()) or "none"
    return f"The figures add up {profile.ranks} ranks. Their collectives, which are never replayed: {collectives}."


def render_profile(profile: Profile) -> str:
    device, ceilings = profile.device, profile.device.ceilings
    roofline = "There is no GPU here, so nothing was timed, and sites are ranked by the bytes that they move."
    if ceilings:
        roofline = (
            f"Measured roofline: {quantity(ceilings.copy_bytes_per_s, 'B/s')} copy, "
            f"{quantity(ceilings.matrix_flops_per_s, 'FLOP/s')} fp16 matrix, "
            f"{quantity(ceilings.vector_flops_per_s, 'FLOP/s')} fp32."
        )
    sites = [
        [site.root.name, percent(site.share), str(site.launches), limit(site.limit, site.roof_fraction)]
        for site in profile.sites
    ]
    kernels = [
        [kernel.name, percent(kernel.share), str(kernel.launches), limit(kernel.limit, kernel.roof_fraction)]
        for kernel in profile.kernels
    ]
    others = [[other.name[:70], percent(other.share), other.origin] for other in profile.others]
    parts = [
        f"{machine(device)}\n{roofline}",
        host_bound_notice(profile),
        _ranks(profile),
        table(["site", "share", "launches", "limit"], sites, right=(1, 2)),
        table(["kernel", "share", "launches", "limit"], kernels, right=(1, 2)) if kernels else "",
        *(_site(site, profile) for site in profile.sites),
        table(["not the repository's", "share", "from"], others, right=(1,)) if others else "",
        f"End to end, kernelhone would time {profile.clock.description}." if ceilings else "",
    ]
    return "\n\n".join(filter(None, parts))
