"""Prefill with a sliding window over a paged KV cache."""

import torch
from conch.third_party.vllm.unified_attention import unified_attention

torch.manual_seed(0)
torch.set_default_device("cuda")
sequences, length, page = 4, 2048, 16
q = torch.randn(sequences * length, 32, 128, dtype=torch.bfloat16)
k, v = (torch.randn(sequences * length // page, page, 8, 128, dtype=torch.bfloat16) for _ in range(2))
table = torch.randperm(len(k), dtype=torch.int32).view(sequences, -1)
offsets = torch.arange(sequences + 1, dtype=torch.int32) * length
lengths = torch.full((sequences,), length, dtype=torch.int32)
out = torch.empty_like(q)


def call() -> None:
    unified_attention(
        q, k, v, out, offsets, length, lengths, length, 128**-0.5, True, (255, 0), table, 0, None, None, None
    )


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(1):
            call()
    torch.cuda.synchronize()
