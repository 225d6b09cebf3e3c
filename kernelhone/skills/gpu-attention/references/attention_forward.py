"""Causal attention with grouped-query heads, forward, for Hopper.

Why it is fast:

- The scores never reach memory. A program keeps one tile of queries, and folds each tile of keys into a running
  maximum, sum and output.
- Keys that every query of the tile can see get a loop with no mask. Only the tile on the diagonal pays for one, and
  the tiles above it are never loaded.
- The softmax competes with the matmuls for time, so it is cut to one FMA and one `exp2` a score: log2(e) is folded into
  the scale, the row's maximum is scaled in place of the tile, and the division waits until the end.
- TMA computes the addresses, in 64 bits, and reads zeros past each edge. That frees registers for 128×128 tiles.
- The last queries see the most keys, so they start first. Heads that share keys run side by side, and share them in L2.

Every query sees key 0 in its first tile, so the maximum is finite from then on. A window or a padding mask breaks that:
subtract 0 while the maximum is still -inf, and divide by 1 where the sum is 0.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _fold_tile(scores, v, peak, total, acc, scale_log2):
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = total * shrink + tl.sum(weights, 1)
    return new_peak, total, tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])


@triton.jit
def _attention_forward_kernel(
    q_desc, k_desc, v_desc, out_desc, lse_ptr, length, scale_log2,
    HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(length, BLOCK)
    head = tl.program_id(0) % HEADS
    first_query = (tiles - 1 - tl.program_id(0) // HEADS % tiles) * BLOCK
    batch = tl.program_id(0) // HEADS // tiles

    q = q_desc.load([batch, head, first_query, 0]).reshape(BLOCK, BLOCK_D)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    # If the loop might not run, ptxas makes each `wgmma` wait for the one before (its warning C7515).
    if first_query > 0:
        for first_key in range(0, first_query, BLOCK):
            k = k_desc.load([batch, head // GROUP, first_key, 0]).reshape(BLOCK, BLOCK_D)
            v = v_desc.load([batch, head // GROUP, first_key, 0]).reshape(BLOCK, BLOCK_D)
            peak, total, acc = _fold_tile(tl.dot(q, k.T), v, peak, total, acc, scale_log2)

    # Keys past the end come after every real query, so the causal mask hides them too.
    positions = first_query + tl.arange(0, BLOCK)
    k = k_desc.load([batch, head // GROUP, first_query, 0]).reshape(BLOCK, BLOCK_D)
    v = v_desc.load([batch, head // GROUP, first_query, 0]).reshape(BLOCK, BLOCK_D)
    scores = tl.where(positions[:, None] >= positions[None, :], tl.dot(q, k.T), float("-inf"))
    peak, total, acc = _fold_tile(scores, v, peak, total, acc, scale_log2)

    out = (acc * (1 / total)[:, None]).to(q.dtype)
    out_desc.store([batch, head, first_query, 0], out.reshape(1, 1, BLOCK, BLOCK_D))
    lse_ptr += (batch.to(tl.int64) * HEADS + head) * length
    tl.store(lse_ptr + positions, peak + tl.log2(total), mask=positions < length)


def attention_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, and the base-2 log of each row's softmax denominator, which the backward needs.

    The tensors are 16-bit `[batch, heads, length, dim]`, not empty, with `dim` up to 128. `k` and `v` may have fewer
    heads. TMA needs a last stride of 1, and the other strides and the address to be multiples of 16 bytes.
    """
    batch, heads, length, dim = q.shape
    out = torch.empty_like(q)
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    block, block_d = 128, max(16, triton.next_power_of_2(dim))
    descriptors = [TensorDescriptor.from_tensor(tensor, [1, 1, block, block_d]) for tensor in (q, k, v, out)]
    # Each of two warpgroups takes 64 queries. The queries and three stages of keys and values fill shared memory.
    _attention_forward_kernel[(batch * triton.cdiv(length, block) * heads,)](
        *descriptors, lse, length, math.log2(math.e) / math.sqrt(dim),
        HEADS=heads, GROUP=heads // k.shape[1], BLOCK=block, BLOCK_D=block_d, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out, lse
