"""Host code that does more than its kernel needs, and code that looks so but does not."""

import time

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x_ptr, y_ptr, x_stride, n, scale, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(y_ptr + row * n + cols, tl.load(x_ptr + row * x_stride + cols, mask=cols < n) * scale, mask=cols < n)


def zeroed(x):
    rows, n = x.shape
    y = torch.zeros((rows, n), dtype=x.dtype, device=x.device)
    scale_kernel[(rows,)](x, y, x.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def zeroed_like(x):
    n = x.shape[-1]
    y = torch.zeros_like(x).contiguous()
    scale_kernel[(x.numel() // n,)](x, y, n, n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def padded(x):
    rows, n = x.shape
    y = x.new_zeros((rows + 1, n))
    scale_kernel[(rows,)](x, y, x.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def cloned(x):
    y, n = x.new_empty(x.shape), x.shape[1]
    own = x.clone()
    scale_kernel[(x.shape[0],)](own, y, own.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def cloned_then_overwritten(x):
    n = x.shape[1]
    own = x.clone()
    scale_kernel[(x.shape[0],)](own, x, own.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    return x


def packed(x):
    x = x.contiguous()
    y, n = x.new_empty(x.shape), x.shape[1]
    scale_kernel[(x.shape[0],)](x, y, x.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def packed_for_a_fixed_stride(x):
    x = x.contiguous()
    y, n = x.new_empty(x.shape), x.shape[1]
    scale_kernel[(x.shape[0],)](x, y, n, n, 2.0, BLOCK=triton.next_power_of_2(n))
    return y


def waiting(x):
    y, n = x.new_empty(x.shape), x.shape[1]
    scale_kernel[(x.shape[0],)](x, y, x.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    if x.is_cuda:
        torch.cuda.synchronize()
    return y


def timed(x):
    y, n, began = x.new_empty(x.shape), x.shape[1], time.perf_counter()
    scale_kernel[(x.shape[0],)](x, y, x.stride(0), n, 2.0, BLOCK=triton.next_power_of_2(n))
    if x.is_cuda:
        torch.cuda.synchronize()
    assert time.perf_counter() >= began
    return y


def by_peak(x):
    y, n = x.new_empty(x.shape), x.shape[1]
    peak = x.abs().max().item()
    scale_kernel[(x.shape[0],)](x, y, x.stride(0), n, peak, BLOCK=triton.next_power_of_2(n))
    return y


def by_reported_peak(x):
    y, n = x.new_empty(x.shape), x.shape[1]
    peak = x.abs().max().item()
    scale_kernel[(x.shape[0],)](x, y, x.stride(0), n, peak, BLOCK=triton.next_power_of_2(n))
    return y, peak
