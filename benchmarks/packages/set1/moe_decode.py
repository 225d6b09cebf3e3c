"""Runs a gpt-oss 20B expert layer with MXFP4 weights for one token of each of 32 sequences."""

import torch
from tritonllm.gpt_oss.triton.moe import moe, quantize_mx4

torch.manual_seed(0)
TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, ACTIVE = 32, 2880, 2880, 32, 4


def weights(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=0.02)


x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
router = weights(HIDDEN, EXPERTS)
up, up_scale = quantize_mx4(weights(EXPERTS, HIDDEN, 2 * INTERMEDIATE))
down, down_scale = quantize_mx4(weights(EXPERTS, INTERMEDIATE, HIDDEN))
biases = [weights(EXPERTS).float(), weights(EXPERTS, 2 * INTERMEDIATE).float(), weights(EXPERTS, HIDDEN).float()]


def call():
    return moe(x, router, up, up_scale, down, down_scale, *biases, experts_per_token=ACTIVE, num_experts=EXPERTS)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(5):
            call()
    torch.cuda.synchronize()
