"""Trains causal sigmoid attention."""

import torch
from triton_sigmoid import sigmoid_attention

torch.manual_seed(0)
BATCH, LENGTH, HEADS, DIM = 2, 4096, 16, 128
q = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)


def call():
    out = sigmoid_attention(q, k, v, is_causal=True)
    return out, torch.autograd.grad(out, (q, k, v), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
