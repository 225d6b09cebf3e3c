"""Decodes one token for 16 sequences against an 8,192-token cache."""

import torch
from flash_sparse_attn import flash_dense_attn_with_kvcache_func

torch.manual_seed(0)
BATCH, LENGTH, HEADS, KV_HEADS, DIM = 16, 8192, 32, 8, 128
q = torch.randn(BATCH, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
k = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16)
v = torch.randn(BATCH, LENGTH, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16)


def call():
    return flash_dense_attn_with_kvcache_func(q, k, v)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(14):
            call()
    torch.cuda.synchronize()
