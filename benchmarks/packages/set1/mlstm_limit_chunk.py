"""Trains an mLSTM cell with small heads in chunks of 64 tokens."""

import torch
from mlstm_kernels.torch import get_mlstm_kernel

torch.manual_seed(0)
BATCH, HEADS, LENGTH, QK_DIM, V_DIM = 4, 16, 2048, 64, 128
mlstm = get_mlstm_kernel("chunkwise--triton_limit_chunk")
q = torch.randn(BATCH, HEADS, LENGTH, QK_DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
k = torch.randn(BATCH, HEADS, LENGTH, QK_DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
v = torch.randn(BATCH, HEADS, LENGTH, V_DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
input_gate = torch.randn(BATCH, HEADS, LENGTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
forget_gate = (torch.randn(BATCH, HEADS, LENGTH, device="cuda", dtype=torch.bfloat16) + 4).requires_grad_()
grad = torch.randn_like(v)


def call():
    out = mlstm(q, k, v, input_gate, forget_gate, chunk_size=64, autocast_kernel_dtype=torch.bfloat16)
    return out, torch.autograd.grad(out, (q, k, v, input_gate, forget_gate), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(3):
            call()
    torch.cuda.synchronize()
