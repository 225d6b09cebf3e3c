"""Warns where plain PyTorch, which runs on any device, becomes a kernel that fails on CPU tensors."""

import contextlib

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import call_of


def warn(case: GateInput) -> None:
    """It rejects nothing, since only the maintainer knows whether any caller is on the CPU."""
    for site in (site for site in case.sites if not site.kernels):
        call = call_of(site, Probe(capture=site.captures[0].id))
        with contextlib.suppress(SandboxError):
            launches, _ = case.candidate_version.compiler.launches_on_cpu(call)
            if launches and case.workers.baseline.compiler.launches_on_cpu(call) == (0, False):
                case.candidate.warnings.append(
                    f"`{site.root.name}` launches a Triton kernel on CPU tensors too, so a caller on the CPU now fails"
                )
