"""Runs a Llama 8B up projection with 4-bit weights over a 1,024-token prompt."""

import torch
from torchao.prototype.hqq import pack_2xint4, triton_mixed_mm

torch.manual_seed(0)
TOKENS, IN_FEATURES, OUT_FEATURES, GROUP = 1024, 4096, 14336, 128
x = torch.randn(TOKENS, IN_FEATURES, device="cuda", dtype=torch.float16)
weight = pack_2xint4(torch.randint(0, 16, (IN_FEATURES, OUT_FEATURES), device="cuda", dtype=torch.uint8))
# The package expects an output feature's groups to lie next to each other in memory.
scales = (0.004 + 0.004 * torch.rand(OUT_FEATURES, IN_FEATURES // GROUP, device="cuda", dtype=torch.float16)).T
zeros = (7 + torch.rand(OUT_FEATURES, IN_FEATURES // GROUP, device="cuda", dtype=torch.float16)).T


def call():
    return triton_mixed_mm(x, weight, scales, zeros, group_size=GROUP)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(8):
            call()
    torch.cuda.synchronize()
