"""Linear attention with a scalar decay at each step, computed a chunk at a time.

The recurrence is `state = exp(g[t]) * state + outer(k[t], v[t])` and `out[t] = q[t] @ state`. Step by step, it is a
long chain of small updates that cannot use the tensor cores. Why this form is fast:

- With `c` the running sum of `g` inside a chunk, step `j` reaches step `i` with the weight `exp(c[i] - c[j])`. So 64
  steps become four matmuls: two for a small causal attention inside the chunk, one to read the state that the chunk
  began with, and one to update it.
- The state stays in registers, in fp32, from the first chunk to the last. Only inputs and outputs cross DRAM.
- The state's columns are independent, so they are divided among programs. That multiplies the grid and shrinks the
  accumulator, and costs only a repeat of `q @ k.T`.
- No load depends on the state, so the next chunk's tiles arrive while this one is computed. TMA loads them,
  because pointers and masks for four tiles would not fit in the registers that the state leaves.

Every exponent is a sum of `g` over some steps, so it is at most 0. The factored form `exp(c[i]) * exp(-c[j])` saves
work, and overflows as soon as the decay is strong. Steps past the end load `g = 0` and `k = 0`, which keep the state.

If batch × heads is too small to fill the GPU, use two kernels: a serial one that only stores each chunk's first state,
and one with a program for each chunk that computes the outputs. A backward pass can use those states too.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _chunk_kernel(
    q_desc, k_desc, v_desc, out_desc, g_ptr, state_ptr, length, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    # The programs of one sequence are neighbours, so that they share `q` and `k` in L2.
    value_tiles = tl.cdiv(VALUE_DIM, BLOCK_V)
    sequence, first_value = tl.program_id(0) // value_tiles, tl.program_id(0) % value_tiles * BLOCK_V
    g_ptr += sequence.to(tl.int64) * length
    steps = tl.arange(0, CHUNK)

    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    for first in range(0, length, CHUNK):
        q = q_desc.load([sequence, first, 0]).reshape(CHUNK, BLOCK_K)
        k = k_desc.load([sequence, first, 0]).reshape(CHUNK, BLOCK_K)
        v = v_desc.load([sequence, first, first_value]).reshape(CHUNK, BLOCK_V)
        g = tl.load(g_ptr + first + steps, mask=first + steps < length, other=0.0).to(tl.float32)
        so_far, whole = tl.cumsum(g, 0), tl.sum(g, 0)

        # The exponent is masked and not the result, because above the diagonal it is positive and may overflow.
        between = tl.where(steps[:, None] >= steps[None, :], so_far[:, None] - so_far[None, :], float("-inf"))
        scores = tl.dot(q, k.T) * tl.exp(between)
        out = tl.dot(q, state.to(q.dtype)) * tl.exp(so_far)[:, None]
        out = tl.dot(scores.to(v.dtype), v, out)
        out_desc.store([sequence, first, first_value], out.to(v.dtype).reshape(1, CHUNK, BLOCK_V))

        decayed_v = (v * tl.exp(whole - so_far)[:, None]).to(v.dtype)
        state = tl.dot(k.T, decayed_v, state * tl.exp(whole))

    key_dims, value_dims = tl.arange(0, BLOCK_K), first_value + tl.arange(0, BLOCK_V)
    state_offsets = (sequence.to(tl.int64) * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    tl.store(state_ptr + state_offsets, state, mask=(key_dims < KEY_DIM)[:, None] & (value_dims < VALUE_DIM)[None, :])


def gated_linear_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_decay: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the outputs and the last state, starting from a state of zeros.

    `q`, `k` and `v` are 16-bit `[batch, heads, length, dim]`, and not empty. Each `dim` is a multiple of 8, and that
    of the keys is at most 128. `log_decay` is `[batch, heads, length]`, finite and at most 0. The state is rounded to
    the inputs' type where it is read, so with fp16 it must stay under 65504.
    """
    batch, heads, length, key_dim = q.shape
    value_dim = v.shape[-1]
    out = v.new_empty(v.shape)
    state = q.new_empty((batch, heads, key_dim, value_dim), dtype=torch.float32)
    # A chunk of 64 is the least that `wgmma` takes. A longer one does more masked work for each step.
    chunk, block_k, block_v = 64, max(16, triton.next_power_of_2(key_dim)), 64
    descriptors = [
        TensorDescriptor.from_tensor(tensor.contiguous().flatten(0, 1), [1, chunk, block])
        for tensor, block in ((q, block_k), (k, block_k), (v, block_v), (out, block_v))
    ]
    _chunk_kernel[(batch * heads * triton.cdiv(value_dim, block_v),)](
        *descriptors, log_decay.contiguous(), state, length, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        CHUNK=chunk, BLOCK_K=block_k, BLOCK_V=block_v, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out, state
