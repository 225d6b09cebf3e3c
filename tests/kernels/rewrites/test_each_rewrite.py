"""Every rewrite on the sites of `workload/`, which is profiled once. `cases.py` lists what must fit and what must not."""

import ast
import builtins
import contextlib
import pkgutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelhone.agent.proposers.rules.record import record_of
from kernelhone.evals.judge.checks.ncu import COUNTERS
from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.kernels import rewrites
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import loads
from kernelhone.kernels.tuning.guard_selection import Tuned
from tests.harness import harness_for
from tests.kernels.rewrites.cases import APPLIED, DECLINED, FILES, site_view_of
from tests.kernels.rewrites.checks import (
    assert_correct,
    assert_declines,
    assert_judged_correct,
    code_of,
    first_edit,
    launches_of,
    quick_fault,
)
from tests.kernels.rewrites.goldens import assert_golden
from tests.repos import replaced

HOST_REWRITES = {"zero-fills", "needless-copies", "needless-waits", "device-scalars", "hoisted-conversions"}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("workload"), FILES) as opened:
        yield opened


def launches_by_capture(harness, site, sources):
    """Compiles in a new worker, since code that is swapped into an old one may report stale line numbers."""
    with contextlib.closing(harness.workers.fresh(sources)) as version:
        return version.launches(harness.site(site), harness.profile.device)


def only_rewrite(harness, site, name, **more):
    (rewrite,) = REWRITES[name](site_view_of(harness, site, name, **more))
    return rewrite


def applied(harness, site, name):
    """The rewrite of one case, its config, and the files that it edits."""
    rewrite = only_rewrite(harness, site, name)
    config = rewrite.seeds[0] | APPLIED[site, name]
    return rewrite, config, rewrite.edit(config, Guard())


@pytest.mark.parametrize(("site", "name"), APPLIED)
def test_rewrite_matches_its_golden_diff_and_gives_the_baselines_results(harness, site, name):
    rewrite, config, sources = applied(harness, site, name)
    ((file, content),) = sources.items()
    assert_golden(f"{site}.{name}", FILES[file], content)
    assert record_of(rewrite, Tuned(config, Guard(), None, 0)).predicted_evidence
    if not rewrite.edits_only_the_host:
        # Under a guard that the captured call failed, the old code would be compared with itself.
        assert code_of(launches_of(harness, site, sources)) != code_of(launches_of(harness, site))
    assert_correct(harness, site, sources)


@pytest.mark.slow
@pytest.mark.parametrize(("site", "name"), APPLIED)
def test_rewrite_passes_the_judge_and_does_what_it_predicts(harness, site, name):
    rewrite, config, sources = applied(harness, site, name)
    record = record_of(rewrite, Tuned(config, Guard(), None, 0))
    record.predicted_evidence = [claim for claim in record.predicted_evidence if claim.metric not in COUNTERS]
    assert_judged_correct(harness, sources, record=record)
    assert harness.refuted(sources, record) == []


@pytest.mark.parametrize(
    ("site", "name", "old", "new", "probe"),
    [
        pytest.param(
            "norm", "deferred-sums", "_lanes += x * x", "_lanes += x", "[captured values]", id="wrong arithmetic"
        ),
        pytest.param(
            "softmax", "several-rows", "< n_programs", "<= n_programs", "[captured values]", id="a row too many"
        ),
        pytest.param(
            "gelu", "dropped-masks", "% 256 == 0", "% 1 == 0", "size 512 as 511]", id="a guard that admits odd sizes"
        ),
        pytest.param("gelu", "dropped-masks", "% 256 == 0", "% 256 <= 1", "size 512 as 257]", id="one past a block"),
        pytest.param(
            "softmax", "covered-width", "// 8 * 5", "// 8 * 8", "size 292 as 511]", id="a guard that admits wide rows"
        ),
        pytest.param(
            "first_peak",
            "covered-width",
            'cols_tail < n, other=-float("inf")',
            "cols_tail < n, other=0",
            "[negative values",
            id="wrong padding",
        ),
    ],
)
def test_quick_check_finds_a_fault_that_is_put_into_a_rewrite(harness, site, name, old, new, probe):
    ((file, content),) = applied(harness, site, name)[2].items()
    assert probe in quick_fault(harness, site, {file: replaced(content.decode(), old, new).encode()})


@pytest.mark.parametrize(("site", "name"), DECLINED)
def test_rewrite_declines_and_says_why(harness, site, name):
    assert_declines(REWRITES[name](site_view_of(harness, site, name)), DECLINED[site, name])


def test_every_rewrite_has_a_case_of_each_kind():
    tested_elsewhere = {"launch-options", "host-constants", "column-tiles", "programs-per-sm", "dispatch"}
    assert {name for _, name in APPLIED} == {name for _, name in DECLINED} == REWRITES.keys() - tested_elsewhere


def test_every_module_that_names_a_rewrite_is_in_the_table():
    names = [module.name for module in pkgutil.walk_packages(rewrites.__path__, f"{rewrites.__name__}.")]
    modules = [module for module in map(pkgutil.resolve_name, names) if hasattr(module, "NAME")]
    assert {module.NAME: module.find for module in modules} == REWRITES


@pytest.mark.parametrize(
    ("site", "name", "shown"),
    [("waves", "cheaper-math", "fast_cosf"), ("exponential_product", "narrow-dots", "weights.to(b_ptr.dtype")],
)
def test_approximations_beyond_safe_need_the_policy_fast(harness, site, name, shown):
    rewrite = only_rewrite(harness, site, name, policy="fast")
    assert shown in next(iter(first_edit(rewrite).values())).decode()


@given(st.sampled_from(sorted(APPLIED)), st.booleans(), st.data())
def test_any_config_under_any_guard_edits_only_its_site_and_names_nothing_undefined(harness, case, guarded, data):
    rewrite = only_rewrite(harness, *case, generation=9)
    config = {name: data.draw(st.sampled_from(values)) for name, values in rewrite.search_space.items()}
    terms = list(rewrite.guard_terms([rewrite.launch]).items())[:1] if guarded else []
    sources = rewrite.edit(config, Guard({term: (value - 1, None) for term, value in terms}))
    ((file, content),) = sources.items()
    after = Codebase(harness.workspaces.base, sources)
    assert (
        edited_symbols(harness.code, after, [file])
        <= after.reach([rewrite.site_view.site.root]) | rewrite.site_view.reach
    )
    tree = ast.parse(content)
    bound = {getattr(node, field, None) for node in ast.walk(tree) for field in ("arg", "name", "asname")}
    stored = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert loads(tree) <= bound | stored | set(dir(builtins))


ON_EVERY_GPU = {*HOST_REWRITES, "fewer-recompiles", "relaxed-atomics", "deferred-sums"}
WITH_A_COUNT = {"several-rows", "several-passes", "loop-to-grid"}


@pytest.mark.parametrize(("site", "name"), [(site, name) for site, name in APPLIED if name in WITH_A_COUNT])
def test_count_of_one_on_other_devices_compiles_to_about_the_same_code(harness, site, name):
    sources = first_edit(only_rewrite(harness, site, name, generation=10))
    for old, new in zip(harness.launches(site), harness.launches(site, sources), strict=True):
        assert (new.programs, new.compiled.vector_bytes) == (old.programs, old.compiled.vector_bytes)
        assert new.compiled.sass["sass_instructions"] <= 1.1 * old.compiled.sass["sass_instructions"]


@pytest.mark.parametrize(
    ("site", "name"), [(site, name) for site, name in APPLIED if name not in ON_EVERY_GPU | WITH_A_COUNT]
)
def test_config_tuned_on_one_generation_leaves_the_code_of_other_devices_as_it_was(harness, site, name):
    rewrite = only_rewrite(harness, site, name, generation=10)
    assert code_of(launches_of(harness, site, first_edit(rewrite))) == code_of(launches_of(harness, site))


CHAINS = {
    "levels": ["several-passes", "several-rows"],
    "softmax": ["covered-width", "alignment", "several-rows", "cheaper-math"],
    "weighted_rows": ["hoisted-loads", "dropped-masks", "pipelining"],
    "ragged_sum": ["tight-loops", "several-rows"],
    "doubled": ["loop-to-grid", "launch-options"],
    "norm": ["split-reduction", "launch-options"],
    "payload": ["several-rows", "skipped-headers"],
    "causal_attention": ["edge-tiles", "skipped-tiles"],
    "short_and_wide": ["swapped-dots", "split-reduction"],
}


@pytest.mark.parametrize("site", CHAINS)
def test_rewrites_compose(harness, site):
    sources = {}
    for name in CHAINS[site]:
        launches = launches_by_capture(harness, site, sources) if sources else None
        sources |= first_edit(REWRITES[name](site_view_of(harness, site, name, sources, launches))[0])
    assert_correct(harness, site, sources)


def payload_site_view(harness, *replacements):
    sources = harness.edited("loops.py", *replacements)
    launches = launches_by_capture(harness, "payload", sources)
    return site_view_of(harness, "payload", sources=sources, launches=launches)


@pytest.mark.parametrize("block", ["128", "512 if x.shape[1] > 64 else 32"])
def test_block_that_was_widened_to_take_in_a_header_narrows_to_the_payload(harness, block):
    site_view = payload_site_view(harness, "(x, y, x.shape[1], BLOCK=32)", f"(x, y, x.shape[1], BLOCK={block})")
    (rewrite,) = REWRITES["skipped-headers"](site_view)
    sources = first_edit(rewrite)
    (launch,) = launches_of(harness, "payload", sources)
    assert (launch.kernel.name, launch.scalars["BLOCK"]) == ("payload_kernel_skipping", 64)
    assert "BLOCK=64" in rewrite.title(rewrite.seeds[0])
    assert_correct(harness, "payload", sources, policy="exact")


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(
            "[(x.shape[0],)](x, y, x.shape[1] - 16, BLOCK=128)", id="no block of a warp or more saves an iteration"
        ),
        pytest.param("[(x.shape[0], triton.cdiv(66, 128))](x, y, x.shape[1], BLOCK=128)", id="the grid follows it"),
    ],
)
def test_wide_block_is_not_narrowed_where_that_is_useless_or_reaches_beyond_the_loop(harness, launch):
    site_view = payload_site_view(harness, "[(x.shape[0],)](x, y, x.shape[1], BLOCK=32)", launch)
    assert_declines(REWRITES["skipped-headers"](site_view), "no iteration would be saved")


def test_code_for_one_generation_is_checked_even_where_there_is_no_such_gpu(harness):
    rewrite = only_rewrite(harness, "norm", "deferred-sums", generation=harness.profile.device.generation or 9)
    sources = first_edit(rewrite)
    assert harness.judge(sources).correct
    assert harness.judge({"loops.py": sources["loops.py"].replace(b"_lanes += x * x", b"_lanes += x")}).correct is False


def test_generation_that_only_a_kernels_flag_tests_is_checked_too(harness):
    rewrite = only_rewrite(harness, "gelu", "cheaper-math", generation=harness.profile.device.generation or 9)
    ((file, content),) = first_edit(rewrite).items()
    assert harness.judge({file: content}).correct
    assert harness.judge({file: content.replace(b"2 * tl.sigmoid", b"3 * tl.sigmoid")}).correct is False


def test_launch_whose_block_is_under_a_generation_guard_can_still_get_a_new_body(harness):
    rewrite = only_rewrite(harness, "doubled", "launch-options", generation=10)
    sources = rewrite.edit(rewrite.current | {"BLOCK": 256}, Guard())
    launches = launches_by_capture(harness, "doubled", sources)
    assert b"_is_sm100()" in sources["loops.py"]
    assert only_rewrite(harness, "doubled", "loop-to-grid", sources=sources, launches=launches)


def test_variance_from_a_plain_sum_of_squares_is_not_safe(harness):
    second_loop = "x = tl.where(cols < n, x - mean, 0.0)\n        squares += x * x"
    total = "tl.sum(squares) / n"
    plain = harness.edited("rereads.py", second_loop, "squares += x * x", total, f"{total} - mean * mean")
    judged = harness.judge(plain)
    assert judged.correct is None and judged.needed_max_error > 0


def test_search_of_a_skinny_matmul_also_starts_from_a_tile_that_fits_it(harness):
    rewrite = only_rewrite(harness, "few_rows", "launch-options")
    assert rewrite.changes(rewrite.seeds[-1]) == {"BM": 16, "BK": 64}
    sources = rewrite.edit(rewrite.seeds[-1], Guard())
    assert_golden("few_rows.launch-options", FILES["products.py"], sources["products.py"])
    assert_correct(harness, "few_rows", sources)
    (before,), (after,) = launches_of(harness, "few_rows"), launches_of(harness, "few_rows", sources)
    assert after.compiled.matrix_flops < before.compiled.matrix_flops / 8


def test_matmul_that_fills_its_tiles_gets_no_such_seed(harness):
    rewrite = only_rewrite(harness, "linear", "launch-options")
    assert [rewrite.changes(seed).keys() for seed in rewrite.seeds] == [{"num_warps"}]


def test_programs_are_not_sorted_on_a_device_that_starts_them_all_at_once(harness):
    assert_declines(REWRITES["longest-first"](site_view_of(harness, "segment_sums", sm_count=64)), "in one wave")


def test_programs_are_not_sorted_where_the_captured_lengths_cannot_be_read(harness):
    site_view = site_view_of(harness, "segment_sums")
    site_view.launches = {"missing": next(iter(site_view.launches.values()))}
    assert_declines(REWRITES["longest-first"](site_view), "the captured lengths cannot be read")


def test_operand_that_is_a_view_of_the_written_buffer_keeps_the_old_path(harness):
    rewrite = only_rewrite(harness, "against_a_row", "epilogue-fusion")
    launches = launches_of(harness, "against_a_row", first_edit(rewrite))
    assert [launch.kernel.name for launch in launches] == ["square_kernel"]


def test_loop_that_packs_neighbouring_values_into_a_word_comes_to_read_them_as_vectors(harness):
    rewrite = only_rewrite(harness, "sign_bits", "several-passes")
    sources = first_edit(rewrite)
    (before,), (after,) = launches_of(harness, "sign_bits"), launches_of(harness, "sign_bits", sources)
    assert before.compiled.vector_bytes < after.compiled.vector_bytes == 16
    assert rewrite.keeps_bits
    assert_correct(harness, "sign_bits", sources, policy="exact")


def test_sum_is_split_once_its_loop_has_no_bitwise_accumulator(harness):
    assert_correct(harness, "total_alone", first_edit(only_rewrite(harness, "total_alone", "split-reduction")))


@pytest.mark.parametrize(
    ("site", "name"),
    [
        *(("pooled", name) for name in ("eviction-hints", "dropped-masks", "pipelining", "unrolling")),
        *(("pooled", name) for name in ("relaxed-atomics", "cheaper-math")),
        *(("centred", name) for name in ("eviction-hints", "several-rows", "covered-width")),
    ],
)
def test_branch_that_the_workload_never_compiles_is_left_alone_so_the_verdict_is_not_left_open(harness, site, name):
    rewrite = only_rewrite(harness, site, name)
    assert_judged_correct(harness, first_edit(rewrite))


def test_flag_that_a_heuristic_sets_is_tested_as_the_heuristic_would(harness):
    assert {"bias is None", "not x.shape[1] < 8"} <= {*only_rewrite(harness, "centred", "several-rows").conditions}


def test_name_that_an_unrolled_loop_leaves_behind_keeps_its_shape_when_the_loop_is_widened(harness):
    rewrite = only_rewrite(harness, "with_the_first_again", "several-passes")
    assert_correct(harness, "with_the_first_again", first_edit(rewrite))


def test_block_by_which_a_while_loop_counts_is_tunable(harness):
    assert "BLOCK" in only_rewrite(harness, "peak_by_while", "launch-options").search_space
