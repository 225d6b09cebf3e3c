"""Contexts for the built-in proposer, with a real compiler. The times are made up, by a rule that each test gives."""

import dataclasses

from kernelhone.agent.proposers.base import ProposalContext
from kernelhone.agent.proposers.site_access import SiteTester, SourceReader
from kernelhone.evidence import Ceilings
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.measure.worker_pool import Version
from kernelhone.ledger import Screening
from kernelhone.records import UserRequest
from kernelhone.sandbox.protocol import Times
from kernelhone.skills.loader import read_skills
from tests.kernels.rewrites.cases import site_view_of


class MadeUpTimer:
    """Stands in for a worker on a GPU. A call takes as long as `time_us` says of its launches, added up."""

    def __init__(self, harness, time_us):
        self._harness, self._time_us, self._known = harness, time_us, {}
        self.compile = harness.workers.baseline.compiler.compile

    def run(self, call, variant):
        return self._harness.workers.candidate({}).runner.run(call, variant=variant)

    def peak_bytes(self, call, variant):
        return self._harness.workers.candidate({}).runner.peak_bytes(call, variant)

    def warm_up(self, call, variant=None, keeps_choices=False):
        return self.time(call, 3, 0, variant)

    def time(self, call, calls, lead_us, variant=None):
        if (key := (call.model_dump_json(), variant)) not in self._known:
            (result,) = self.compile([(call, variant)], describe=True)
            self._known[key] = [describe(launch, self._harness.profile.device) for launch in result.launches]
        return Times(device_us=[sum(map(self._time_us, self._known[key]))] * calls, host_us=[1] * calls)


def context_for(
    harness,
    time_us,
    names="launch-options",
    candidates=(),
    skips=(),
    policy="safe",
    out_of_time=False,
    screening=None,
    site="",
):
    """The proposer tries the rewrites in `names`, and the configurations that it times are counted in `screening`."""
    ceilings = Ceilings(copy_bytes_per_s=1, matrix_flops_per_s=1, vector_flops_per_s=1)
    site_view = site_view_of(harness, site or harness.profile.sites[0].root.name, policy=policy, ceilings=ceilings)
    profile = harness.profile.model_copy(update={"device": site_view.device})
    run = harness.run.model_copy(update={"screening": screening or Screening()})
    reader, worker = SourceReader(harness.ledger), MadeUpTimer(harness, time_us)
    current_best = Version({}, worker, worker)
    return ProposalContext(
        site_view=site_view,
        profile=profile,
        skills=[dataclasses.replace(read_skills(None)[0], rewrites=names.split())],
        candidates=list(candidates),
        skips=list(skips),
        user_request=UserRequest(),
        reader=reader,
        tester=SiteTester(site_view, profile, run, harness.workers, current_best, lambda: out_of_time),
    )
