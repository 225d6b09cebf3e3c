"""Trains causal attention with learned gates on queries and keys."""

import torch
from flash_sparse_attn import flash_gated_attn_func

torch.manual_seed(0)
BATCH, LENGTH, HEADS, KV_HEADS, DIM = 2, 4096, 16, 4, 64
q = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)
alpha = torch.randn(BATCH, HEADS, LENGTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
delta = torch.randn(BATCH, KV_HEADS, LENGTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def call():
    out = flash_gated_attn_func(q, k, v, alpha, delta, is_causal=True)
    return out, torch.autograd.grad(out, (q, k, v, alpha, delta), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
