"""Trains a linear layer in FP8 with blockwise scales."""

import torch
from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

torch.manual_seed(0)
TOKENS, IN_FEATURES, OUT_FEATURES = 8192, 4096, 4096
layer = Float8BlockwiseLinear(IN_FEATURES, OUT_FEATURES, bias=False, use_triton=True).to("cuda", torch.bfloat16)
x = torch.randn(TOKENS, IN_FEATURES, device="cuda", dtype=torch.bfloat16, requires_grad=True)
grad = torch.randn(TOKENS, OUT_FEATURES, device="cuda", dtype=torch.bfloat16)


def call():
    out = layer(x)
    return out, torch.autograd.grad(out, (x, layer.weight), grad)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(2):
            call()
    torch.cuda.synchronize()
