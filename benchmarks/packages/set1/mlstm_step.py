"""Advances the mLSTM state of an xLSTM 7B layer by one token for 64 sequences."""

import torch
from mlstm_kernels.torch import get_mlstm_step_kernel

torch.manual_seed(0)
BATCH, HEADS, QK_DIM, V_DIM = 64, 8, 256, 512
mlstm_step = get_mlstm_step_kernel("triton")
q = torch.randn(BATCH, HEADS, QK_DIM, device="cuda", dtype=torch.bfloat16)
k = torch.randn(BATCH, HEADS, QK_DIM, device="cuda", dtype=torch.bfloat16)
v = torch.randn(BATCH, HEADS, V_DIM, device="cuda", dtype=torch.bfloat16)
input_gate = torch.randn(BATCH, HEADS, 1, device="cuda", dtype=torch.bfloat16)
forget_gate = torch.randn(BATCH, HEADS, 1, device="cuda", dtype=torch.bfloat16) + 4
cell = torch.randn(BATCH, HEADS, QK_DIM, V_DIM, device="cuda")
normalizer = torch.randn(BATCH, HEADS, QK_DIM, device="cuda")
stabilizer = torch.rand(BATCH, HEADS, 1, device="cuda")


def call():
    return mlstm_step(q, k, v, input_gate, forget_gate, cell, normalizer, stabilizer)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(18):
            call()
    torch.cuda.synchronize()
