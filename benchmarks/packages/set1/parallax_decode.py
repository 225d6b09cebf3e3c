"""Decodes one token with Parallax attention for 32 left-padded sequences."""

import torch
from parallax.triton import parallax_decode

torch.manual_seed(0)
BATCH, LENGTH, HEADS, KV_HEADS, DIM = 32, 4096, 16, 8, 128
q = torch.randn(BATCH, 1, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
r = torch.randn_like(q) * DIM**-0.5
k = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16)
v = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16)
first_token = torch.randint(0, LENGTH // 4, (BATCH,), device="cuda", dtype=torch.int32)


def call():
    return parallax_decode(q, r, k, v, cache_start=first_token)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(10):
            call()
    torch.cuda.synchronize()
