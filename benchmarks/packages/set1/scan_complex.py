"""Trains the complex diagonal recurrence of a linear recurrent unit."""

import torch
from accelerated_scan.complex import scan

torch.manual_seed(0)
SHAPE = (8, 512, 4096)  # batch, channels, length
radius = 0.9 + 0.099 * torch.rand(SHAPE, device="cuda")
forget = torch.polar(radius, 0.3 * torch.rand(SHAPE, device="cuda")).requires_grad_()
inputs = torch.randn(SHAPE, device="cuda", dtype=torch.complex64, requires_grad=True)
grad = torch.randn_like(inputs)


def call():
    out = scan(forget, inputs)
    return out, torch.autograd.grad(out, (forget, inputs), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(6):
            call()
    torch.cuda.synchronize()
