"""Attention of one new token to a KV cache, with grouped-query heads and a length for each sequence.

Decoding is bound by reading the cache. Why this is fast:

- The query heads that share a KV head are the rows of one tile, so the cache is read once and not once a head. Padding
  the tile to 16 rows costs nothing that matters, and puts the products on the tensor cores.
- Sequences × KV heads is too few programs to fill the GPU, so the keys are split as well. Each split writes its own
  softmax average and log-sum-exp, and a small second kernel weighs them together, in a fixed order.
- All splits are equally long, so a long sequence gets more programs and the load stays even. The length of a split
  comes from the cache's shape. The host never reads `lengths`, so nothing waits and a CUDA graph can replay the call.

The cache may hold NaN past a sequence's length. Masking the scores is then not enough, since 0 × NaN is NaN: the load
of the values is masked too. For a paged cache, look up each tile's page in the loop and leave the rest as it is.
"""

import math

import torch
import triton
import triton.language as tl

# Several programs for each of an H100's 132 SMs, so that the last wave is a small part of the whole.
_PROGRAMS = 1024
_MAX_SPLITS = 64


@triton.jit
def _split_kernel(
    q_ptr, k_ptr, v_ptr, lengths_ptr, partial_ptr, lse_ptr, splits, split_length, scale_log2,
    k_batch_stride, k_head_stride, k_key_stride, v_batch_stride, v_head_stride, v_key_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    batch, kv_head, split = pair // KV_HEADS, pair % KV_HEADS, tl.program_id(1)
    start = split * split_length
    end = tl.minimum(start + split_length, tl.load(lengths_ptr + batch).to(tl.int32))
    if start >= end:
        return

    members, dims = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    rows = pair * GROUP + members
    q_mask = (members < GROUP)[:, None] & (dims < DIM)[None, :]
    q = tl.load(q_ptr + rows[:, None] * DIM + dims[None, :], mask=q_mask, other=0.0)
    k_ptr += batch * k_batch_stride + kv_head * k_head_stride
    v_ptr += batch * v_batch_stride + kv_head * v_head_stride

    peak = tl.full((BLOCK_G,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    acc = tl.zeros((BLOCK_G, BLOCK_D), tl.float32)
    for first_key in range(start, end, BLOCK_N):
        keys = first_key + tl.arange(0, BLOCK_N)
        mask = (keys < end)[:, None] & (dims < DIM)[None, :]
        k = tl.load(k_ptr + keys.to(tl.int64)[:, None] * k_key_stride + dims[None, :], mask=mask, other=0.0)
        v = tl.load(v_ptr + keys.to(tl.int64)[:, None] * v_key_stride + dims[None, :], mask=mask, other=0.0)
        scores = tl.where((keys < end)[None, :], tl.dot(q, k.T) * scale_log2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])
        peak = new_peak

    slots = rows * splits + split
    tl.store(partial_ptr + slots[:, None] * DIM + dims[None, :], acc / total[:, None], mask=q_mask)
    tl.store(lse_ptr + slots, peak + tl.log2(total), mask=members < GROUP)


@triton.jit
def _merge_kernel(
    partial_ptr, lse_ptr, lengths_ptr, out_ptr, splits, split_length,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + row // HEADS)
    each, dims = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    slots = row * splits + each
    # The splits past a sequence's end wrote nothing.
    written = each * split_length < length
    lse = tl.load(lse_ptr + slots, mask=written, other=float("-inf"))
    mask = written[:, None] & (dims < DIM)[None, :]
    partials = tl.load(partial_ptr + slots[:, None] * DIM + dims[None, :], mask=mask, other=0.0)
    weights = tl.exp2(lse - tl.where(length > 0, tl.max(lse, 0), 0.0))
    out = tl.sum(partials * weights[:, None], 0) / tl.where(length > 0, tl.sum(weights, 0), 1.0)
    tl.store(out_ptr + row * DIM + dims, out, mask=dims < DIM)


def decode_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Attends `q[batch, heads, dim]` to the first `lengths[batch]` keys. An empty sequence gives zeros.

    `k` and `v` are 16-bit `[batch, kv_heads, capacity, dim]`, with a last stride of 1.
    """
    batch, heads, dim = q.shape
    _, kv_heads, capacity, _ = k.shape
    q, lengths = q.contiguous(), lengths.contiguous()
    block_n, block_d, group = 64, max(16, triton.next_power_of_2(dim)), heads // kv_heads
    wanted_splits = min(_MAX_SPLITS, triton.cdiv(_PROGRAMS, max(1, batch * kv_heads)))
    # A split of under four tiles would end before its pipeline had filled.
    split_length = max(4, triton.cdiv(capacity, wanted_splits * block_n)) * block_n
    splits = triton.cdiv(capacity, split_length)
    partial = q.new_empty((batch, heads, splits, dim), dtype=torch.float32)
    lse = q.new_empty((batch, heads, splits), dtype=torch.float32)
    out = torch.empty_like(q)
    _split_kernel[(batch * kv_heads, splits)](
        q, k, v, lengths, partial, lse, splits, split_length, math.log2(math.e) / math.sqrt(dim),
        *k.stride()[:3], *v.stride()[:3], KV_HEADS=kv_heads, GROUP=group, DIM=dim,
        BLOCK_G=max(16, triton.next_power_of_2(group)), BLOCK_N=block_n, BLOCK_D=block_d, num_warps=4, num_stages=3,
    )  # fmt: skip
    _merge_kernel[(batch * heads,)](
        partial, lse, lengths, out, splits, split_length, HEADS=heads, DIM=dim, BLOCK_S=_MAX_SPLITS, BLOCK_D=block_d
    )
    return out
