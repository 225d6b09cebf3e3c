"""Llama 3 8B's rotary embedding on transposed queries and grouped keys, forward and backward."""

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

BATCH, LENGTH, HEADS, KV_HEADS, HEAD_DIM = 2, 4096, 32, 8, 128

torch.manual_seed(0)
torch.set_default_device("cuda")
q, k = (
    torch.randn(BATCH, LENGTH, heads, HEAD_DIM, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
    for heads in (HEADS, KV_HEADS)
)
cos, sin = LlamaRotaryEmbedding(LlamaConfig(head_dim=HEAD_DIM))(q, torch.arange(LENGTH)[None])
upstream = torch.randn_like(q), torch.randn_like(k)


def call() -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(apply_rotary_pos_emb(q, k, cos, sin), (q, k), upstream)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
