"""Takes a StableAdamW step on the bfloat16 weights of a transformer block, with Kahan summation."""

import torch
from optimi import StableAdamW

torch.manual_seed(0)
HIDDEN, INTERMEDIATE = 2048, 8192
SHAPES = [(3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE), (HIDDEN,)]
params = [torch.nn.Parameter(0.02 * torch.randn(shape, device="cuda", dtype=torch.bfloat16)) for shape in SHAPES]
for param in params:
    param.grad = 0.01 * torch.randn_like(param)
optimizer = StableAdamW(params, lr=1e-3, triton=True)


def call():
    optimizer.step()
    return params


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(3):
            call()
    torch.cuda.synchronize()
