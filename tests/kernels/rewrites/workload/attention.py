"""Tiles under causal masks, windows and padding."""

import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, o_ptr, n, IS_CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    rows, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + rows[:, None] * D + dims, mask=rows[:, None] < n, other=0.0)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    total, o = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + cols[:, None] * D + dims, mask=cols[:, None] < n, other=0.0)
        v = tl.load(v_ptr + cols[:, None] * D + dims, mask=cols[:, None] < n, other=0.0)
        scores = tl.where(cols[None, :] < n, tl.dot(q, tl.trans(k)) * 0.25, -float("inf"))
        if IS_CAUSAL:
            scores = tl.where(rows[:, None] >= cols[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        o = tl.dot(weights.to(v.dtype), v, o * shrink[:, None])
        peak = new_peak
    tl.store(o_ptr + rows[:, None] * D + dims, o / total[:, None], mask=rows[:, None] < n)


def causal_attention(q, k, v):
    o = torch.empty_like(q)
    attention_kernel[(triton.cdiv(q.shape[0], 16),)](q, k, v, o, q.shape[0], IS_CAUSAL=True, D=q.shape[1], BLOCK=16)
    return o


@triton.jit
def gradient_kernel(q_ptr, k_ptr, do_ptr, dv_ptr, n, window, D: tl.constexpr, BLOCK: tl.constexpr):
    first_key = tl.program_id(0) * BLOCK
    keys, dims = first_key + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    k = tl.load(k_ptr + keys * D + dims, mask=keys < n, other=0.0)
    q_ptrs = q_ptr + tl.arange(0, BLOCK)[:, None] * D + dims
    dv = tl.zeros((BLOCK, D), tl.float32)
    for block in range(tl.cdiv(n, BLOCK)):
        queries = block * BLOCK + tl.arange(0, BLOCK)
        q = tl.load(q_ptrs, mask=queries[:, None] < n, other=0.0)
        do = tl.load(do_ptr + queries[:, None] * D + dims, mask=queries[:, None] < n, other=0.0)
        is_hidden = (keys > queries[None, :]) | (queries[None, :] - keys >= window)
        weights = tl.where(is_hidden, 0.0, tl.sigmoid(tl.dot(k, q.T)))
        dv += tl.dot(weights.to(do.dtype), do)
        q_ptrs += BLOCK * D
    tl.store(dv_ptr + keys * D + dims, dv, mask=keys < n)


def window_gradient(q, k, do, window):
    dv = torch.empty_like(do)
    gradient_kernel[(triton.cdiv(q.shape[0], 16),)](q, k, do, dv, q.shape[0], window, D=q.shape[1], BLOCK=16)
    return dv


@triton.jit
def projection_kernel(x_ptr, w_ptr, lengths_ptr, y_ptr, n, D: tl.constexpr, BLOCK: tl.constexpr):
    block, batch = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths_ptr + batch)
    rows, dims = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)
    at = (batch * n + rows) * D + dims[None, :]
    x = tl.load(x_ptr + at, mask=rows < length, other=0.0)
    w = tl.load(w_ptr + dims[:, None] * D + dims[None, :])
    tl.store(y_ptr + at, tl.dot(x, w), mask=rows < length)


def padded_projection(x, w, lengths):
    y = torch.zeros_like(x)
    projection_kernel[(triton.cdiv(x.shape[1], 16), x.shape[0])](x, w, lengths, y, x.shape[1], D=x.shape[2], BLOCK=16)
    return y


@triton.jit
def decode_kernel(q_ptr, k_ptr, v_ptr, lengths_ptr, o_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    batch, dims = tl.program_id(0), tl.arange(0, D)
    q, length = tl.load(q_ptr + batch * D + dims), tl.load(lengths_ptr + batch)
    peak, total, o = -float("inf"), 0.0, tl.zeros((D,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        at = (batch * n + cols[:, None]) * D + dims[None, :]
        k = tl.load(k_ptr + at, mask=cols[:, None] < length, other=0.0)
        v = tl.load(v_ptr + at, mask=cols[:, None] < length, other=0.0)
        scores = tl.where(cols < length, tl.sum(tl.trans(k) * q[:, None], 0), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, shrink = tl.exp2((scores - new_peak) * scale), tl.exp2((peak - new_peak) * scale)
        total = total * shrink + tl.sum(weights)
        o = o * shrink + tl.sum(weights[:, None] * v, 0)
        peak = new_peak
    tl.store(o_ptr + batch * D + dims, o / total)


def decode(q, k, v, lengths):
    o = torch.empty_like(q)
    decode_kernel[(q.shape[0],)](q, k, v, lengths, o, k.shape[1], 0.5, D=q.shape[1], BLOCK=16)
    return o


@triton.jit
def shared_decode_kernel(q_ptr, k_ptr, v_ptr, y_ptr, n, group, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(0)
    shared = head // group
    dims = tl.arange(0, D)
    q = tl.load(q_ptr + head * D + dims).to(tl.float32)
    peak, total, y = float("-inf"), 0.0, tl.zeros((D,), tl.float32)
    for start in range(0, n, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at = (shared * n + keys)[:, None] * D + dims[None, :]
        k = tl.load(k_ptr + at, mask=keys[:, None] < n, other=0).to(tl.float32)
        v = tl.load(v_ptr + at, mask=keys[:, None] < n, other=0).to(tl.float32)
        scores = tl.where(keys < n, tl.sum(q[None, :] * k * scale, 1), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        y = y * decay + tl.sum(weights[:, None] * v, 0)
        peak = new_peak
    tl.store(y_ptr + head * D + dims, y / total)


def shared_decode(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    y, group = torch.empty_like(q), q.shape[0] // k.shape[0]
    shared_decode_kernel[(q.shape[0],)](q, k, v, y, k.shape[1], group, 0.25, D=16, BLOCK=32)
    return y
