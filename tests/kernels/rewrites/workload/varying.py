"""Kernels that are specialized for a length."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def negate_kernel(x_ptr, y_ptr, n: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, -tl.load(x_ptr + at, mask=at < n), mask=at < n)


def negated(x):
    y, n = torch.empty_like(x), x.numel()
    negate_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    return y


@triton.jit
def unrolled_kernel(x_ptr, y_ptr, n: tl.constexpr):
    total = 0.0
    for at in tl.static_range(n):
        total += tl.load(x_ptr + at)
    tl.store(y_ptr, total)


def unrolled_total(x):
    unrolled_kernel[(1,)](x, y := x.new_empty(1), x.numel())
    return y
