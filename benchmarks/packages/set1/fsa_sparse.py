"""Trains causal attention that skips blocks of small softmax weight."""

import torch
from flash_sparse_attn import flash_sparse_attn_func

torch.manual_seed(0)
BATCH, LENGTH, HEADS, KV_HEADS, DIM = 1, 8192, 8, 2, 128
q = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)


def call():
    out = flash_sparse_attn_func(q, k, v, is_causal=True)
    return out, torch.autograd.grad(out, (q, k, v), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
