import pytest

from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.kernels.scratch.scratch_repo import find_sample
from kernelhone.records import Candidate, Origin
from tests.agent.proposers.contexts import context_for
from tests.harness import harness_for

SOURCE = find_sample("distillation").read_text()


@pytest.mark.no_gpu
def test_fusion_that_spills_is_judged_whatever_won_before_it(tmp_path):
    origin = Origin(
        proposer="built-in", move="launch-options of _log_softmaxes_kernel in distillation", function="distillation"
    )
    win = Candidate(number=1, site="", title="", origin=origin, record=None, diff="", files={}, passed=["mechanism"])
    with harness_for(tmp_path, {"main.py": SOURCE}) as harness:
        for wins in ([], [win]):
            proposal = BuiltinProposer(print).propose(context_for(harness, lambda launch: 100, "merged-launches", wins))
            ruling = harness.judge(proposal.sources, record=proposal.record).ruling
            assert (ruling.verdict, ruling.gate) == ("rejected", "falsifier")
            assert "spill_bytes > baseline" in ruling.reason


@pytest.mark.slow
def test_fusion_that_loses_has_its_figure_beside_that_of_a_better_variant(tmp_path):
    def time_us(launch):
        return 250 if "fused" in launch.kernel.name else 100

    with harness_for(tmp_path, {"main.py": SOURCE.replace("32000", "2000")}) as harness:
        both, only_fusion = (
            BuiltinProposer(print).propose(context_for(harness, time_us, names)).why
            for names in ("merged-launches launch-options", "merged-launches")
        )
    best, fusion = both.split("; ")
    assert "gives 1.000×: num_warps=" in best
    assert fusion.startswith("a fusion gives 0.800×: merge _log_softmaxes_kernel")
    assert only_fusion.count("0.800×") == 1
