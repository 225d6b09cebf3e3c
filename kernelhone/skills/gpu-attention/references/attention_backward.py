"""Causal attention with grouped-query heads, backward, for Hopper.

With P the softmax and `delta = rowsum(out * dout)`, the scores' gradient is `dS = P * (dout Vᵀ - delta)`. Then
`dQ = dS K`, `dK = dSᵀ Q` and `dV = Pᵀ dout`.

Why it is fast:

- P is recomputed from the forward's log-sum-exp, with one `exp2` and no reduction.
- Each gradient has one owner: a kernel over query tiles sums dQ, and one over key tiles sums dK and dV, across all the
  query heads that share those keys. That takes seven matmuls where atomics on dQ would take five, but it needs no fp32
  buffer, no fill and no cast, and the bits repeat.
- The second kernel computes the scores already transposed, so no tile in registers is ever transposed.
- The first kernel has `dout` at hand, so it computes `delta` as well and saves a launch.
- Only tiles on the diagonal are masked, and the softmax scale is applied once, after the loop.

Past the end of the sequence TMA reads zeros for `q` and `dout`, so those rows add nothing to dK and dV.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _load(desc, batch, head, first):
    tile = desc.load([batch, head, first, 0])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def _store(desc, batch, head, first, tile):
    desc.store([batch, head, first, 0], tile.to(desc.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _query_gradient_kernel(
    q_desc, out_desc, dout_desc, dq_desc, k_desc, v_desc, lse_ptr, delta_ptr, length, scale, scale_log2,
    HEADS: tl.constexpr, GROUP: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(length, OWNED)
    head = tl.program_id(0) % HEADS
    first_query = (tiles - 1 - tl.program_id(0) // HEADS % tiles) * OWNED
    batch = tl.program_id(0) // HEADS // tiles
    queries = first_query + tl.arange(0, OWNED)
    rows = (batch.to(tl.int64) * HEADS + head) * tiles * OWNED + queries

    q = _load(q_desc, batch, head, first_query)
    dout = _load(dout_desc, batch, head, first_query)
    delta = tl.sum(_load(out_desc, batch, head, first_query).to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(delta_ptr + rows, delta)
    lse = tl.load(lse_ptr + rows)

    dq = tl.zeros(q.shape, tl.float32)
    # Unrolled into two loops: the keys before this tile, then the diagonal.
    for diagonal in tl.static_range(2):
        for first_key in range(first_query if diagonal else 0, first_query + diagonal * OWNED, STEP):
            k = _load(k_desc, batch, head // GROUP, first_key)
            v = _load(v_desc, batch, head // GROUP, first_key)
            p = tl.exp2(tl.dot(q, k.T) * scale_log2 - lse[:, None])
            if diagonal:
                p = tl.where(queries[:, None] >= first_key + tl.arange(0, STEP)[None, :], p, 0.0)
            ds = p * (tl.dot(dout, v.T) - delta[:, None])
            dq = tl.dot(ds.to(k.dtype), k, dq)
    _store(dq_desc, batch, head, first_query, dq * scale)


@triton.jit
def _key_value_gradient_kernel(
    k_desc, v_desc, dk_desc, dv_desc, q_desc, dout_desc, lse_ptr, delta_ptr, length, scale, scale_log2,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(length, OWNED)
    kv_head = tl.program_id(0) % KV_HEADS
    first_key = tl.program_id(0) // KV_HEADS % tiles * OWNED
    batch = tl.program_id(0) // KV_HEADS // tiles
    keys = first_key + tl.arange(0, OWNED)

    k = _load(k_desc, batch, kv_head, first_key)
    v = _load(v_desc, batch, kv_head, first_key)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    # Unrolled into two loops: the diagonal, then the queries after this tile.
    for after in tl.static_range(2):
        start = first_key + after * OWNED
        steps = tl.cdiv(length - start, STEP) if after else OWNED // STEP
        # One loop covers the query tiles of all the group's heads, so that the pipeline fills only once.
        for step in range(steps * GROUP):
            head = kv_head * GROUP + step % GROUP
            first_query = start + step // GROUP * STEP
            queries = first_query + tl.arange(0, STEP)
            head_offset = (batch.to(tl.int64) * KV_HEADS * GROUP + head) * tiles * OWNED
            q = _load(q_desc, batch, head, first_query)
            dout = _load(dout_desc, batch, head, first_query)
            lse = tl.load(lse_ptr + head_offset + queries)
            delta = tl.load(delta_ptr + head_offset + queries)
            p = tl.exp2(tl.dot(k, q.T) * scale_log2 - lse[None, :])
            if not after:
                p = tl.where(queries[None, :] >= keys[:, None], p, 0.0)
            ds = p * (tl.dot(v, dout.T) - delta[None, :])
            dv = tl.dot(p.to(q.dtype), dout, dv)
            dk = tl.dot(ds.to(q.dtype), q, dk)
    _store(dk_desc, batch, kv_head, first_key, dk * scale)
    _store(dv_desc, batch, kv_head, first_key, dv)


def attention_backward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, dout: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of `q`, `k` and `v`. The layouts, `out` and `lse` are those of `attention_forward.py`."""
    batch, heads, length, dim = q.shape
    kv_heads = k.shape[1]
    # Autograd may pass an expanded gradient, which TMA cannot read.
    dout = dout.contiguous()
    owned, step, block_d = 128, 64, max(16, triton.next_power_of_2(dim))
    # Whole tiles of `lse` and `delta` need no masks in the second kernel's loop.
    lse = torch.nn.functional.pad(lse, (0, -length % owned))
    dq, dk, dv, delta = (torch.empty_like(tensor) for tensor in (q, k, v, lse))

    def described(rows: int, *tensors: torch.Tensor) -> list[TensorDescriptor]:
        return [TensorDescriptor.from_tensor(tensor, [1, 1, rows, block_d]) for tensor in tensors]

    shared = (lse, delta, length, dim**-0.5, math.log2(math.e) * dim**-0.5)
    options = {"GROUP": heads // kv_heads, "OWNED": owned, "STEP": step, "num_warps": 8, "num_stages": 3}
    tiles = batch * triton.cdiv(length, owned)
    _query_gradient_kernel[(tiles * heads,)](
        *described(owned, q, out, dout, dq), *described(step, k, v), *shared, HEADS=heads, **options
    )
    _key_value_gradient_kernel[(tiles * kv_heads,)](
        *described(owned, k, v, dk, dv), *described(step, q, dout), *shared, KV_HEADS=kv_heads, **options
    )
    return dq, dk, dv
