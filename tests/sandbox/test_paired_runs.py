import pytest

from kernelhone.evals.judge.stages.end_to_end import read_pair
from kernelhone.kernels.profiling.instrumentation import instrumented_sources
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.sandbox.requests import Pairing
from tests.harness import harness_for
from tests.repos import ADD

MAIN = """\
import os, sys, torch
from ops import DEVICE, add

x = torch.randn(64, device=DEVICE)
for step in range(8):
    add(x, x)
    with open({log!r}, "a") as log:
        print(os.getpid(), step, file=log)
"""


@pytest.mark.parametrize("take_turns", [True, False])
def test_one_side_steps_at_a_time(tmp_path, take_turns):
    log = tmp_path / "logs/steps.log"
    files = {"ops.py": ADD, "main.py": MAIN.format(log=str(log))}
    with harness_for(tmp_path / "repo", files, isolation=False, writable=[log.parent]) as harness:
        assert (harness.profile.clock.mode, harness.profile.clock.steps) == ("steps", 8)
        log.unlink()
        marked = instrumented_sources(Codebase(harness.workspaces.base), harness.profile.clock.marks)
        (runs,) = harness.executor.time_pairs(marked, marked, Pairing("steps", [3, 5, 7], take_turns, [False]))
    lines = [line.split() for line in log.read_text().splitlines()]
    # Both take the first step at once, and likewise those after the last stop, since these are not timed.
    later = [pid for pid, step in lines if step != "0"]
    order = "".join("a" if pid == later[0] else "b" for pid in later)
    assert order[:10] == ("abbbaaaabb" if take_turns else "aaaaaaabbb")
    assert [turn.steps for turn in runs[1].turns if turn.kind == "step"] == [3, 5, 7]
    assert min(read_pair("steps", *runs)) > 0
