"""Trains causal grouped-query attention on eight packed documents."""

import torch
from flash_sparse_attn import flash_dense_attn_varlen_func

torch.manual_seed(0)
HEADS, KV_HEADS, DIM = 16, 4, 128
LENGTHS = [3012, 517, 1890, 96, 1204, 733, 2560, 2276]
offsets = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).int()
q = torch.randn(sum(LENGTHS), HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(sum(LENGTHS), KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(sum(LENGTHS), KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)


def call():
    out = flash_dense_attn_varlen_func(q, k, v, offsets, offsets, max(LENGTHS), max(LENGTHS), is_causal=True)
    return out, torch.autograd.grad(out, (q, k, v), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
