"""Numbers are found by changing them, however the launch is spelled and wherever they are set."""

import json

import pytest

from kernelhone.evidence import Probe
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.measure.host_runs import Edit
from kernelhone.kernels.rewrites.config import launch_options
from kernelhone.kernels.rewrites.host import host_constants
from tests.harness import harness_for
from tests.kernels.rewrites.cases import site_view_of
from tests.kernels.rewrites.checks import assert_correct
from tests.repos import HEADER

KERNEL = """
{decorator}
@triton.jit
def {name}_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)

{wrapper}
def {name}(x: torch.Tensor) -> torch.Tensor:
    y, n = torch.empty_like(x), x.numel()
    {launch}
    return y

"""
BY_META = 'lambda meta: (triton.cdiv(n, meta["BLOCK"]),)'
LAUNCHES = {
    "listed": "block = 128; grid = []; grid.append(triton.cdiv(n, block)); listed_kernel[tuple(grid)](x, y, n, block)",
    "branched": "block = 128; if n > 9:;     grid = (triton.cdiv(n, block),); else:;     grid = (1,)"
    "; branched_kernel[grid](x, y, n, block)",
    "helped": "block, programs = tiling(n); helped_kernel[(programs,)](x, y, n, block)",
    "run": "size = 128; run_kernel.run(x, y, n, size, grid=(triton.cdiv(n, size),), warmup=False)",
    "bound": f"launch = bound_kernel[{BY_META}]; launch(x, y, n, BLOCK=128)",
    "partial": f"launch = functools.partial(partial_kernel[{BY_META}], x, y); launch(n, BLOCK=128)",
    "tabled": 'config = TABLE["small"]; tabled_kernel[(triton.cdiv(n, config["BLOCK"]),)](x, y, n, config["BLOCK"])',
    "looked_up": f"config = config_for(n // x.shape[-1]); looked_up_kernel[{BY_META}](x, y, n, **config)",
    "imported": f"imported_kernel[{BY_META}](x, y, n)",
    "registered": "block = 128; registered_kernel[(triton.cdiv(n, block),)](x, y, n, block)",
}
TUNING = """\
import triton


def best():
    return dict(BLOCK=128, num_warps=4)


def fixed():
    return triton.heuristics({name: (lambda _, value=value: value) for name, value in best().items()})
"""
SHARED = """
import functools
import json
import pathlib

from tuning import fixed

TABLE = {"small": {"BLOCK": 128}}


@functools.cache
def config_for(rows):
    table = json.loads(pathlib.Path(__file__).with_name("h100.json").read_text())
    return table[min(table, key=lambda key: abs(int(key) - rows))]


@functools.cache
def tiling(n):
    block = min(triton.next_power_of_2(n), 128)
    return block, triton.cdiv(n, block)


def chunked(x):
    y, n = torch.empty_like(x), x.numel()
    chunk_size = triton.next_power_of_2(n // 8)
    chunk_size = min(chunk_size, n)
    num_chunks = triton.cdiv(n, chunk_size)
    for number in range(num_chunks):
        part = slice(number * chunk_size, (number + 1) * chunk_size)
        bound_kernel[(triton.cdiv(len(x[part]), 64),)](x[part], y[part], len(x[part]), 64)
    return y


def either(x):
    y, n = torch.empty_like(x), x.numel()
    if n <= 512:
        run_kernel[(triton.cdiv(n, 256),)](x, y, n, 256)
    else:
        bound_kernel[(triton.cdiv(n, 64),)](x, y, n, 64)
    return y
"""
WRAPPERS = {"registered": '\n@torch.library.custom_op("test::registered", mutates_args=())'}
OPS = (HEADER + SHARED) + "".join(
    KERNEL.format(
        name=name,
        decorator="@fixed()" if name == "imported" else "",
        wrapper=WRAPPERS.get(name, ""),
        launch=launch.replace("; ", "\n    "),
    )
    for name, launch in LAUNCHES.items()
)
SITES = [*LAUNCHES, "chunked", "either"]
MAIN = f"import ops, torch\nfor name in {SITES}:\n    getattr(ops, name)(torch.randn(700, device=ops.DEVICE))\n"
SHIPPED, TUNED = {"BLOCK": 128, "num_warps": 4}, {"BLOCK": 512, "num_warps": 2}


def table(few_rows, many_rows):
    return json.dumps({"1": few_rows, "64": many_rows}, indent=4) + "\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"ops.py": OPS, "tuning.py": TUNING, "h100.json": table(SHIPPED, SHIPPED), "main.py": MAIN}
    with harness_for(tmp_path_factory.mktemp("constants"), files) as opened:
        yield opened


def launches_under(rewrite, sources):
    probe = Probe(capture=rewrite.site_view.site.captures[0].id)
    (run,) = rewrite.site_view.host_runs.changed(probe, [Edit(sources, rewrite.stale)])
    assert not run.fault
    return run.launches


@pytest.mark.parametrize("site", LAUNCHES)
def test_grid_follows_a_new_block_and_the_next_variant_starts_afresh(harness, site):
    (rewrite,) = launch_options.find(site_view_of(harness, site))
    assert rewrite.current == SHIPPED
    (launch,) = launches_under(rewrite, rewrite.as_variant(TUNED))
    assert (launch.grid, launch.scalars["BLOCK"], launch.options["num_warps"]) == ([2], 512, 2)
    assert [launch.grid for launch in launches_under(rewrite, {})] == [[6]]


def test_entry_of_a_shared_table_is_changed_in_a_copy(harness):
    (rewrite,) = launch_options.find(site_view_of(harness, "tabled"))
    source = rewrite.edit(TUNED, Guard({"n": (512, None)}))["ops.py"].decode()
    assert 'config = {**config, "BLOCK": 512}' in source and '{"small": {"BLOCK": 128}}' in source


def test_json_table_has_only_the_entry_for_this_shape_edited(harness):
    (rewrite,) = launch_options.find(site_view_of(harness, "looked_up", generation=9))
    assert rewrite.edit(TUNED, Guard()) == {"h100.json": table(TUNED, SHIPPED).encode()}


def test_number_that_is_set_on_import_is_edited_there_and_must_fit_every_gpu(harness):
    (rewrite,) = launch_options.find(site_view_of(harness, "imported", generation=9))
    assert rewrite.edit(TUNED, Guard()) == {
        "tuning.py": TUNING.replace("128, num_warps=4", "512, num_warps=2").encode()
    }
    assert rewrite.max_shared_bytes(TUNED) == 99 << 10


def test_guard_is_named_and_explained_once(harness):
    (rewrite,) = launch_options.find(site_view_of(harness, "branched", generation=9, name="NVIDIA H100"))
    source = rewrite.edit(TUNED, Guard({"n": (512, None)}))["ops.py"].decode()
    assert "    # Tuned on an NVIDIA H100.\n    is_tuned = n >= 512 and _is_sm90()\n" in source
    assert source.count("n >= 512") == 1


def test_chunk_size_is_raised_before_the_authors_clamp_and_their_count_follows(harness):
    (rewrite,) = host_constants.find(site_view_of(harness, "chunked"))
    sources = rewrite.edit({"chunk_size": 512}, Guard())
    assert b"chunk_size = max(chunk_size, 512)\n    chunk_size = min(chunk_size, n)" in sources["ops.py"]
    assert [launch.scalars["n"] for launch in launches_under(rewrite, sources)] == [512, 188]
    assert_correct(harness, "chunked", sources)


def test_threshold_between_two_kernels_is_moved_past_the_workloads_size(harness):
    (rewrite,) = host_constants.find(site_view_of(harness, "either"))
    sources = rewrite.edit(rewrite.seeds[0], Guard())
    assert b"if n <= 1024:" in sources["ops.py"]
    assert [launch.kernel.name for launch in launches_under(rewrite, sources)] == ["run_kernel"]
