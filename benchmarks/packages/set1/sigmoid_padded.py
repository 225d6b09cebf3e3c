"""Trains an encoder's sigmoid attention on a padded batch."""

import torch
from triton_sigmoid import sigmoid_attention_padded

torch.manual_seed(0)
BATCH, LENGTH, HEADS, DIM = 16, 2048, 12, 64
q = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(q)
lengths = torch.randint(LENGTH // 4, LENGTH + 1, (BATCH,), device="cuda", dtype=torch.int32)


def call():
    out = sigmoid_attention_padded(q, k, v, seq_lens_k=lengths, seq_lens_q=lengths)
    return out, torch.autograd.grad(out, (q, k, v), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(3):
            call()
    torch.cuda.synchronize()
