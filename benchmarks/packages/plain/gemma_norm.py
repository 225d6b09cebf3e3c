"""Gemma 3's RMS norm at the width of its 4B model, forward and backward."""

import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

BATCH, LENGTH, HIDDEN = 4, 4096, 2560

torch.manual_seed(0)
torch.set_default_device("cuda")
norm = Gemma3RMSNorm(HIDDEN).bfloat16()
torch.nn.init.normal_(norm.weight, std=0.2)
hidden = torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
upstream = torch.randn_like(hidden)


def call() -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(norm(hidden), (hidden, norm.weight), upstream)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
