import math

import pytest

import kernelhone
from kernelhone.agent.proposers.base import Proposal
from kernelhone.agent.proposers.rules.choosing import leaders
from kernelhone.agent.proposers.rules.proposer import BuiltinProposer
from kernelhone.agent.proposers.rules.timing_cache import save_baseline_times
from kernelhone.errors import WorkerLostError
from kernelhone.evidence import Probe
from kernelhone.kernels.rewrites.config import launch_options
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.tuning.evaluate import Variant
from kernelhone.kernels.tuning.guard_selection import worth_judging
from kernelhone.ledger import Screening
from kernelhone.records import Candidate, GateResult, Interval, ShapeTiming
from tests.agent.proposers.contexts import context_for
from tests.harness import harness_for
from tests.repos import ADD, HEADER

OPS = (
    HEADER
    + """

@triton.jit
def centre_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * n + cols, mask=cols < n, other=0)
    tl.store(y_ptr + tl.program_id(0) * n + cols, x - tl.sum(x) / n, mask=cols < n)


def centre(x):
    n_rows, n = x.shape
    y = torch.empty_like(x)
    centre_kernel[(n_rows,)](x, y, n, BLOCK=triton.next_power_of_2(n))
    return y
"""
)
MAIN = "import torch\nimport ops\n\nops.centre(torch.randn(64, 48, device=ops.DEVICE))\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("builtin"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


def doublings_from(value, best):
    return abs(math.log2(value / best))


def best_with_one_warp(launch):
    return 100 + 20 * doublings_from(launch.compiled.num_warps, 1)


def best_with_four_rows(launch):
    return (
        50 + 20 * doublings_from(launch.scalars.get("ROWS", 1), 4) + 10 * doublings_from(launch.compiled.num_warps, 2)
    )


def failure(proposal, gate, correct):
    ruling = GateResult(verdict="rejected", gate=gate, reason="")
    fields = {"title": "", "record": None, "diff": "", "files": {}}
    return Candidate(number=1, site="", origin=proposal.origin, ruling=ruling, correct=correct, **fields)


def test_search_finds_the_best_structure_and_its_best_options_without_trying_all(harness):
    screening = Screening()
    context = context_for(harness, best_with_four_rows, "several-rows launch-options", screening=screening)
    proposal = BuiltinProposer(print).propose(context)
    assert proposal.origin.choice == {"rows": 4, "num_warps": 2}
    assert proposal.record.predicted_effect.ratio == pytest.approx(2)
    assert 0 < screening.configurations < 8 * 6 / 1.5
    assert harness.judge(proposal.sources, record=proposal.record).correct


def test_guard_leaves_out_the_shapes_on_which_other_warps_lose(harness):
    def time_us(launch):
        return 100 + 20 * doublings_from(launch.compiled.num_warps, 1 if launch.scalars["n"] < 150 else 4)

    proposal = BuiltinProposer(print).propose(context_for(harness, time_us))
    assert "num_warps=1 if n <= 64 else 4" in proposal.sources["ops.py"].decode()


def test_change_that_loses_on_both_sides_of_one_exact_shape_is_not_proposed(harness):
    (own,) = harness.site("centre").captures[0].launches

    def time_us(launch):
        is_own = (launch.scalars["n"], launch.grid) == (48, own.grid)
        return 100 + 20 * doublings_from(launch.compiled.num_warps, 1 if is_own else 4)

    assert "no guard can tell" in BuiltinProposer(print).propose(context_for(harness, time_us)).why


def test_site_is_closed_once_a_search_has_found_nothing(harness):
    proposer = BuiltinProposer(print)
    first = proposer.propose(context_for(harness, lambda launch: 99 if launch.compiled.num_warps == 2 else 100))
    assert first.move and "1.010×: num_warps=2" in first.why
    screening = Screening()
    again = context_for(harness, best_with_one_warp, skips=[first], screening=screening)
    assert (proposer.propose(again).move, screening.configurations) == ("", 0)


def test_skipped_search_is_made_again_after_a_win_however_the_skip_is_worded(harness):
    skip = BuiltinProposer(print).propose(context_for(harness, lambda launch: 100))
    skips = [skip.model_copy(update={"move": "other words"})]
    win = harness.case({}).candidate.model_copy(update={"passed": ["mechanism"]})
    proposer = BuiltinProposer(print, uses_tuning_cache=False)
    assert proposer.propose(context_for(harness, best_with_one_warp, skips=skips)).move == ""
    assert (
        proposer.propose(context_for(harness, best_with_one_warp, candidates=[win], skips=skips)).title == "num_warps=1"
    )


def test_variant_that_kills_its_worker_costs_only_itself(harness):
    def time_us(launch):
        if launch.compiled.num_warps == 1:
            raise WorkerLostError("an illegal access")
        return best_with_one_warp(launch)

    assert BuiltinProposer(print).propose(context_for(harness, time_us)).origin.choice == {"num_warps": 2}


def test_structure_that_was_wrong_gives_way_to_the_next_best_with_nothing_timed_twice(harness):
    proposer, names = BuiltinProposer(print), "several-rows launch-options"
    wrong = failure(proposer.propose(context_for(harness, best_with_four_rows, names)), "correctness", correct=False)
    screening = Screening()
    context = context_for(harness, best_with_four_rows, names, candidates=[wrong], screening=screening)
    assert (proposer.propose(context).title, screening.configurations) == ("num_warps=2", 0)


def test_policy_exact_leaves_out_what_reorders_a_sum(harness):
    context = context_for(harness, best_with_four_rows, "several-rows", policy="exact")
    assert BuiltinProposer(print).propose(context).why == "no built-in rewrite fits it"


def test_nothing_is_compiled_once_the_budget_is_spent(harness):
    screening = Screening()
    context = context_for(harness, best_with_one_warp, out_of_time=True, screening=screening)
    assert (BuiltinProposer(print).propose(context).why, screening.configurations) == ("the budget ran out", 0)


def test_rewrite_that_breaks_on_a_source_is_named_and_the_others_go_on(harness, monkeypatch, capsys):
    monkeypatch.setitem(REWRITES, "broken", lambda site_view: [][0])
    assert isinstance(
        BuiltinProposer(print).propose(context_for(harness, best_with_one_warp, "broken launch-options")), Proposal
    )
    assert "the rewrite `broken` failed on this source" in capsys.readouterr().out


def test_second_run_times_under_a_third_of_the_variants_and_chooses_the_same(harness):
    def search(uses_tuning_cache):
        screening = Screening()
        context = context_for(harness, best_with_four_rows, "several-rows launch-options", screening=screening)
        assert BuiltinProposer(print, uses_tuning_cache).propose(context).origin.choice == {"rows": 4, "num_warps": 2}
        return screening.configurations

    first, second, uncached = search(True), search(True), search(False)
    assert 0 < second < first / 3 and uncached == first


def test_times_from_another_device_are_not_used(harness):
    here, elsewhere = Screening(), Screening()
    BuiltinProposer(print).propose(context_for(harness, best_with_one_warp, screening=here))
    context = context_for(harness, best_with_one_warp, screening=elsewhere)
    context.site_view.device.name = "another"
    BuiltinProposer(print).propose(context)
    assert here.configurations == elsewhere.configurations > 0


def test_times_that_the_judge_took_serve_an_estimate(harness):
    site, one = harness.site("centre"), Interval(ratio=1, low=1, high=1, samples=8)
    candidate = harness.case({}).candidate
    for sizes, time_us in (({}, 105), ({64: 256}, 405)):
        probe = Probe(capture=site.captures[0].id, sizes=sizes)
        candidate.timings.append(
            ShapeTiming(probe=probe, baseline_us=time_us, candidate_us=1, candidate_host_us=1, speedup=one)
        )
    save_baseline_times(candidate, [site], harness.code, harness.profile.device)
    found = kernelhone.estimate("centre", (128, 48))
    assert (found.time_us, found.measured_shapes, found.error) == (205, 2, 0)


STREAM = (
    HEADER
    + """

@triton.jit
def sums_kernel(x_ptr, y_ptr, n_rows, n, BLOCK: tl.constexpr):
    cols, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for row in range(n_rows):
        total += tl.load(x_ptr + row * n + cols, mask=cols < n, other=0)
    tl.store(y_ptr + cols, total, mask=cols < n)


def sums(x):
    n_rows, n = x.shape
    y = x.new_empty(n)
    sums_kernel[(1,)](x, y, n_rows, n, BLOCK=triton.next_power_of_2(n), num_warps=32)
    return y


sums(torch.randn(8, WIDTH, device=DEVICE))
"""
)


@pytest.mark.parametrize(("width", "widest"), [(4096, 16384), (512, 2048)])
def test_pipeline_is_kept_to_the_widths_at_which_its_buffers_were_seen_to_fit(tmp_path, width, widest):
    def time_us(launch):
        return 50 + doublings_from(launch.compiled.num_warps, 32) if launch.compiled.async_copies else 100

    with harness_for(tmp_path, {"main.py": STREAM.replace("WIDTH", str(width))}) as harness:
        proposal = BuiltinProposer(print).propose(context_for(harness, time_us, "pipelining"))
    assert f"n <= {widest}" in proposal.sources["main.py"].decode()


def test_guard_leaves_out_a_short_call_that_loses_a_fraction_of_a_microsecond(harness):
    def time_us(launch):
        old_us, new_us = (4.5, 4.7) if launch.programs < 16 else (100, 50)
        return new_us if launch.compiled.num_warps == 1 else old_us

    assert (
        "num_warps=1 if n_rows >= 16 and n <= 256 else 4"
        in BuiltinProposer(print).propose(context_for(harness, time_us)).sources["ops.py"].decode()
    )


def test_gain_on_calls_that_are_a_sliver_of_the_site_is_not_judged(harness):
    (rewrite,) = launch_options.find(harness.site_view("centre"))
    sliver = Variant(rewrite, {}, times_us={"small": (10, 5)})
    assert worth_judging([sliver, Variant(rewrite, {}, times_us={"small": (10, 10), "large": (100, 100)})]) == [sliver]
    assert not worth_judging([sliver, Variant(rewrite, {}, times_us={"small": (10, 10), "large": (1000, 1000)})])


@pytest.mark.parametrize(("new_us", "first"), [(79.9, "launch-options"), (70, "several-rows")])
def test_longer_patch_leads_only_if_its_lead_is_worth_its_lines(harness, new_us, first):
    site_view = harness.site_view("centre")
    site_view.device = site_view.device.model_copy(update={"sm_count": 1})
    (long,), (short,) = (REWRITES[name](site_view) for name in ("several-rows", "launch-options"))
    variants = [
        Variant(long, long.seeds[0], times_us={"call": (100, new_us)}),
        Variant(short, short.current | {"num_warps": 1}, times_us={"call": (100, 80)}),
    ]
    assert [rewrite.name for rewrite in leaders(variants, 100)] == [first]


@pytest.mark.parametrize(
    ("width", "guard"),
    [(48, "n <= 512"), (600, "128 <= n <= 8192"), (2048, "n >= 512")],
)
def test_guard_ends_near_the_widths_that_were_timed_though_none_of_them_lost(tmp_path, width, guard):
    main = MAIN.replace("64, 48", f"16, {width}")
    with harness_for(tmp_path, {"ops.py": OPS, "main.py": main}) as harness:
        proposal = BuiltinProposer(print).propose(
            context_for(harness, lambda launch: 100 + 20 * doublings_from(launch.compiled.num_warps, 8))
        )
        assert f"num_warps=8 if {guard} else 4" in proposal.sources["ops.py"].decode()
        assert harness.judge(proposal.sources, record=proposal.record).correct


def test_guard_of_a_kernel_that_sees_no_rows_tests_no_width(tmp_path):
    main = "import torch\nimport ops\n\nops.add(*torch.randn(2, 16, 600, device=ops.DEVICE))\n"
    with harness_for(tmp_path, {"ops.py": ADD, "main.py": main}) as harness:
        proposal = BuiltinProposer(print).propose(context_for(harness, best_with_one_warp))
    assert proposal.record.guard_and_fallback == "None: it applies to every call."


TILES = (
    HEADER
    + """

@triton.jit
def scores_kernel(q_ptr, k_ptr, y_ptr, ROWS: tl.constexpr, HEAD: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    tl.store(y_ptr + rows, tl.sum(tl.dot(tl.load(q_ptr + at), tl.trans(tl.load(k_ptr + at))), 1))


def scores(q, k):
    y = q.new_empty(len(q), dtype=torch.float32)
    scores_kernel[(len(q) // 16,)](q, k, y, ROWS=16, HEAD=q.shape[1])
    return y


@triton.jit
def sums_kernel(a_ptr, b_ptr, y_ptr, A: tl.constexpr, B: tl.constexpr):
    row = tl.program_id(0)
    a, b = tl.load(a_ptr + row * A + tl.arange(0, A)), tl.load(b_ptr + row * B + tl.arange(0, B))
    tl.store(y_ptr + row, tl.sum(a) + tl.sum(b))


def sums(a, b):
    y = a.new_empty(len(a), dtype=torch.float32)
    sums_kernel[(len(a),)](a, b, y, A=a.shape[1], B=b.shape[1])
    return y


SITE(*torch.randn(2, 64, WIDTH, device=DEVICE).half())
"""
)


@pytest.mark.parametrize(("site", "width"), [("scores", 64), ("sums", 128)], ids=["a matmul", "two rows apart"])
def test_kernel_with_small_tiles_can_get_one_warp(tmp_path, site, width):
    with harness_for(tmp_path, {"main.py": TILES.replace("SITE", site).replace("WIDTH", str(width))}) as harness:
        assert BuiltinProposer(print).propose(context_for(harness, best_with_one_warp)).title == "num_warps=1"
