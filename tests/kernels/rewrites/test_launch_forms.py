"""Launches whose kernel, arguments or options are put together before the call."""

import subprocess
import sys

import pytest

from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.config import launch_options
from kernelhone.kernels.rewrites.table import REWRITES
from tests.harness import harness_for
from tests.kernels.rewrites.cases import site_view_of
from tests.kernels.rewrites.checks import (
    assert_correct,
    first_edit,
    launches_of,
)
from tests.repos import HEADER

KERNEL = """
{decorators}
@triton.jit
def {name}_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr, NEGATE: tl.constexpr = False):
    row = tl.program_id(0) * n
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + at, mask=at < n)
        if NEGATE:
            x = -x
        tl.store(y_ptr + row + at, 3 * x, mask=at < n)


def {name}(x, other=False):
    y = torch.empty_like(x)
    rows, n = x.shape
    {launch}
    return y

"""
SHARED = """

@triton.jit
def other_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    tl.store(y_ptr, tl.load(x_ptr))


def settings():
    return {"BLOCK": 64, "NEGATE": True}


def run(kernel, grid, *arguments):
    kernel[grid](*arguments)

"""
SINGLE_CONFIG_TUNER = 'triton.autotune([triton.Config({"BLOCK": 64, "NEGATE": True}, num_warps=2%s)], key=["n"])'
HEURISTIC = "@triton.heuristics({'n': lambda args: args['n']})"
DECORATORS = {
    "sole": f"@{SINGLE_CONFIG_TUNER % ''}",
    "hooked": "@" + SINGLE_CONFIG_TUNER % ", pre_hook=lambda args: args['y_ptr'].zero_()",
    "buried": f"{HEURISTIC}\n@{SINGLE_CONFIG_TUNER % ''}",
}
LAUNCHES = {
    "listed": "arguments = [x.view(rows, n), y, n]; listed_kernel[(rows,)](*arguments, BLOCK=64)",
    "rebound": "arguments = (x, y, n); n = 0; rebound_kernel[(rows,)](*arguments, BLOCK=64)",
    "appended": "arguments = [x, y]; arguments.append(n); appended_kernel[(rows,)](*arguments, BLOCK=64)",
    "updated": "more = {'BLOCK': 64}; more.update(num_warps=2); updated_kernel[(rows,)](x, y, n, **more)",
    "configured": "configured_kernel[(rows,)](x, y, n, **settings())",
    "chosen": "kernel = other_kernel if other else chosen_kernel; kernel[(rows,)](x, y, n, BLOCK=64)",
    "late": "block = 64; tiles = triton.cdiv(n, block); kernel = other_kernel if other else late_kernel"
    "; kernel[(rows,)](x, y, n, BLOCK=block)",
    "inside": f"tuned = {SINGLE_CONFIG_TUNER % ''}(inside_kernel); arguments = [x, y, n]; tuned[(rows,)](*arguments)",
    "sole": "sole_kernel[(rows,)](x, y, n)",
    "hooked": "hooked_kernel[(rows,)](x, y, n)",
    "buried": "buried_kernel[(rows,)](x, y, n=n)",
}
OPS = (HEADER + SHARED) + "".join(
    KERNEL.format(name=name, decorators=DECORATORS.get(name, ""), launch=launch.replace("; ", "\n    "))
    for name, launch in LAUNCHES.items()
)
MAIN = f"import ops, torch\nfor name in {list(LAUNCHES)}:\n    getattr(ops, name)(torch.randn(3, 150, device=ops.DEVICE))\n"
TUNED = {"num_warps": 8, "BLOCK": 1024}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("forms"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


def options_of(harness, site):
    (rewrite,) = launch_options.find(site_view_of(harness, site))
    return rewrite


def as_launched(harness, site, sources):
    (launch,) = launches_of(harness, site, sources)
    return {"num_warps": launch.compiled.num_warps, "BLOCK": launch.scalars["BLOCK"]}


@pytest.mark.parametrize("site", ["listed", "rebound", "appended", "updated", "chosen", "inside", "sole"])
def test_warps_and_a_small_block_are_tuned(harness, site):
    rewrite = options_of(harness, site)
    assert max(rewrite.search_space["BLOCK"]) == 1024
    assert as_launched(harness, site, rewrite.edit(TUNED, Guard({"rows": (2, None)}))) == TUNED
    assert as_launched(harness, site, rewrite.edit(TUNED, Guard({"rows": (4, None)}))) == rewrite.current


@pytest.mark.parametrize("site", ["inside", "sole"])
def test_launch_that_bypasses_an_autotuner_keeps_the_rest_of_its_configuration(harness, site):
    assert_correct(harness, site, options_of(harness, site).edit(TUNED, Guard()))


def test_autotuner_that_gets_more_configurations_chooses_among_them(harness):
    patched = options_of(harness, "sole").edit(TUNED, Guard())["ops.py"]
    several = patched.replace(b"num_warps=2)], key", b"num_warps=2)] * 2, key")
    assert [launches_of(harness, "sole", {"ops.py": source})[0].is_autotuned for source in (patched, several)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("site", ["hooked", "buried"])
def test_autotuner_with_a_hook_or_under_a_heuristic_has_its_one_configuration_edited(harness, site):
    sources = options_of(harness, site).edit(TUNED, Guard())
    assert as_launched(harness, site, sources) == TUNED and b".fn[" not in sources["ops.py"]


@pytest.mark.parametrize(
    ("site", "arguments"),
    [("listed", ["arguments[0]", "y", "n"]), ("rebound", ["x", "y", "arguments[2]"])],
)
def test_element_of_a_list_is_named_as_it_can_be_read_at_the_launch(harness, site, arguments):
    (rewrite,) = REWRITES["pipelining"](site_view_of(harness, site))
    assert [rewrite.host_argument(name) for name in ("x_ptr", "y_ptr", "n")] == arguments


def test_list_that_is_appended_to_cannot_be_read_at_the_launch(harness):
    site_view = site_view_of(harness, "appended")
    assert site_view.launches and not site_view.instances
    assert REWRITES["pipelining"](site_view) == []


def every_edit(harness, site):
    rewrites = [rewrite for find in REWRITES.values() for rewrite in find(site_view_of(harness, site))]
    assert {"launch-options", "pipelining"} <= {rewrite.name for rewrite in rewrites}
    return {rewrite.name: first_edit(rewrite)["ops.py"] for rewrite in rewrites}


@pytest.mark.parametrize("site", ["chosen", "late"])
def test_other_kernel_that_the_variable_may_hold_is_launched_as_before(harness, site):
    def launched(source):
        (launch,) = launches_of(harness, site, {"ops.py": source})
        return launch.kernel.name, launch.grid, launch.scalars, launch.compiled.code_sha256

    other = launched(OPS.encode().replace(b"other=False", b"other=True"))
    for source in every_edit(harness, site).values():
        assert launched(source) != launched(OPS.encode())
        assert launched(source.replace(b"other=False", b"other=True")) == other


def test_kernel_that_is_chosen_through_a_variable_gets_a_new_body(harness):
    assert_correct(harness, "chosen", {"ops.py": every_edit(harness, "chosen")["loop-to-grid"]})


def test_block_is_changed_only_once_the_kernel_has_been_chosen(harness):
    (place,) = options_of(harness, "late").constants["BLOCK"].places
    assert "late_kernel" in OPS.splitlines()[place.line - 2]


def test_flag_in_a_dictionary_from_elsewhere_keeps_its_branch(harness):
    (instance,) = site_view_of(harness, "configured").instances
    assert len(instance.as_compiled[0].kernel.uses_of("NEGATE")) == 1


def test_new_body_is_given_its_warps_over_a_dictionary_from_elsewhere(harness):
    (rewrite,) = REWRITES["pipelining"](site_view_of(harness, "updated"))
    assert as_launched(harness, "updated", rewrite.edit(rewrite.seeds[0] | {"num_warps": 8}, Guard()))["num_warps"] == 8


TRACE = """\
import torch, torch.utils._triton
torch.utils._triton.has_triton = lambda: True
import ops

def backend(graph, inputs):
    print(sum("triton_kernel" in str(node.target) for node in graph.graph.nodes))
    return lambda *given: given[-1:]

for name, other in [("chosen", False), ("chosen", True), ("sole", False)]:
    torch.compile(getattr(ops, name), backend=backend, fullgraph=True)(torch.zeros(3, 150), other)
"""


@pytest.mark.slow
def test_torch_compile_traces_the_guards_whole(harness, tmp_path):
    patched = {site: options_of(harness, site).edit(TUNED, Guard())["ops.py"].decode() for site in ("chosen", "sole")}
    (tmp_path / "ops.py").write_text(patched["chosen"] + patched["sole"][patched["sole"].index("def sole(") :])
    traced = subprocess.run([sys.executable, "-c", TRACE], cwd=tmp_path, capture_output=True, text=True)
    assert traced.stdout.split() == ["1"] * 3, traced.stderr
