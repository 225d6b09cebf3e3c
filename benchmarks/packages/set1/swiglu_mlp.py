"""Trains the SwiGLU feed-forward block of a 1B language model."""

import torch
from flash_swiglu_mlp import FlashSwiGLUMLP

torch.manual_seed(0)
BATCH, LENGTH, HIDDEN, INTERMEDIATE = 4, 2048, 2048, 5632
mlp = FlashSwiGLUMLP(hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, device="cuda", dtype=torch.bfloat16)
x = torch.randn(BATCH, LENGTH, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn_like(x)


def call():
    out = mlp(x)
    return out, torch.autograd.grad(out, (x, *mlp.parameters()), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        call()
    torch.cuda.synchronize()
