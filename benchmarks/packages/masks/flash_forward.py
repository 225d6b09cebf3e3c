"""The forward pass of attention on a length that leaves a ragged last tile."""

import torch
from fskernels.triton.triton_fa2 import flash_attention_2_fwd

torch.manual_seed(0)
torch.set_default_device("cuda")
q, k, v = (torch.randn(4, 16, 4000, 64, dtype=torch.float16) for _ in range(3))


def call() -> torch.Tensor:
    return flash_attention_2_fwd(q, k, v)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
