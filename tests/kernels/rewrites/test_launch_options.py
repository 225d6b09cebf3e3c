"""The rewrites that edit a launch's options and grid, on the many ways to write a launch in `hosts.py`."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.evidence import Probe
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.source.codebase import Codebase
from tests.harness import harness_for
from tests.kernels.rewrites.checks import (
    assert_correct,
    assert_declines,
    assert_judged_correct,
    first_edit,
    launches_of,
)
from tests.kernels.rewrites.goldens import assert_golden
from tests.kernels.rewrites.hosts import FILES, OPS

CASES = {
    "literal_block": ("launch-options", {"BLOCK": 512, "num_warps": 2}),
    "local_block": ("launch-options", {"BLOCK": 512, "num_warps": 2}),
    "constant_block": ("launch-options", {"BLOCK": 512, "num_warps": 4}),
    "meta_block": ("launch-options", {"BLOCK": 512, "num_warps": 2}),
    "shared_grid": ("launch-options", {"BLOCK": 512, "num_warps": 4}),
    "configured_block": ("launch-options", {"BLOCK": 512, "num_warps": 2}),
    "configured_grid": ("launch-options", {"BLOCK": 512, "num_warps": 2}),
    "autotuned": ("launch-options", {"BLOCK": 512, "num_warps": 8}),
    "comprehended": ("launch-options", {"BLOCK": 512, "num_warps": 8}),
    "listed": ("launch-options", {"BLOCK": 512, "num_warps": 8}),
    "matmul": ("launch-options", {"BM": 32, "BK": 64, "num_warps": 4, "num_stages": 4}),
    "wide_rows": ("column-tiles", {"BLOCK": 1024, "num_warps": 4}),
    "gated_rows": ("column-tiles", {"BLOCK": 512, "num_warps": 4}),
    "persistent": ("programs-per-sm", {"programs_per_sm": 4}),
}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("rewrites"), FILES) as opened:
        yield opened


def only_rewrite(harness, site, name):
    (rewrite,) = REWRITES[name](harness.site_view(site))
    return rewrite


def guard_for(rewrite, config):
    """A guard that the captured call passes, and that its smaller probes fail."""
    terms = rewrite.terms_at(Probe(capture=rewrite.site_view.site.captures[0].id), [rewrite.launch], config)
    return Guard({term: (value - 1, None) for term, value in list(terms.items())[:1]})


def edit_for(harness, site, guarded):
    name, config = CASES[site]
    rewrite = only_rewrite(harness, site, name)
    return rewrite.edit(config, guard_for(rewrite, config) if guarded else Guard())


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
@pytest.mark.parametrize("site", CASES)
def test_rewrite_matches_its_golden_diff_and_gives_the_baselines_results(harness, site, guarded):
    sources = edit_for(harness, site, guarded)
    assert_golden(f"{site}_guarded" if guarded else site, OPS, sources["ops.py"])
    assert_correct(harness, site, sources)


@pytest.mark.slow
@pytest.mark.parametrize("site", CASES)
def test_guarded_rewrite_passes_the_judge(harness, site):
    assert_judged_correct(harness, edit_for(harness, site, guarded=True))


@settings(max_examples=40)
@given(st.sampled_from(sorted(CASES)), st.booleans(), st.data())
def test_any_config_edits_only_its_own_site_and_keeps_the_comments(harness, site, guarded, data):
    rewrite = only_rewrite(harness, site, CASES[site][0])
    config = {name: data.draw(st.sampled_from(values)) for name, values in rewrite.search_space.items()}
    sources = rewrite.edit(config, guard_for(rewrite, config) if guarded else Guard())
    edited = sources.get("ops.py", OPS.encode())
    ast.parse(edited)
    assert all(comment in edited for comment in (b"# a guess", b"# elements"))
    after = Codebase(harness.workspaces.base, sources)
    assert edited_symbols(harness.code, after, ["ops.py"]) <= harness.code.reach([harness.site(site).root])


@pytest.mark.parametrize(
    ("site", "tunable"),
    [
        ("local_block", {"BLOCK"}),
        ("block_that_the_grid_ignores", set()),
        ("configured_grid", {"BLOCK"}),
        ("reduced_rows", set()),
        ("persistent", set()),
        ("matmul", {"BM", "BK", "num_stages"}),
    ],
)
def test_only_blocks_that_the_grid_or_a_loop_follows_are_tuned(harness, site, tunable):
    assert only_rewrite(harness, site, "launch-options").search_space.keys() == tunable | {"num_warps"}


@pytest.mark.parametrize(
    ("site", "name", "reason"),
    [
        ("reduced_rows", "column-tiles", "not elementwise with one block for each row"),
        ("persistent", "column-tiles", "not elementwise with one block for each row"),
        ("local_block", "column-tiles", "not elementwise with one block for each row"),
        ("fixed_programs", "programs-per-sm", "the grid does not follow an SM count"),
        ("wide_rows", "programs-per-sm", "the kernel is not persistent"),
    ],
)
def test_rewrite_declines_and_says_why(harness, site, name, reason):
    assert_declines(REWRITES[name](harness.site_view(site)), reason)


def test_block_stays_where_launches_on_one_grid_hand_on_a_result_for_each_program(harness):
    rewrites = REWRITES["launch-options"](harness.site_view("scaled_by_peaks"))
    assert [[*rewrite.search_space] for rewrite in rewrites] == [["num_warps"]] * 2


def test_flag_that_the_host_computes_only_when_it_is_set_is_tested_by_its_condition(harness):
    rewrite = only_rewrite(harness, "gated_rows", "covered-width")
    assert "not dtype" in rewrite.conditions
    assert_correct(harness, "gated_rows", first_edit(rewrite))


def test_long_guard_is_written_once_before_the_launch(harness):
    guard = Guard({"a.shape[0]": (100, 9000), "a.shape[1]": (64, 8192)})
    rewrite = only_rewrite(harness, "matmul", "launch-options")
    sources = rewrite.edit(rewrite.current | {"num_warps": 2, "num_stages": 4}, guard)
    assert_golden("matmul_under_a_long_guard", OPS, sources["ops.py"])
    compiled = launches_of(harness, "matmul", sources)[0].compiled
    assert (compiled.num_warps, compiled.num_stages) == (2, 4)
    assert_correct(harness, "matmul", sources)


def test_tile_that_no_thread_could_hold_is_never_compiled(harness):
    rewrite = only_rewrite(harness, "reduced_rows", "launch-options")
    assert [rewrite.fits_registers({"num_warps": warps}) for warps in (1, 2, 32)] == [False, True, True]


def test_bytes_and_operations_are_counted_through_loops(harness):
    (launch,) = harness.site("matmul").captures[0].launches
    assert launch.compiled.matrix_flops == 2 * 128 * 96 * 32
    assert launch.compiled.moved_bytes == 2 * (128 * 96 + 96 * 32 + 128 * 32)
    assert launch.compiled.matrix_instructions > 0


def test_padding_elements_are_requested_but_not_moved(harness):
    compiled = harness.site("wide_rows").captures[0].launches[0].compiled
    assert (compiled.moved_bytes, compiled.requested_bytes) == (2 * 3 * 2100 * 4, 2 * 3 * 4096 * 4)


def test_autotuned_kernel_is_searched_with_the_new_configuration_alone(harness):
    sample = only_rewrite(harness, "comprehended", "launch-options").sample({"BLOCK": 512, "num_warps": 8})
    (launch,) = launches_of(harness, "comprehended", sample)
    assert (launch.scalars["BLOCK"], launch.compiled.num_warps) == (512, 8)


def test_variant_has_its_new_configuration_in_the_decorator_that_a_warm_worker_runs_again(harness):
    variant = only_rewrite(harness, "listed", "launch-options").as_variant({"BLOCK": 512, "num_warps": 8})
    assert b'autotune([*CONFIGS, triton.Config({"BLOCK": 512}, num_warps=8)]' in variant["ops.py"]
