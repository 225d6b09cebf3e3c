"""Decode attention for two long sequences, which leave most SMs idle."""

import torch
from fskernels.triton.triton_gqa_decode import flash_decode_gqa_varlen

torch.manual_seed(0)
torch.set_default_device("cuda")
offsets = torch.tensor([0, 30000, 54000], dtype=torch.int32)
q = torch.randn(2, 32, 128, dtype=torch.float16)
k, v = (torch.randn(54000, 8, 128, dtype=torch.float16) for _ in range(2))


def call() -> torch.Tensor:
    return flash_decode_gqa_varlen(q, k, v, offsets)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(8):
            call()
    torch.cuda.synchronize()
