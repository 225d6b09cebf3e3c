"""Gives each capture its input domain, with what the user's settings state about it."""

import weakref

from kernelhone.errors import InputError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evidence import Capture, Probe, Profile, Site
from kernelhone.kernels.domain.description import describe
from kernelhone.kernels.domain.inference import Domain, Inference, Stated
from kernelhone.kernels.domain.source import SourceEvidence
from kernelhone.kernels.domain.tensors import observe
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.settings import Settings

# A domain is the baseline's, so it holds for every candidate that the same workers check.
_inferred = weakref.WeakKeyDictionary[WorkerPool, dict[tuple[str, str], Domain]]()


def _stated(case: GateInput, site: Site) -> Stated:
    return case.settings.domain.get(site.id) or case.settings.domain.get(site.root.name) or {}


def unknown_sites(settings: Settings, profile: Profile) -> list[str]:
    """The names in the setting `domain` that match no site. That is no error, since workloads share their settings."""
    return sorted(settings.domain.keys() - {name for site in profile.sites for name in (site.id, site.root.name)})


def prepare_tensors(case: GateInput, site: Site) -> None:
    """Makes sure that each captured tensor has its domain, as the settings narrow or widen it."""
    if not all(capture.domains for capture in site.captures):
        # The run was profiled by a release that did not infer domains.
        observe(site, case.workers)
    known = {name for capture in site.captures for name in [*capture.options, *(item.name for item in capture.domains)]}
    for name, stated in _stated(case, site).items():
        if name not in {*known, "dtypes"}:
            raise InputError(
                f"the setting `domain` names `{name}`, which is no argument of `{site.root.name}`",
                f"Its arguments are: {', '.join(sorted(known))}.",
            )
        for tensor in (tensor for capture in site.captures for tensor in capture.domains if tensor.name == name):
            if isinstance(stated, list):
                tensor.special = [value for value in stated if isinstance(value, int)]
            else:
                tensor.kind = stated


def domain_of(case: GateInput, site: Site, capture: Capture, base: Probe) -> Domain:
    """The capture's domain. The site keeps that of its first such capture in words."""
    known, stated = _inferred.setdefault(case.workers, {}), _stated(case, site)
    if (key := (capture.id, repr(stated))) not in known:
        case.log(f"    inferring the input domain of {site.root.name}")
        source = SourceEvidence(Codebase(case.base), site)
        known[key] = Inference(case.workers, site, base, source, stated).infer()
    site.domain = site.domain or describe(capture, known[key])
    return known[key]
