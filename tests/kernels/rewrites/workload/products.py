"""Matmuls."""

import torch
import triton
import triton.language as tl


@triton.jit
def tiled_kernel(a_ptr, b_ptr, c_ptr, M, N, K, b_row, b_col, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    pid_m = tl.program_id(0)
    pid_n = tl.program_id(1)
    rows, cols, ks = pid_m * BM + tl.arange(0, BM), pid_n * BN + tl.arange(0, BN), tl.arange(0, BK)
    a_ptrs = a_ptr + rows[:, None] * K + ks[None, :]
    b_ptrs = b_ptr + ks[:, None] * b_row + cols[None, :] * b_col
    c = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        a = tl.load(a_ptrs, mask=(rows[:, None] < M) & (ks[None, :] < K - k * BK), other=0.0)
        b = tl.load(b_ptrs, mask=(ks[:, None] < K - k * BK) & (cols[None, :] < N), other=0.0)
        c = tl.dot(a, b, c)
        a_ptrs += BK
        b_ptrs += BK * b_row
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], c, mask=(rows[:, None] < M) & (cols[None, :] < N))


def linear(a, weight):
    b = weight.T
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    grid = (triton.cdiv(M, 64), triton.cdiv(N, 32))
    tiled_kernel[grid](a, b, c, M, N, K, b.stride(0), b.stride(1), BM=64, BN=32, BK=32)
    return c


@triton.jit
def skinny_kernel(a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    c = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        a = tl.load(a_ptr + rows * K + ks[None, :], mask=(rows < M) & (ks[None, :] < K), other=0.0)
        c = tl.dot(a, tl.load(b_ptr + ks[:, None] * N + cols, mask=(ks[:, None] < K) & (cols < N), other=0.0), c)
    tl.store(c_ptr + rows * N + cols, c, mask=(rows < M) & (cols < N))


def few_rows(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    grid = (triton.cdiv(M, 256), triton.cdiv(N, 32))
    skinny_kernel[grid](a, b, c, M, N, K, BM=256, BN=32, BK=32)
    return c


@triton.jit
def widened_kernel(a_ptr, b_ptr, c_ptr, M, N, K: tl.constexpr, BLOCK: tl.constexpr):
    pid, n_tiles = tl.program_id(0), tl.cdiv(N, BLOCK)
    pid_m = pid // n_tiles
    pid_n = pid % n_tiles
    rows, cols, ks = pid_m * BLOCK + tl.arange(0, BLOCK), pid_n * BLOCK + tl.arange(0, BLOCK), tl.arange(0, K)
    a = tl.load(a_ptr + rows[:, None] * K + ks[None, :], mask=rows[:, None] < M, other=0.0).to(tl.float32)
    b = tl.load(b_ptr + ks[:, None] * N + cols[None, :], mask=cols[None, :] < N, other=0.0).to(tl.float32)
    c = tl.dot(a, b)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], c, mask=(rows[:, None] < M) & (cols[None, :] < N))


def widened(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    widened_kernel[(triton.cdiv(M, 32) * triton.cdiv(N, 32),)](a, b, c, M, N, K, BLOCK=32)
    return c


@triton.jit
def exponential_kernel(a_ptr, b_ptr, c_ptr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    weights = tl.exp(tl.load(a_ptr + at).to(tl.float32))
    tl.store(c_ptr + at, tl.dot(weights, tl.load(b_ptr + at).to(tl.float32)))


def exponential_product(a, b):
    c = torch.empty_like(a)
    exponential_kernel[(1,)](a, b, c, a.shape[0])
    return c


@triton.jit
def wide_kernel(a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    c = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        a = tl.load(a_ptr + rows * K + ks[None, :], mask=(rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(b_ptr + ks[:, None] * N + cols, mask=(ks[:, None] < K) & (cols < N), other=0.0)
        c += tl.dot(a, b)
    tl.store(c_ptr + rows * N + cols, c, mask=(rows < M) & (cols < N))


def short_and_wide(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    grid = (triton.cdiv(M, 16), triton.cdiv(N, 64))
    wide_kernel[grid](a, b, c, M, N, K, BM=16, BN=64, BK=32)
    return c
