"""Gemma 2 2B's eager attention, with a soft cap, a causal mask and grouped keys, forward and backward."""

import torch
from transformers import Gemma2Config
from transformers.models.gemma2.modeling_gemma2 import Gemma2Attention, eager_attention_forward

BATCH, LENGTH, HEADS, KV_HEADS, HEAD_DIM = 2, 2048, 8, 4, 256

torch.manual_seed(0)
torch.set_default_device("cuda")
layer = Gemma2Attention(Gemma2Config(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=HEAD_DIM), 0)
q, k, v = (
    torch.randn(BATCH, LENGTH, heads, HEAD_DIM, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
    for heads in (HEADS, KV_HEADS, KV_HEADS)
)
mask = torch.full((BATCH, 1, LENGTH, LENGTH), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16).triu(1)
upstream = torch.randn(BATCH, LENGTH, HEADS, HEAD_DIM, dtype=torch.bfloat16)


def call() -> tuple[torch.Tensor, ...]:
    output, _ = eager_attention_forward(layer, q, k, v, mask, scaling=layer.scaling, softcap=50.0)
    return torch.autograd.grad(output, (q, k, v), upstream)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
