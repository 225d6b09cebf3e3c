"""A function of plain PyTorch takes more than its workload shows, and promises less than it happens to give."""

import pytest

from tests.harness import harness_for

OPS = """
import torch


def rotate(q, cos, sin):
    return q * cos[:, None] + q.flip(-1) * sin[:, None]


def center(x):
    return (x - x.mean(1, keepdim=True)).tanh() * 2


def route(logits):
    weights, experts = logits.sigmoid().topk(4, dim=-1, sorted=False)
    return weights / weights.sum(-1, keepdim=True), experts


def rank(scores):
    weights, places = torch.topk(scores.tanh() * 2, 4)
    return weights.exp() + 1, places


def square(x):
    return x.contiguous().sin().square() * 2


def total(x):
    return (x - x.amax(1, keepdim=True)).exp().sum(1)
"""
MAIN = """
import torch
from ops import center, rank, rotate, route, square, total

rotate(torch.randn(4, 3, 6, 16, requires_grad=True), torch.randn(1, 6, 16), torch.randn(1, 6, 16))
center(torch.randn(1, 40, 24))
total(torch.randn(12, 100))
route(torch.randn(12, 64))
rank(torch.randn(12, 64))
square(torch.randn(4, 6, 16).transpose(0, 1).requires_grad_()).backward(torch.randn(6, 4, 16))
"""
UNSORTED = "logits.sigmoid().topk(4, dim=-1, sorted=False)"

pytestmark = pytest.mark.no_gpu


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("plain"), {"ops.py": OPS, "main.py": MAIN}) as opened:
        yield opened


@pytest.mark.parametrize(
    ("old", "new", "is_correct"),
    [
        ("cos[:, None]", "cos[0]", False),
        ("cos[:, None]", "cos.unsqueeze(1)", True),
        ("x.mean(1, keepdim=True)", "x[0].mean(0)", False),
        ("x.mean(1, keepdim=True)", "x.mean(1)[:, None]", True),
    ],
)
def test_axis_of_one_gets_another_size(harness, keep_probes, old, new, is_correct):
    keep_probes(lambda probe: probe.dimensions and probe.values == "fresh" and not probe.dtypes)
    assert harness.judge(harness.edited("ops.py", old, new)).correct is is_correct


def stable(scores, start=0):
    return f"(part[:, {start} : {start + 4}].contiguous() for part in {scores}.sort(descending=True, stable=True))"


@pytest.mark.parametrize(
    ("old", "new", "is_correct"),
    [
        (UNSORTED, stable("logits.sigmoid()"), True),
        (UNSORTED, stable("logits.sigmoid()", start=1), False),
        ("torch.topk(scores.tanh() * 2, 4)", stable("(scores.tanh() * 2)"), True),
        ("* 2, 4)", "* 2, 4, sorted=False)", False),
    ],
)
def test_order_that_pytorch_leaves_open_may_be_the_stable_one(harness, keep_probes, old, new, is_correct):
    keep_probes(lambda probe: probe.values == "sparse")
    judged = harness.judge(harness.edited("ops.py", old, new))
    assert judged.correct is is_correct
    if is_correct:
        assert "stable order" in str(judged.correctness.oracles)


@pytest.mark.parametrize(
    ("sigmoid", "is_correct"),
    [("(logits.double().sigmoid().float())", True), ("(logits.exp() / (1 + logits.exp()))", False)],
)
def test_choice_among_saturated_scores_is_free_but_an_overflow_is_not(harness, keep_probes, sigmoid, is_correct):
    keep_probes(lambda probe: probe.values in ("large", "tiny"))
    judged = harness.judge(harness.edited("ops.py", UNSORTED, stable(sigmoid)))
    assert judged.correct is is_correct, judged.ruling.reason


def test_choice_in_a_row_of_nans_is_free(tmp_path, keep_probes):
    ops = "import torch\ndef count(x):\n    return torch.zeros_like(x).scatter(1, x.softmax(1).mul(2).topk(4)[1], 1).sum(0)\n"
    main = "import ops, torch\nops.count(torch.randn(12, 64))\n"
    keep_probes(lambda probe: probe.values == "infinite")
    rising = "mul(2).nan_to_num(0).add(x.isinf().all(1, True) * torch.arange(x.shape[1]))"
    with harness_for(tmp_path, {"ops.py": ops, "main.py": main}) as harness:
        judged = harness.judge(harness.edited("ops.py", "mul(2)", rising))
    assert judged.correct is True and "stable order" in str(judged.correctness.oracles), judged.ruling.reason


@pytest.mark.parametrize(("order", "is_correct"), [((0, 1), True), ((0, 2), False)])
def test_gradient_may_have_its_inputs_strides_and_no_others(harness, few_probes, order, is_correct):
    hook = f"y = x.view_as(x)\n    y.register_hook(lambda dx: dx.transpose{order}.contiguous().transpose{order})"
    judged = harness.judge(harness.edited("ops.py", "return x.contiguous()", f"{hook}\n    return y.contiguous()"))
    assert judged.correct is is_correct, judged.ruling.reason
    assert is_correct or "gradient of x has strides" in judged.ruling.reason


ONLINE = """import triton
import triton.language as tl

@triton.jit
def total_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    top, total = float("-inf"), 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * width + at, mask=at < width, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 0))
        top, total = new_top, total * RESCALE + tl.sum(tl.exp(x - new_top), 0)
    tl.store(out_ptr + tl.program_id(0), total)

def total(x):
    if not (x.is_cuda or triton.knobs.runtime.interpret):
        return (x - x.amax(1, keepdim=True)).exp().sum(1)
    out, width = x.new_empty(len(x)), x.shape[1]
    total_kernel[(len(x),)](x, out, width, BLOCK=min(4096, triton.next_power_of_2(width)))
    return out
"""


@pytest.mark.parametrize(("rescale", "is_correct"), [("tl.exp(top - new_top)", True), ("1.0", False)])
def test_loop_over_a_new_block_gets_two_whole_blocks(harness, few_probes, rescale, is_correct):
    old = "def total(x):\n    return (x - x.amax(1, keepdim=True)).exp().sum(1)\n"
    judged = harness.judge(harness.edited("ops.py", old, ONLINE.replace("RESCALE", rescale)))
    assert judged.correct is is_correct, judged.ruling.reason
    assert "compiles for a GPU" not in str(judged.unchecked)


LINEAR = """class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(-1)

    @staticmethod
    def backward(ctx, dy):
        return GRADIENT.flip(-1)

def rotate(q, cos, sin):
    return q * cos[:, None] + Flip.apply(q) *"""


@pytest.mark.parametrize(("gradient", "is_warned"), [("dy", False), ("dy.detach()", True)])
def test_linear_function_that_loses_its_second_derivatives_is_told(harness, few_probes, gradient, is_warned):
    old = "def rotate(q, cos, sin):\n    return q * cos[:, None] + q.flip(-1) *"
    judged = harness.judge(harness.edited("ops.py", old, LINEAR.replace("GRADIENT", gradient)))
    assert (judged.correct, "second derivatives" in str(judged.warnings)) == (True, is_warned)
