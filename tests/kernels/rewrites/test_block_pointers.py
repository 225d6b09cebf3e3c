"""A new body is written with plain pointers, so kernels with block pointers get the same rewrites as others."""

import ast
import inspect
import textwrap
from pathlib import Path

import pytest
import triton.language as tl

from kernelhone.evidence import Symbol
from kernelhone.kernels.analysis.block_pointers import with_plain_pointers
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.source.codebase import Codebase
from tests.harness import harness_for
from tests.kernels.rewrites.cases import site_view_of
from tests.kernels.rewrites.checks import assert_correct, first_edit
from tests.repos import HEADER

OPS = f"""{HEADER}

@triton.jit
def exp(x):
    return tl.exp(x.to(tl.float32))


@triton.jit
def decode_kernel(q, k, v, y, n, group, D: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(0)
    shared = head // group
    query = tl.make_block_ptr(q + head * D, (D,), (1,), (0,), (D,), (0,))
    keys = tl.make_block_ptr(k + shared * n * D, (n, D), (D, 1), (0, 0), (BLOCK, D), (1, 0))
    values = tl.make_block_ptr(v + shared * n * D, (n, D), (D, 1), (0, 0), (BLOCK, D), (1, 0))
    vector = tl.load(query).to(tl.float32)
    peak, total, out = tl.full((1,), -float("inf"), tl.float32), tl.zeros((1,), tl.float32), tl.zeros((D,), tl.float32)
    for start in range(0, n, BLOCK):
        key = tl.load(keys, boundary_check=(0,), padding_option="zero")
        value = tl.load(values, boundary_check=(0,), padding_option="zero")
        scores = tl.where(start + tl.arange(0, BLOCK) < n, tl.sum(vector[None, :] * key, 1) / 4, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = exp(scores - new_peak), exp(peak - new_peak)
        total = total * decay + tl.sum(weights)
        out = out * decay + tl.sum(weights[:, None] * value, 0)
        peak = new_peak
        keys = tl.advance(keys, (BLOCK, 0))
        values = tl.advance(values, (BLOCK, 0))
    result = tl.make_block_ptr(y + head * D, (D,), (1,), (0,), (D,), (0,))
    tl.store(result, (out / total).to(result.dtype.element_ty))


def decode(q, k, v):
    y, group = torch.empty_like(q), q.shape[0] // k.shape[0]
    decode_kernel[(q.shape[0],)](q, k, v, y, k.shape[1], group, D=16, BLOCK=16)
    return y


@triton.jit
def shift_kernel(x, y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    for start in range(0, n, BLOCK):
        source = tl.make_block_ptr(x + row, (n,), (1,), (start - 3,), (BLOCK,), (0,))
        target = tl.make_block_ptr(y + row, (n,), (1,), (start,), (BLOCK,), (0,))
        tl.store(target, tl.load(source, boundary_check=(0,), padding_option="zero"), boundary_check=(0,))


def shifted(x):
    y = torch.empty_like(x)
    shift_kernel[(x.shape[0],)](x, y, x.shape[1], BLOCK=32)
    return y
"""
MAIN = """\
import ops, torch
ops.decode(*(torch.randn(*shape, device=ops.DEVICE).half() for shape in ((4, 16), (2, 200, 16), (2, 200, 16))))
ops.shifted(torch.randn(3, 100, device=ops.DEVICE))
"""
MADE = "p = tl.make_block_ptr(x, (n,), (1,), (0,), (8,), (0,))\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    if "removed" in inspect.getsource(tl.make_block_ptr):
        pytest.skip("this Triton has no block pointers")
    with harness_for(tmp_path_factory.mktemp("block_pointers"), {"ops.py": OPS, "main.py": MAIN}) as harness:
        yield harness


@pytest.mark.parametrize(
    ("site", "name"), [("decode", "packed-heads"), ("decode", "split-reduction"), ("shifted", "loop-to-grid")]
)
def test_rewrite_goes_into_a_copy_and_gives_the_same_results(harness, site, name):
    (rewrite,) = REWRITES[name](site_view_of(harness, site, name))
    sources = first_edit(rewrite)
    assert sources["ops.py"].count(b"make_block_ptr") == OPS.count("make_block_ptr")
    assert_correct(harness, site, sources)


def lowered(body):
    source = f"{HEADER}\n@triton.jit\ndef k(x, n):\n{textwrap.indent(body, '    ')}\n"
    kernel = Kernel.find(Codebase(Path("nowhere"), {"f.py": source.encode()}), Symbol(file="f.py", name="k"))
    return [ast.unparse(statement) for statement in with_plain_pointers(kernel).node.body]


def test_advance_moves_the_addresses_and_the_indices_that_the_mask_tests():
    assert lowered(MADE + "p = tl.advance(p, (-2,))\ntl.load(p, boundary_check=(0,), padding_option='nan')") == [
        "p_index = tl.arange(0, 8)",
        "p = x + p_index",
        "p += -2",
        "p_index += -2",
        "tl.load(p, mask=(p_index >= 0) & (p_index < n), other=float('nan'))",
    ]


@pytest.mark.parametrize(
    "rest",
    [
        "other = tl.advance(p, (8,))",
        "helper(p)",
        "n = n - 1\ntl.load(p, boundary_check=(0,))",
        "p = tl.make_block_ptr(x, (n,), (2,), (0,), (8,), (0,))",
        "tl.load(p, boundary_check=(n,))",
        "tl.load(p, boundary_check=(0,), padding_option=n)",
    ],
)
def test_pointer_that_cannot_be_followed_is_left_as_it_is(rest):
    assert "make_block_ptr" in lowered(MADE + rest)[0]
