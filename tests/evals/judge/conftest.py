import contextlib

import pytest

from kernelhone.evals.judge.checks import large_inputs
from kernelhone.evals.judge.probing.plan import Plan
from kernelhone.evals.judge.stages import correctness
from tests.evals.judge.workload import FILES
from tests.harness import harness_for


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("judge"), FILES) as opened:
        yield opened


@pytest.fixture
def keep_probes(monkeypatch):
    """Makes the correctness gate quick, for a test that is about only a part of it.

    The gate still tries captured and fresh values, thresholds, autotune configurations and repeated calls. Of the other
    probes it keeps those that `is_kept` accepts. It skips the oversized calls and the `CHECKS`.
    """

    def keep(is_kept):
        one_change_each = Plan.one_change_each
        monkeypatch.setattr(Plan, "one_change_each", lambda plan: list(filter(is_kept, one_change_each(plan))))
        monkeypatch.setattr(Plan, "combined", lambda *_: [])
        monkeypatch.setattr(correctness, "CHECKS", [])
        monkeypatch.setattr(large_inputs, "check", lambda *_: None)
        monkeypatch.setattr(large_inputs, "compiling_ahead", lambda *_: contextlib.nullcontext())

    return keep


@pytest.fixture
def few_probes(keep_probes):
    keep_probes(lambda _: False)
