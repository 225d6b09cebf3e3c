"""The sanitizer's allowance of time. A script stands in for the tool."""

import os

import pytest

from kernelhone import cancel
from kernelhone.evals.judge.checks import sanitizer
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import call_of
from kernelhone.sandbox.protocol import Outcome
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD, write


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"ops.py": ADD, "main.py": RUN_ADD}
    with harness_for(tmp_path_factory.mktemp("sanitizer"), files, isolation=False) as opened:
        yield opened


def memcheck(harness):
    site = harness.site("add")
    calls = {"memcheck": [call_of(site, Probe(capture=site.captures[0].id))]}
    return sanitizer.check(harness.workers, {"ops.py": b"patched"}, calls, [])


def test_hanging_tool_is_listed_as_not_checked(harness, tmp_path, monkeypatch):
    write(tmp_path, {"compute-sanitizer": "#!/bin/sh\nsleep 600\n"})
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with cancel.within(1000, optional_s=0.3):
        assert sanitizer.Finding(unchecked="memcheck: its share of the budget ran out") in memcheck(harness)


def test_fault_that_was_found_is_followed_up_beyond_the_allowance(harness, monkeypatch):
    def inspect(sources, _):
        if sources:
            return Outcome(failure="", output="========= Invalid __global__ read of size 4")
        assert cancel.left_s() > 100
        return Outcome(failure="", output='kernelhone: {"value": null}')

    monkeypatch.setattr(harness.workers, "inspect", inspect)
    with cancel.within(1000, optional_s=100):
        assert memcheck(harness)[0].fault == "memcheck reports: Invalid __global__ read of size 4"
