"""Trains the gated linear recurrence of a Hawk-style layer."""

import torch
from accelerated_scan.scalar import scan

torch.manual_seed(0)
BATCH, CHANNELS, LENGTH = 8, 1536, 4096
forget = (torch.randn(BATCH, CHANNELS, LENGTH, device="cuda") + 3).sigmoid().requires_grad_()
inputs = torch.randn(BATCH, CHANNELS, LENGTH, device="cuda", requires_grad=True)
grad = torch.randn_like(inputs)


def call():
    out = scan(forget, inputs)
    return out, torch.autograd.grad(out, (forget, inputs), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(5):
            call()
    torch.cuda.synchronize()
