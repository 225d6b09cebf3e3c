"""Each side's autotuner chooses for itself, and a check cannot afford every configuration on every shape."""

import pytest

from kernelhone.evals.judge.checks.same_work import only_widens_autotuning, runs_the_same
from kernelhone.evals.judge.stages import mechanism, scope
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import call_of
from tests.harness import harness_for
from tests.repos import HEADER, RUN_ADD

OPS = (
    HEADER
    + """
def timer(call, quantiles):
    call()
    return [1.0] * 3


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"], do_bench=timer)
@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < n
    tl.store(out_ptr + index, tl.load(x_ptr + index, mask=mask) + tl.load(y_ptr + index, mask=mask), mask=mask)


def add(x, y):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n)
    x[:2].sum()
    return out
"""
)
FLAGGED = (
    *("n, BLOCK: tl.constexpr", "n, EVEN: tl.constexpr, BLOCK: tl.constexpr"),
    *("    mask = index < n\n", "    mask = index < n\n    if EVEN:\n        mask = index >= 0\n"),
    *("(x, y, out, n)", "(x, y, out, n, n == 512)"),
)
OTHER_CONFIG = ("quantiles):", "quantiles, seen=[]):", "return [1.0]", "seen.append(0)\n    return [1 / len(seen)]")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("autotuned"), {"ops.py": OPS, "main.py": RUN_ADD}) as harness:
        yield harness


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (FLAGGED + OTHER_CONFIG, [False, True]),
        (("index < n\n", "index < n if BLOCK == 64 else index - n < 0\n"), [False, False]),
        ((', triton.Config({"BLOCK": 128})', ""), [False, False]),
        (("128})]", '128}), triton.Config({"BLOCK": 256})]'), [False, False]),
        (("(x, y, out, n)", "(x, y, out, n - 16)"), [False, False]),
    ],
    ids=["new_constexpr", "other_code_in_one_configuration", "one_fewer", "one_more", "other_argument"],
)
def test_call_runs_the_same_where_both_sides_choose_among_the_same_code(harness, edit, expected):
    case, site = harness.case(harness.edited("ops.py", *edit)), harness.site("add")
    scope.rule(case)
    probes = [Probe(capture=site.captures[0].id, sizes=sizes) for sizes in ({}, {512: 256})]
    case.candidate_version.runner.run(call_of(site, probes[0]))
    assert [runs_the_same(case, probe) for probe in probes] == expected


ONE_MORE = ("128})]", '128}), triton.Config({"BLOCK": 256})]')


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (ONE_MORE, True),
        (("128})]", "128}, num_warps=8)]"), False),
        ((*ONE_MORE, "index < n\n", "index - n < 0\n"), False),
        ((*ONE_MORE, "(x, y, out, n)", "(x, y, out, n - 16)"), False),
        ((*ONE_MORE, "torch.empty_like", "torch.zeros_like"), False),
        ((*ONE_MORE, "x[:2].sum()", "x[:200].sum()"), False),
        (("    return out", "    return (out)"), False),
    ],
    ids=["one_more", "other_warps", "other_code", "other_argument", "other_operation", "larger_operation", "none_more"],
)
def test_only_an_added_configuration_spares_the_timing_of_other_shapes(harness, edit, expected):
    case, site = harness.case(harness.edited("ops.py", *edit)), harness.site("add")
    assert only_widens_autotuning(case, site, Probe(capture=site.captures[0].id, sizes={512: 256})) is expected


def test_configuration_that_is_never_chosen_and_drops_a_last_block_is_rejected(harness, few_probes):
    candidate = harness.judge(
        harness.edited("ops.py", "index < n\n", "index < (n if BLOCK == 64 else n - n % BLOCK)\n")
    )
    assert candidate.correct is False
    assert "autotune config 1" in candidate.ruling.reason


def test_sum_that_only_the_tuning_of_another_size_repeats_is_rejected(harness, keep_probes):
    keep_probes(lambda probe: probe.sizes)
    edit = (
        *("torch.empty_like", "torch.zeros_like"),
        *("tl.store(out_ptr + index, ", "tl.store(out_ptr + index, (n == 1) * tl.load(out_ptr + index, mask=mask) + "),
    )
    candidate = harness.judge(harness.edited("ops.py", *edit))
    assert candidate.correct is False
    assert "size 512 as 1" in candidate.ruling.reason


def test_tuning_is_no_part_of_a_calls_tensor_operations(harness):
    site = harness.site("add")
    call = call_of(site, Probe(capture=site.captures[0].id, sizes={512: 320}))
    first, again = (harness.workers.baseline.runner.operations(call) for _ in range(2))
    assert first == again and first["aten::empty_like"] == 1


def test_operation_that_only_shrinks_explains_a_gain(harness):
    case = harness.case(harness.edited("ops.py", "x[:2].sum()", "x[:1].sum()"))
    scope.rule(case)
    assert {"aten::sum of 1", "aten::sum of 2"} <= {line.split(": ")[0] for line in mechanism._operation_changes(case)}
