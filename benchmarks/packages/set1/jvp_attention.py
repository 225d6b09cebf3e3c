"""Trains a MeanFlow transformer's attention: output, directional derivative and gradients."""

import torch
from jvp_flash_attention.jvp_attention import JVPAttn
from torch.autograd import forward_ad

torch.manual_seed(0)
SHAPE = (16, 12, 1024, 64)  # batch, heads, length, head size
inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
tangents = [torch.randn_like(x) for x in inputs]
grad = torch.randn_like(inputs[0])


def call():
    with forward_ad.dual_level():
        q, k, v = map(forward_ad.make_dual, inputs, tangents)
        out, derivative = forward_ad.unpack_dual(JVPAttn.fwd_dual(q, k, v, warp_specialize=False))
    return out, derivative, torch.autograd.grad(out, inputs, grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        call()
    torch.cuda.synchronize()
