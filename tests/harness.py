"""The judge's harness, with what tests need to make candidates for it."""

import sys

from kernelhone.evals.judge import gates
from kernelhone.evals.judge.checks.predictions import Contrast
from kernelhone.evals.suites import harness
from kernelhone.evidence import Probe
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.settings import Settings
from tests.repos import make_repo, replaced


class Harness(harness.JudgeHarness):
    def site(self, name):
        return next(site for site in self.profile.sites if site.root.name == name)

    def site_view(self, name):
        site = self.site(name)
        return SiteView.of(self.workers.baseline, self.workers, site, self.profile.device)

    def launches(self, name, sources=None):
        """The launches of the site's first capture, compiled and disassembled."""
        site = self.site(name)
        job = (call_of(site, Probe(capture=site.captures[0].id)), self.executor.variant(sources) if sources else None)
        (result,) = self.workers.baseline.compiler.compile([job], describe=True, sass=True)
        assert result.launches, result.fault
        return [describe(launch, self.profile.device) for launch in result.launches]

    def refuted(self, sources, record):
        """The record's predictions that the generated code does not bear out."""
        case = self.case(sources, record)
        gates.run_gate("scope", case)
        contrast = Contrast(case, sass=True)
        outcomes = [(prediction, *contrast.holds(prediction)) for prediction in record.predicted_evidence]
        return [f"{prediction} ({figures})" for prediction, holds, figures in outcomes if not holds]

    def edited(self, file, *pairs):
        return {file: replaced((self.repo / file).read_text(), *pairs).encode()}


def harness_for(folder, files, script="main.py", **settings):
    return Harness(make_repo(folder, files), [sys.executable, script], Settings(**settings)).opened()
