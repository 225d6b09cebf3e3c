import subprocess
import sys

import pytest

from kernelhone.agent.proposers.base import Proposal
from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.agent.proposers.rules.record import record_of
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.checks.representatives import representatives
from kernelhone.evidence import Probe, Symbol
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.config import launch_options
from kernelhone.kernels.rewrites.host import dispatch
from kernelhone.kernels.scratch.scratch_repo import find_sample
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.variants import alternatives
from kernelhone.kernels.tuning.guard_selection import Tuned
from tests.agent.proposers.contexts import context_for
from tests.conftest import has_gpu
from tests.harness import harness_for
from tests.repos import environment

SOURCE = find_sample("convolution").read_text()
LAUNCH = "bias.contiguous(), y, n_channels, height * width, BLOCK_SIZE=1024"
AGREEMENT = """
import os
import torch
from kernelhone.sandbox.worker.triton_compat import interpreter
if "TRITON_INTERPRET" in os.environ:
    interpreter.bridge_interpreter()
from kernelhone.kernels.samples import convolution, ternary_matmul
for sample, in_torch, error in (
    (convolution, convolution.convolution_in_torch, 1e-2),
    (ternary_matmul, ternary_matmul.ternary_matmul_in_torch, 0),
):
    call = sample.make_inputs()[0]
    for algorithm in sample.VARIANTS:
        torch.testing.assert_close(algorithm(*call), in_torch(*call), rtol=error, atol=error)
"""


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("dispatch"), {"main.py": SOURCE}) as opened:
        yield opened


def test_every_algorithm_of_a_sample_agrees_with_pytorch():
    variables = environment(**{} if has_gpu() else {"TRITON_INTERPRET": "1"})
    result = subprocess.run([sys.executable, "-c", AGREEMENT], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def direct_wins_with_few_channels(launch):
    if launch.kernel.name != "_direct_kernel":
        return 100
    return 50 if launch.scalars["C"] <= 3 else 200


@pytest.mark.no_gpu
@pytest.mark.slow
def test_shapes_on_which_another_algorithm_wins_go_to_it_and_the_rest_keep_the_default(harness):
    proposal = BuiltinProposer(print).propose(context_for(harness, direct_wins_with_few_channels, "dispatch"))
    assert isinstance(proposal, Proposal), proposal
    guard = proposal.record.guard_and_fallback
    assert proposal.title == "use directly where it is faster"
    assert "weight.shape[2] % 2 == 1" in guard and "<=" in guard
    assert "x.shape[3] <= 14" in guard, "no wider image was timed"
    assert harness.judge(proposal.sources, "falsifier", proposal.record).ruling is None
    case, site = harness.case(proposal.sources), harness.site("convolution")
    for capture in site.captures:
        assert Checker(case).check(site, Probe(capture=capture.id), case.candidate_version.runner.run) is None
    launches = case.candidate_version.launches(site, harness.profile.device)
    by_channels = {capture.tensors[0].shape[1]: launches[capture.id][0].kernel.name for capture in site.captures}
    assert by_channels == {2: "_direct_kernel", 5: "_bias_relu_kernel"}


@pytest.mark.slow
@pytest.mark.no_gpu
def test_proposed_dispatch_is_correct_on_every_probe(harness):
    proposal = BuiltinProposer(print).propose(context_for(harness, direct_wins_with_few_channels, "dispatch"))
    judged = harness.judge(proposal.sources, record=proposal.record)
    assert judged.correct, judged.ruling


@pytest.mark.no_gpu
@pytest.mark.parametrize(("direct_us", "is_proposed"), [(50, True), (90, False)])
def test_light_call_gets_its_own_algorithm_if_that_is_far_ahead(harness, direct_us, is_proposed):
    def time_us(launch):
        if launch.kernel.name == "_direct_kernel":
            return direct_us if launch.scalars["C"] <= 3 else 200_000
        return 100_000 if launch.programs == 2 * 6 else 100

    assert (
        isinstance(BuiltinProposer(print).propose(context_for(harness, time_us, "dispatch")), Proposal) is is_proposed
    )


def dispatched(harness, rival, bounds):
    rewrite = next(rewrite for rewrite in dispatch.find(harness.site_view("convolution")) if rival in rewrite.key)
    return rewrite.edit({}, Guard(bounds)), record_of(rewrite, Tuned({}, Guard(bounds), None, 0))


@pytest.mark.no_gpu
@pytest.mark.parametrize("channels", [(None, 3), (4, None)], ids=["lighter call", "heavier call"])
@pytest.mark.parametrize("rival", ["directly", "by_im2col"])
def test_rival_is_not_refuted_for_sharing_the_kernels_of_the_default(harness, rival, channels):
    sources, record = dispatched(harness, rival, {"x.shape[1]": channels})
    judged = harness.judge(sources, until="falsifier", record=record)
    assert (judged.ruling, judged.unchecked) == (None, [])


@pytest.mark.no_gpu
def test_path_that_only_a_lighter_call_takes_is_probed_too(harness):
    # No constant stands in this guard, so no probe of the heavier call is steered into it.
    guarded = (
        "    if weight.shape[2] > weight.shape[0] and weight.shape[2] & 1:\n        return by_fft(x, weight, bias{})\n"
    )
    first = '    y = functional.conv2d(x, weight, padding="same").contiguous()\n'
    right = harness.case(harness.edited("main.py", first, guarded.format("") + first))
    assert representatives(right, site := harness.site("convolution")) == site.captures
    wrong = harness.judge(harness.edited("main.py", first, guarded.format(".clamp(max=4)") + first))
    assert wrong.correct is False and "4×2×5×5]: large values" in wrong.ruling.reason


@pytest.mark.no_gpu
def test_algorithm_that_spreads_an_infinite_input_is_correct_where_no_caller_passes_one(harness):
    sources, record = dispatched(harness, "by_fft", {"x.shape[1]": (4, None)})
    assert harness.judge(sources, record=record).correct is True
    assert "-inf" not in harness.site("convolution").domain["x"]


@pytest.mark.no_gpu
def test_calls_that_a_candidate_changes_alike_share_one_capture(harness):
    case = harness.case(harness.edited("main.py", LAUNCH, LAUNCH.replace("1024", "2048")))
    assert representatives(case, site := harness.site("convolution")) == site.captures[:1]


@pytest.mark.no_gpu
def test_dispatch_that_no_call_takes_is_refuted(harness):
    sources, record = dispatched(harness, "directly", {"x.shape[1]": (100, None)})
    assert "launches >= baseline in _bias_relu_kernel" in harness.judge(sources, "falsifier", record).ruling.reason


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def a(x): ...\ndef b(x): ...\nALGORITHMS = {'a': a, 'b': b}", ["b"]),
        ("def a(x): ...\ndef b(x): ...\nACTIVATIONS = (a, b)", []),
        ("def a(x): ...\ndef b(x, y): ...\nVARIANTS = (a, b)", []),
        ("def a(x): ...\ndef b(x): return a(x)\nVARIANTS = (a, b)", []),
        ("def a(x): ...\ndef b(x): ...\ndef c(x): ...\nVARIANTS = (b, c)", []),
    ],
)
def test_only_functions_listed_beside_the_site_and_like_it_are_its_rivals(tmp_path, source, found):
    code = Codebase(tmp_path, {"f.py": source.encode()})
    assert [rival.name for rival in alternatives(code, Symbol(file="f.py", name="a"))] == found


@pytest.mark.no_gpu
def test_block_that_is_both_sides_of_a_tile_counts_twice_against_the_registers(tmp_path):
    main = "import ternary\nternary.on_tensor_cores(*ternary.make_inputs()[0])\n"
    with harness_for(tmp_path, {"main.py": main, "ternary.py": find_sample("ternary_matmul").read_text()}) as harness:
        rewrite = next(
            rewrite
            for rewrite in launch_options.find(harness.site_view("on_tensor_cores"))
            if "BLOCK" in rewrite.search_space
        )
    assert [rewrite.fits_registers(rewrite.current | {"BLOCK": size}) for size in (64, 256, 1024)] == [
        True,
        False,
        False,
    ]
    assert all(seed["BLOCK"] <= 128 for seed in rewrite.seeds)
