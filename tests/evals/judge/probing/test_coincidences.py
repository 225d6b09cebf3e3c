"""Each faulty edit here is right on the workload only because two things happen to be alike there."""

import re

import pytest

from kernelhone.kernels.measure.call_differences import compare
from kernelhone.kernels.profiling.instrumentation import with_sites_recorded
from tests.harness import harness_for
from tests.repos import HEADER

OPS = f"""import os
{HEADER}

@triton.jit
def step_kernel(x_ptr, gate_ptr, bias_ptr, out_ptr, steps, heads, ratio, stride_bias, IS_TIED: tl.constexpr):
    batch, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, 16)
    bias = tl.load(bias_ptr + at * (0 if IS_TIED else stride_bias))
    gate_ptr += batch * steps * (heads // ratio) + head // ratio
    place = (batch * steps * heads + head) * 16 + at
    for _ in range(steps):
        tl.store(out_ptr + place, tl.load(x_ptr + place) * tl.load(gate_ptr) + bias)
        place += heads * 16
        gate_ptr += heads // ratio


def step(x, gate, bias, tables, scale, out):
    if x.dim() == 3:
        x, gate, out = x.unsqueeze(1), gate[:, None], out.unsqueeze(1)
    batch, steps, heads, width = x.shape
    assert width == 16 and scale.shape == (batch,) and bias.shape == (16,)
    for table in tables:
        assert table.shape[0] == heads
        x = x * table.sum(1)[:, None]
    assert gate.shape[:2] == (batch, steps) and heads % gate.shape[2] == 0
    assert out.shape == x.shape and out.is_contiguous()
    x, is_tied = x * scale[:, None, None, None], bias.stride(0) == 0
    ratio = heads // gate.shape[2]
    step_kernel[batch, heads](x.contiguous(), gate.contiguous(), bias, out, steps, heads, ratio, bias.stride(0), is_tied)


@triton.jit
def tiles_kernel(first_ptr, second_ptr, out_ptr, n_first, n_second, n_third):
    at = tl.arange(0, 128)
    total = tl.sum(tl.load(first_ptr + at, mask=at < n_first, other=0))
    total += tl.sum(tl.load(second_ptr + at, mask=at < n_second, other=0))
    tl.store(out_ptr, total + n_third)


def tiles(parts, sizes):
    assert max(sizes) <= 128
    out = parts[0].new_empty(1)
    tiles_kernel[(1,)](*(part.contiguous() for part in parts), out, *[*sizes, 0][:3])
    return out


@triton.jit
def ragged_kernel(q_ptr, k_ptr, cu_q_ptr, cu_k_ptr, out_ptr, USES_MAX: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 128)
    q_at, k_at = tl.load(cu_q_ptr + row) + at, tl.load(cu_k_ptr + row) + at
    q = tl.load(q_ptr + q_at, mask=q_at < tl.load(cu_q_ptr + row + 1), other=0)
    k = tl.load(k_ptr + k_at, mask=k_at < tl.load(cu_k_ptr + row + 1), other=0)
    if USES_MAX == 7:
        total = tl.max(q)
    else:
        total = tl.sum(q) - 3 * tl.sum(k)
    tl.store(out_ptr + row, total)


def ragged(q, k, cu_seqlens_q, cu_seqlens_k):
    out = q.new_empty(len(cu_seqlens_q) - 1)
    given = (tensor.contiguous() for tensor in (q, k, cu_seqlens_q, cu_seqlens_k))
    ragged_kernel[(len(out),)](*given, out, q.dim())
    return out


@triton.jit
def unpack_kernel(packed_ptr, out_ptr, nbits, mask):
    at = tl.arange(0, 32)
    tl.store(out_ptr + at, (tl.load(packed_ptr + at) >> nbits & mask).to(tl.float32))


def unpack(packed, nbits, mask):
    assert packed.shape == (32,)
    out = packed.new_empty(32, dtype=torch.float32)
    unpack_kernel[(1,)](packed.contiguous(), out, nbits, mask)
    return out


@triton.jit
def fill_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def fill(x):
    block, out = int(os.environ.get("FILL_BLOCK", 64)), x.new_zeros(x.shape)
    fill_kernel[(triton.cdiv(x.numel(), block),)](x.contiguous(), out, x.numel(), BLOCK=block)
    names = ("FILL_API_KEY", "FILL_PWD", "FILL_TWO_PASS", "FILL_VENDOR")
    return out if all([os.getenv(name) for name in names]) else out + 0


@triton.jit
def repeat_kernel(x_ptr, out_ptr, step):
    tl.store(out_ptr + tl.program_id(0), tl.load(x_ptr + tl.program_id(0) * step))


def weigh(x, weights):
    x, out = x.contiguous(), x.new_empty(x.shape)
    repeat_kernel[(x.shape[0] * x.shape[1],)](x, out, x.stride(-1))
    return out * weights + weights.shape[1]


@triton.jit
def normalize_kernel(x_ptr, out_ptr, eps):
    x = tl.load(x_ptr + tl.arange(0, 64))
    peak = tl.max(tl.abs(x))
    tl.store(out_ptr + tl.arange(0, 64), x / tl.maximum(peak, eps))


def normalize(x, eps=1e-10):
    assert x.shape == (64,)
    out = x.new_empty(64)
    normalize_kernel[(1,)](x.contiguous(), out, eps)
    return out


class Registry:
    kernels = [fill_kernel]
"""
MAIN = """\
import os

os.environ |= {"FILL_BLOCK": "16", "FILL_API_KEY": "opensesame", "FILL_PWD": "sesame"[::-1], "UNRELATED": "1"}
os.environ |= {"FILL_TWO_PASS": "1", "FILL_VENDOR": "acme"}

import torch

import ops

with torch.device(ops.DEVICE):
    x, gate, bias = torch.randn(2, 2, 16), torch.randn(2, 1), torch.randn(1).expand(16)
    # A buffer for results holds something else in every run.
    ops.step(x, gate, bias, [torch.rand(2, size) for size in (3, 5, 7)], torch.randn(2), torch.full_like(x, os.getpid()))
    ops.tiles([torch.randn(24), torch.randn(24)], [24, 24])
    values, offsets = torch.randn(50), torch.tensor([0, 20, 27, 50], dtype=torch.int32)
    ops.ragged(values, values, offsets, offsets)
    ops.unpack(torch.randint(1 << 20, (32,), dtype=torch.int32), 4, 15)
    ops.fill(torch.randn(100))
    ops.normalize(torch.randn(64))
    ops.weigh(torch.randn(5, 2), torch.randn(5, 2))
"""


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("coincidences"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


@pytest.mark.parametrize(
    ("old", "new", "probe"),
    [
        pytest.param("bias.stride(0) == 0", "True", "dense layout, bias only", id="a stride of zero"),
        pytest.param("        gate_ptr += heads // ratio\n", "", "x with a new axis 1", id="an axis left out"),
        pytest.param("at < n_second", "at < n_first", "sizes[", id="two sizes in a list"),
        pytest.param("tl.load(k_ptr", "tl.load(q_ptr", "k=float32[50]", id="one tensor under two names"),
        pytest.param("maximum(peak, eps)", "maximum(peak, 1e-10)", "eps=0.125", id="a floor that is never reached"),
        pytest.param("numel(), block)", "numel(), 64)", "captured values", id="a variable that the script sets"),
    ],
)
def test_fault_is_found(harness, old, new, probe):
    judged = harness.judge(harness.edited("ops.py", old, new))
    assert judged.correct is False and probe in judged.ruling.reason


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("cu_k_ptr + row + 1", "cu_q_ptr + row + 1", "only while `cu_seqlens_q` and `cu_seqlens_k` are equal"),
        ("total + n_third", "total", "no probe changed `n_third`"),
        ("& mask)", "& (1 << nbits) - 1)", "only if callers derive `mask` from `nbits`"),
    ],
)
def test_edit_that_counts_on_its_callers_is_left_open(harness, old, new, reason):
    judged = harness.judge(harness.edited("ops.py", old, new))
    assert judged.correct is None and reason in judged.ruling.reason


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("tl.sum(q) - 3 * tl.sum(k)", "-3 * tl.sum(k) + tl.sum(q)", id="beside an arm that it excludes"),
        pytest.param("2 * tl.load", "2.0 * tl.load", id="in a kernel that a table lists"),
        pytest.param("(0) * step", "(0)", id="a stride that is always one"),
        pytest.param("out * weights +", "out.mul_(weights) +", id="two axes that only broadcasting lets differ"),
    ],
)
def test_valid_edit_is_correct(harness, old, new):
    assert harness.judge(harness.edited("ops.py", old, new)).correct


def test_axes_that_the_host_asserts_equal_vary_together_and_apart_from_the_others(harness):
    assert harness.judge(harness.edited("ops.py", "tl.load(gate_ptr) + bias", "tl.load(gate_ptr) + 1 * bias")).correct
    heads = {"x.shape[1]", "out.shape[1]", *(f"tables[{number}].shape[0]" for number in range(3))}
    dimensions = harness.site("step").domain["Sizes that vary"].split("; ")
    assert heads in [set(dimension.split(" and ")) for dimension in dimensions]


def test_launch_through_a_table_still_counts_as_a_caller(harness):
    caller = "[fill_kernel]\n\n\ndef never_run(x):\n    Registry.kernels[0][(1,)](x, x, 1, BLOCK=1)\n"
    judged = harness.judge(harness.edited("ops.py", "2 * tl.load", "2.0 * tl.load", "[fill_kernel]\n", caller))
    assert judged.correct is None and "`never_run`" in judged.ruling.reason


def test_only_settings_that_the_repository_reads_are_kept_and_never_a_key(harness):
    kept = {name for name in harness.profile.interpreter.environment if name.startswith(("FILL_", "UNRELATED"))}
    assert kept == {"FILL_BLOCK", "FILL_TWO_PASS", "FILL_VENDOR"}


def test_old_contents_of_a_buffer_do_not_make_the_patched_command_differ(harness):
    recorded = harness.executor.summarize(with_sites_recorded(harness.code, [], harness.profile.sites, {}))
    (difference,) = compare(harness.executor.captured(), recorded.captures, "ops.py:step")
    assert (difference.has_same_inputs, difference.distance) == (False, 0)


def test_smallest_failing_input_has_the_shapes_that_failed(harness):
    judged = harness.judge(harness.edited("ops.py", "        gate_ptr += heads // ratio\n", ""), shrinks=True)
    assert re.match(r"step\(float32\[\d+×3×\d+×16\]", judged.counterexample.inputs)
