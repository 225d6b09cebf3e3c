"""The PyTorch fallback of Mamba-2's chunked scan at the width of its 130M model, forward and backward."""

import torch
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

BATCH, LENGTH, HEADS, HEAD_DIM, STATE, CHUNK = 1, 256, 24, 64, 128, 128

torch.manual_seed(0)
torch.set_default_device("cuda")
x = torch.randn(BATCH, LENGTH, HEADS, HEAD_DIM, dtype=torch.bfloat16)
dt = torch.randn(BATCH, LENGTH, HEADS, dtype=torch.bfloat16)
b, c = (torch.randn(BATCH, LENGTH, 1, STATE, dtype=torch.bfloat16) for _ in range(2))
# The model keeps the decay rates in fp32, and the scan returns fp32.
a = -torch.empty(HEADS).uniform_(1, 16)
d = torch.randn(HEADS, dtype=torch.bfloat16)
dt_bias = torch.empty(HEADS, dtype=torch.bfloat16).uniform_(-7, -2)
inputs = [tensor.requires_grad_() for tensor in (x, dt, a, b, c, d, dt_bias)]
upstream = torch.randn(BATCH, LENGTH, HEADS, HEAD_DIM)


def call() -> tuple[torch.Tensor, ...]:
    output = mamba2_chunk_scan(x, dt, a, b, c, CHUNK, D=d, dt_bias=dt_bias, dt_softplus=True)
    return torch.autograd.grad(output, inputs, upstream)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
