"""Writes the candidate record of a built-in rewrite."""

from kernelhone.kernels.rewrites.change import Change
from kernelhone.kernels.tuning.guard_selection import Tuned
from kernelhone.records import Effect, Record


def record_of(rewrite: Change, tuned: Tuned) -> Record:
    site, device, launch, compiled = rewrite.site_view.site, rewrite.site_view.device, rewrite.launch, rewrite.compiled
    guard = rewrite.full_guard(tuned.guard)
    shapes = ", ".join(dict.fromkeys(map(str, site.captures)))
    roof = (
        ""
        if site.roof_fraction is None
        else f" The site is at {site.roof_fraction:.0%} of its roofline ({site.limit})."
    )
    measured = (
        f"{tuned.variants_timed} variants timed on captured calls"
        if device.can_time
        else "compiled offline; nothing timed"
    )
    assumptions = ["Other devices were not measured"]
    if not device.can_time:
        assumptions.append("The numbers are a guess")
    return Record(
        observed_mapping=(
            f"`{launch.kernel.name}` runs {launch.programs} programs of {compiled.num_warps} warps, with "
            f"{compiled.registers} registers, {compiled.spill_bytes} bytes spilled and {compiled.shared_bytes} bytes "
            f"of shared memory: {compiled.occupancy:.0%} occupancy, {compiled.vector_bytes}-byte accesses.{roof}"
        ),
        evidence_scope=f"`{site.root.name}` on {shapes}; {device.name}, Triton {device.triton_version}; {measured}.",
        assumptions=assumptions,
        preserved_invariants=["semantic", "numerical", "boundary", "bounds", "layout", "aliasing"],
        predicted_effect=Effect(
            metric="device_time", ratio=tuned.speedup, scope=f"the calls of `{site.root.name}` that it reaches"
        ),
        verification=[
            "captured, redrawn, resized and restrided calls",
            "a microbenchmark over a spread of shapes",
            "the command",
        ],
        guard_and_fallback=f"Where `{guard}`; elsewhere the old code." if guard else "None: it applies to every call.",
        degrees_of_freedom=list(rewrite.search_space),
        **dict(rewrite.reasoning(tuned.config)),
    )
