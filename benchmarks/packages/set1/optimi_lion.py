"""Takes a Lion step on the float32 weights of a transformer block."""

import torch
from optimi import Lion

torch.manual_seed(0)
HIDDEN, INTERMEDIATE = 2048, 8192
SHAPES = [(3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE), (HIDDEN,)]
params = [torch.nn.Parameter(0.02 * torch.randn(shape, device="cuda")) for shape in SHAPES]
for param in params:
    param.grad = 0.01 * torch.randn_like(param)
optimizer = Lion(params, lr=1e-4, weight_decay=0.1, triton=True)


def call():
    optimizer.step()
    return params


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(7):
            call()
    torch.cuda.synchronize()
