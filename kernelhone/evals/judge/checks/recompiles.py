"""Checks that a candidate does not compile or tune a kernel again for every value of a size."""

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.kernels.measure import recompilation


def before_and_after(case: GateInput) -> list[int]:
    """How many launches and autotuners follow a size that the workload varies, without and with the candidate."""
    versions = (case.current_best, case.candidate_version)
    return [sum(recompilation.recompiles(version, site) for site in case.sites) for version in versions]


def fault(case: GateInput) -> str:
    """Returns a fault if the workload itself varies such a size. Otherwise the candidate only gets a warning."""
    versions, removed = (case.current_best, case.candidate_version), 0
    for site in case.sites:
        for size in recompilation.sizes_of(site):
            try:
                old, new = (recompilation.variant_counts(version, site, size) for version in versions)
            except SandboxError as error:
                case.candidate.unchecked.append(f"recompilation in `{site.root.name}`: {error}")
                break
            if recompilation.varies(site, size):
                removed += sum(map(recompilation.follows_the_size, old)) - sum(map(recompilation.follows_the_size, new))
            most, before = max(new, default=0), max(old, default=0)
            if recompilation.follows_the_size(most) and not recompilation.follows_the_size(2 * before):
                found = f"`{site.root.name}` compiles or tunes anew for each of {most} values of the size {size}"
                if recompilation.varies(site, size):
                    return f"{found}, and the workload varies that size"
                case.candidate.warnings.append(found)
    case.candidate.removes_recompiles = removed > 0
    return ""
