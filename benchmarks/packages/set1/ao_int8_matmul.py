"""Multiplies INT8 activations by INT8 weights, each with a scale for every row."""

import torch
from torchao.prototype.quantized_training import quantize_int8_rowwise
from torchao.prototype.quantized_training.int8_mm import scaled_int8_mm

torch.manual_seed(0)
TOKENS, IN_FEATURES, OUT_FEATURES = 4096, 4096, 11008
x, x_scale = quantize_int8_rowwise(torch.randn(TOKENS, IN_FEATURES, device="cuda", dtype=torch.bfloat16))
weight, weight_scale = quantize_int8_rowwise(
    0.02 * torch.randn(OUT_FEATURES, IN_FEATURES, device="cuda", dtype=torch.bfloat16)
)


def call():
    return scaled_int8_mm(x, weight.T, x_scale, weight_scale)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(10):
            call()
    torch.cuda.synchronize()
