"""Takes the Sinkhorn loss between two sets of embeddings, and its gradient."""

import torch
from flash_sinkhorn import SamplesLoss

torch.manual_seed(0)
POINTS, DIM = 8192, 64
loss = SamplesLoss(loss="sinkhorn", blur=0.1)
x = torch.randn(POINTS, DIM, device="cuda", requires_grad=True)
y = torch.randn(POINTS, DIM, device="cuda")
grad = 0.5 + torch.rand((), device="cuda")


def call():
    out = loss(x, y)
    return out, torch.autograd.grad(out, (x,), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        call()
    torch.cuda.synchronize()
