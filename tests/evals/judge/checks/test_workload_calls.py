import sys

import pytest

from kernelhone.evals.judge import gates
from kernelhone.evals.judge.checks import other_calls, patched_command
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.stages import final_checks, scope
from kernelhone.sandbox.worker.record.summaries import DENSE_CALLS
from tests.harness import harness_for
from tests.repos import HEADER, answer, kernelhone, make_patch, make_repo

OPS = (
    HEADER
    + """import functools, json, pathlib

HERE = pathlib.Path(__file__).parent
with open(HERE / "warps.json") as stream:
    WARPS = json.load(stream)


def load(name):
    return json.loads((HERE / name).read_text())


@functools.cache
def blocks():
    return load("tuned.json" if (HERE / "tuned.json").exists() else "blocks.json")


@triton.jit
def take_kernel(x_ptr, ids_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + at, mask=at < n, other=0)
    tl.store(out_ptr + at, tl.load(x_ptr + ids, mask=ids >= 0, other=0), mask=at < n)


def take(x, ids):
    out = x.new_empty(len(ids))
    block = max(blocks()["16"]["BLOCK"], load("shared.json")["steps"], triton.next_power_of_2(len(ids)))
    take_kernel[(1,)](x, ids, out, len(ids), BLOCK=block, num_warps=WARPS["take"])
    return out


@triton.jit
def clear_kernel(x_ptr, ids_ptr):
    ids = tl.load(ids_ptr + tl.arange(0, 8))
    tl.store(x_ptr + ids, 0.0, mask=ids >= 0)


def clear(x, ids):
    clear_kernel[(1,)](x, ids)


def pad(x):
    padded = x.new_empty(16)
    padded[:8] = x
    return padded, x + 1


def rotate(x, position):
    return torch.sin(x * 3 + position)


@triton.jit
def square_kernel(x_ptr, out_ptr):
    x = tl.load(x_ptr + tl.arange(0, 8))
    tl.store(out_ptr + tl.arange(0, 8), x * x)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        square_kernel[(1,)](x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]
"""
)
MAIN = """\
import torch
import ops

device = ops.DEVICE
for length in range(2, 9):
    ops.take(torch.randn(16, device=device), torch.arange(length, device=device))
for live in (8, 8, 5):
    ids = torch.arange(8, device=device)
    ids[live:] = -1
    ops.take(torch.randn(16, device=device), ids)
ops.take(torch.full((16,), 2**30 + 1, dtype=torch.int32, device=device), torch.arange(8, device=device))
state = torch.randn(8, device=device)
for position in range(ops.load("steps.json")["steps"] + 0 * ops.load("shared.json")["steps"]):
    ops.rotate(torch.randn(8, device=device), position)
for _ in range(40):
    state = ops.rotate(state * 4, 1)
for first in (0, 1, 2, 3, 4, -8):
    ops.clear(torch.ones(16, device=device), torch.arange(first, first + 8, device=device))
kept = [ops.pad(torch.randn(8, device=device)) for _ in range(5)]
for _ in range(6):
    ops.Square.apply(torch.randn(8, device=device, requires_grad=True)).sum().backward()
"""
FILES = {
    "ops.py": OPS,
    "main.py": MAIN,
    "blocks.json": '{"16": {"BLOCK": 16}, "512": {"BLOCK": 512}}',
    "warps.json": '{"take": 4}',
    "steps.json": '{"steps": 100}',
    "shared.json": '{"steps": 4}',
}
ROTATE = "    return torch.sin(x * 3 + position)"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(
        tmp_path_factory.mktemp("calls"), FILES, site=["take", "clear", "pad", "rotate", "Square"]
    ) as opened:
        yield opened


def admitted(harness, *edit, **settings):
    case = harness.case(harness.edited("ops.py", *edit), **settings)
    assert gates.run_gates(case, "scope"), case.candidate.ruling
    return case


@pytest.mark.parametrize(
    "edit",
    [
        ("x_ptr + ids, mask=ids >= 0, other=0", "x_ptr + tl.maximum(ids, 0)"),
        ("other=0), mask", "other=0).to(tl.float32), mask"),
        ("x_ptr + ids, 0.0, mask=ids >= 0", "x_ptr + tl.maximum(ids, 0), 0.0"),
    ],
    ids=["padded_batch", "seventh_dtype", "only_padding"],
)
def test_fault_on_a_call_that_is_not_timed_is_found_by_its_replay(harness, edit):
    case = admitted(harness, *edit)
    failure = other_calls.first_failure(Checker(case), case.sites[0], case.candidate_version.runner.run)
    assert failure.capture in case.sites[0].other_calls


def test_fault_at_one_position_is_found_by_the_command_and_can_be_repeated(harness):
    edit = (ROTATE, "    return torch.sin(x * 3 + position - position // 77 * (77 // max(position, 1)))")
    kept = list((site := harness.site("rotate")).other_calls)
    assert 77 not in [call.number for call in kept]
    case = admitted(harness, *edit)
    assert "call 78" in patched_command.rule(case).reason
    site.other_calls = kept
    again = harness.judge(case.edited, probe=case.candidate.counterexample.probe)
    assert again.correct is False


def test_stale_cache_across_calls_is_rejected(harness):
    case = admitted(
        harness, ROTATE, "    return vars(rotate).setdefault(position, torch.sin(x * 3 + position)).clone()"
    )
    assert patched_command.rule(case).verdict == "rejected"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("    @staticmethod\n    def backward(ctx, dy):\n", "{}        dy = dy * (next(STEPS) != 4)\n"), "gradient 0"),
        (("def rotate(x, position):\n", "{}    position += next(STEPS) == 30\n"), "call 31 of `rotate`"),
    ],
    ids=["backward", "forward"],
)
def test_call_that_is_right_alone_and_wrong_in_the_command_is_rejected(harness, edit, reason):
    case = admitted(harness, edit[0], edit[1].format(edit[0]), "HERE = ", "STEPS = iter(range(999))\nHERE = ")
    result = patched_command.rule(case)
    assert reason in result.reason
    assert "carries state" in result.reason


def test_other_rounding_is_not_blamed_even_where_the_runs_drift_far_apart(harness):
    case = admitted(harness, ROTATE, "    return torch.sin((x.double() * 3 + position).float())")
    assert patched_command.rule(case) is None
    assert "differ between the runs" in case.candidate.unchecked[0]


def test_memory_that_the_baseline_leaves_unwritten_is_not_blamed(harness):
    assert patched_command.rule(admitted(harness, "x.new_empty(16)", "x.new_full((16,), 7)")) is None


def test_ring_of_reused_buffers_is_rejected(harness):
    ring = "RING = __import__('itertools').cycle(torch.empty(3, 8, device=DEVICE))\nHERE = "
    case = admitted(harness, "out := torch.empty_like(x)", "out := next(RING).detach()", "HERE = ", ring)
    assert "call 4 of `Square` overwrites" in patched_command.rule(case).reason


def test_valid_patch_leaves_no_call_unchecked(harness):
    case = admitted(harness, "2 * dy", "dy * 2")
    assert patched_command.rule(case) is None
    assert not case.candidate.unchecked


def test_wins_that_crash_the_command_fail_the_final_checks(harness):
    case = admitted(harness, ROTATE, f"    1 / (position - 90)\n{ROTATE}")
    with final_checks.command_started(harness.workers, harness.profile, [case.candidate], case.edited) as check:
        result = check()
    assert result.verdict == "rejected"
    assert "ZeroDivisionError" in result.reason


@pytest.mark.parametrize(
    ("file", "is_in_scope"),
    [("blocks.json", True), ("warps.json", True), ("tuned.json", True), ("steps.json", False), ("shared.json", False)],
)
def test_table_is_in_scope_if_only_a_site_reads_it(harness, file, is_in_scope):
    candidate = harness.judge({file: b'{"16": {"BLOCK": 32}}'}, until="scope")
    assert candidate.checked_sites == (["ops.py:take"] if is_in_scope else [])
    assert bool(candidate.ruling) is not is_in_scope


def test_changed_entries_of_a_table_are_named(harness):
    case = harness.case(harness.edited("blocks.json", '"BLOCK": 512', '"BLOCK": 256'))
    assert gates.run_gates(case, "scope")
    assert scope.changed_sizes(case) == [512]
    assert "blocks.json (512)" in case.candidate.unchecked[0]


@pytest.mark.slow
def test_verify_does_not_call_a_patch_that_crashes_the_command_correct(tmp_path):
    script = f"{HEADER}\n\ndef double(x):\n    return x * 2\n\n\ndouble(torch.randn(8, device=DEVICE))\n"
    repo = make_repo(tmp_path / "repo", {"main.py": script})
    late = "DEVICE))\n\n\ndef twice(x):\n    return x * 2\n"
    patch = make_patch(repo, "main.py", "return x * 2", "return twice(x)", "DEVICE))\n", late)
    found = answer(kernelhone(repo, "verify", patch, "--site", "double", "--json", "--", sys.executable, "main.py"))
    assert found["correct"] is False
    assert "NameError" in found["reason"]


@pytest.mark.slow
def test_ten_thousand_lengths_take_bounded_space_and_the_rest_is_reported(tmp_path):
    main = "import torch, ops\nfor n in range(1, 10_001):\n    ops.rotate(torch.randn(n, device=ops.DEVICE), n)\n"
    with harness_for(tmp_path / "repo", FILES | {"main.py": main}, site=["rotate"]) as harness:
        assert len(harness.site("rotate").other_calls) < 120
        (report,) = harness.executor.captured()
        assert len(report.sites["ops.py:rotate"].summaries) < DENSE_CALLS + 1000
        case = admitted(harness, "x * 3", "3 * x")
        assert patched_command.rule(case) is None
        assert "of the 10,000 calls" in case.candidate.unchecked[0]


GRAPH = """\
import torch
import ops

x, ids = torch.randn(16, device="cuda"), torch.arange(8, device="cuda")
ops.take(x, ids)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    ops.take(x, ids)
for step in range(100):
    ids[-1] = -1 if step == 90 else 7
    graph.replay()
"""


@pytest.mark.gpu
def test_padded_batch_in_a_late_replay_of_a_cuda_graph_is_checked(tmp_path, few_probes):
    with harness_for(tmp_path / "repo", FILES | {"main.py": GRAPH}) as harness:
        wrong = harness.edited("ops.py", "x_ptr + ids, mask=ids >= 0, other=0", "x_ptr + tl.maximum(ids, 0)")
        assert "captured values" in harness.judge(wrong).ruling.reason
        case = admitted(harness, "x_ptr + ids", "ids + x_ptr")
        assert patched_command.rule(case) is None
        assert "100 of the 101 calls" in case.candidate.unchecked[0]
