"""Trains Parallax local linear attention on eight packed documents."""

import torch
from parallax import parallax_varlen_func

torch.manual_seed(0)
HEADS, KV_HEADS, DIM = 8, 4, 128
LENGTHS = [3012, 517, 1890, 96, 1204, 733, 2560, 2276]
offsets = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).int()
q = torch.randn(1, sum(LENGTHS), HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(1, sum(LENGTHS), KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(1, sum(LENGTHS), KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)
r = (torch.randn_like(q) * DIM**-0.5).requires_grad_()


def call():
    out = parallax_varlen_func(q, r, k, v, cu_seqlens=offsets)
    return out, torch.autograd.grad(out, (q, r, k, v), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
