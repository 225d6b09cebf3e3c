"""Gated linear attention one step at a time. PyTorch has no library kernel for it, so this is the one to beat."""

import torch
import triton
import triton.language as tl


@triton.jit
def _stepwise_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, out_ptr, state_ptr, length,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    key_dims, value_dims = tl.arange(0, KEY_DIM), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    state = tl.zeros((BLOCK_V, KEY_DIM), tl.float32)
    for step in range(length):
        row = sequence * length + step
        q = tl.load(q_ptr + row * KEY_DIM + key_dims).to(tl.float32)
        k = tl.load(k_ptr + row * KEY_DIM + key_dims).to(tl.float32)
        v = tl.load(v_ptr + row * VALUE_DIM + value_dims).to(tl.float32)
        state = state * tl.exp(tl.load(g_ptr + row)) + v[:, None] * k[None, :]
        tl.store(out_ptr + row * VALUE_DIM + value_dims, tl.sum(state * q[None, :], 1))
    tl.store(state_ptr + (sequence * KEY_DIM + key_dims[None, :]) * VALUE_DIM + value_dims[:, None], state)


def stepwise_linear_attention(q, k, v, log_decay):
    """Takes contiguous tensors whose last dimensions are powers of two, 8 or more."""
    batch, heads, length, key_dim = q.shape
    value_dim = v.shape[-1]
    out, state = torch.empty_like(v), q.new_empty((batch, heads, key_dim, value_dim), dtype=torch.float32)
    _stepwise_kernel[(batch * heads, value_dim // 8)](
        q, k, v, log_decay, out, state, length, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_V=8, num_warps=1
    )
    return out, state
