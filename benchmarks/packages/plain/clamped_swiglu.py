"""The clamped SwiGLU of gpt-oss, whose gate and value are interleaved, forward and backward."""

import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

ROWS, INTERMEDIATE = 16384, 2880

torch.manual_seed(0)
torch.set_default_device("cuda")
# The activation reads none of the experts' weights, so one expert is enough.
experts = GptOssExperts(GptOssConfig(intermediate_size=INTERMEDIATE, num_local_experts=1))
# Wide enough for some values to reach the clamp at 7.
gate_up = (3 * torch.randn(ROWS, 2 * INTERMEDIATE, dtype=torch.bfloat16)).requires_grad_()
upstream = torch.randn(ROWS, INTERMEDIATE, dtype=torch.bfloat16)


def call() -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(experts._apply_gate(gate_up), gate_up, upstream)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
