"""The search checks results and memory as it goes, and proposes changes to several kernels as one."""

import math

import pytest

from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.evals.judge.checks import memory
from kernelhone.evidence import SiteCost
from kernelhone.records import GateResult
from tests.agent.proposers.contexts import context_for
from tests.harness import harness_for
from tests.repos import HEADER

OPS = (
    HEADER
    + """

@triton.jit
def sums_kernel(x_ptr, sums_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + at, mask=at < n, other=0)))


@triton.jit
def scaled_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def group_sums(x):
    n, sums = x.numel(), x.new_zeros(64)
    block = 64
    sums_kernel[(triton.cdiv(n, block),)](x, sums, n, block)
    return sums


def both(x):
    n, y = x.numel(), torch.empty_like(x)
    sums = x.new_empty(triton.cdiv(n, 64))
    sums_kernel[(len(sums),)](x, sums, n, 64)

    # The two launches are far enough apart for their edits to merge.
    scaled_kernel[(triton.cdiv(n, 64),)](x, y, n, 64)
    return sums, y


def chunked(x):
    y, chunk_size = torch.empty_like(x), 32
    for start in range(0, x.numel(), chunk_size):
        part = x[start : start + chunk_size]
        scratch = x.new_empty(chunk_size << 15)
        scaled_kernel[(triton.cdiv(len(part), 64),)](part, y[start:], len(part), 64)
        del scratch
    return y
"""
)
MAIN = "import ops, torch\nfor site in (ops.group_sums, ops.both, ops.chunked):\n    site(torch.randn(512, device=ops.DEVICE))\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("screening"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


def propose(context):
    return BuiltinProposer(print, uses_tuning_cache=False).propose(context)


def best_with_one_warp(launch):
    return 100 + 20 * math.log2(launch.compiled.num_warps)


def test_faster_block_that_changes_the_result_is_not_proposed(harness):
    context = context_for(harness, lambda launch: best_with_one_warp(launch) * launch.programs, site="group_sums")
    assert propose(context).origin.choice == {"BLOCK": 64, "num_warps": 1}


def test_chunk_grows_only_as_far_as_memory_may(harness):
    context = context_for(harness, lambda launch: 100, "host-constants", site="chunked")
    # Each element of a chunk takes 128 KB, and 20 MB more are allowed.
    assert propose(context).origin.choice == {"chunk_size": 128}


def test_judge_holds_a_proposal_to_the_limit_on_memory_and_only_tells_a_user(harness, monkeypatch):
    record = propose(context_for(harness, lambda launch: 100, "host-constants", site="chunked")).record
    monkeypatch.setattr(harness.profile, "peak_device_bytes", 250 << 20)
    sources = harness.edited("ops.py", "(x), 32", "(x), 256")
    proposed, users = (harness.case(sources, given) for given in (record, None))
    for case in (proposed, users):
        case.candidate.checked_sites = ["ops.py:chunked"]
    assert "28 MB more memory at its peak, which is 11.2%" in memory.rule(proposed).reason
    assert memory.rule(users) is None and "28 MB more" in users.candidate.warnings[0]


def test_changes_to_two_kernels_are_one_candidate_until_such_a_one_has_failed(harness):
    together = propose(context_for(harness, best_with_one_warp, site="both"))
    assert together.sources["ops.py"].count(b"num_warps=1") == 2
    assert together.record.predicted_effect.ratio == pytest.approx(1.4)
    ruling = GateResult(verdict="rejected", gate="time_alone", reason="")
    failure = harness.case({}).candidate.model_copy(update={"origin": together.origin, "ruling": ruling})
    alone = propose(context_for(harness, best_with_one_warp, site="both", candidates=[failure]))
    assert alone.sources["ops.py"].count(b"num_warps=1") == 1


@pytest.mark.parametrize(("share", "is_proposed"), [(0.5, True), (0.001, False)])
def test_gain_must_be_worth_its_lines(harness, monkeypatch, share, is_proposed):
    site = harness.site("group_sums")
    monkeypatch.setattr(site, "cost", SiteCost(kernels_us={"sums_kernel": 140}, others_us={}, host_us=1))
    monkeypatch.setattr(site, "share", share)
    assert hasattr(propose(context_for(harness, best_with_one_warp, site="group_sums")), "sources") is is_proposed
