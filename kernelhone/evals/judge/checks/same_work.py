"""Tells the calls on which a candidate gives the GPU the same work as the current best, so that it cannot lose."""

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks.predictions import differ
from kernelhone.evidence import Launch, Probe, Site
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.measure.worker_pool import Version, call_of


def _has_same_operations(case: GateInput, site: Site, probe: Probe) -> bool:
    call = call_of(site, probe)
    old, new = (side.runner.operations(call, with_shapes=True) for side in (case.current_best, case.candidate_version))
    return old == new


def _launches_by_config(case: GateInput, side: Version, site: Site, probe: Probe) -> list[list[Launch]] | None:
    """The call's launches under each configuration of its autotuners, or None if the call fails."""
    (first,) = side.compiler.compile([(call_of(site, probe), None)])
    if first.fault and first.fault.kind != "compile":
        return None
    probes = [probe.model_copy(update={"autotune_config": number}) for number in range(max(1, first.autotune_configs))]
    compiled = side.compiler.compile([(call_of(site, variant), None) for variant in probes], describe=True)
    # An autotuner skips a configuration that does not fit the device.
    return [
        [describe(launch, case.profile.device) for launch in one.launches] for one in compiled if not one.fault
    ] or None


def runs_the_same(case: GateInput, probe: Probe) -> bool:
    """Whether both sides launch the same code with the same arguments, among the same tensor operations.

    Each side's autotuners choose for themselves, so it is enough that they choose among the same configurations.
    """
    site = next(site for site in case.sites if any(capture.id == probe.capture for capture in site.captures))
    old, new = (_launches_by_config(case, side, site, probe) for side in (case.current_best, case.candidate_version))
    if not (old and new) or len(old) != len(new) or any(map(differ, old, new)):
        return False
    return _has_same_operations(case, site, probe)


def only_widens_autotuning(case: GateInput, site: Site, probe: Probe) -> bool:
    """Whether the candidate's autotuners have more choices than before and lose none, and nothing else differs."""
    if not case.candidate_version.is_autotuned(site, case.profile.device):
        return False
    try:
        old, new = (side.compiler.choices(call_of(site, probe)) for side in (case.current_best, case.candidate_version))
        is_widened = old != new and len(old) == len(new) and all(map(set.issubset, old, new))
        return is_widened and _has_same_operations(case, site, probe)
    except SandboxError:
        return False
