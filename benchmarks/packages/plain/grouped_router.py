"""DeepSeek-V3's router, which picks groups of experts and then experts, forward and backward."""

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

TOKENS, HIDDEN, EXPERTS = 4096, 7168, 256

torch.manual_seed(0)
torch.set_default_device("cuda")
config = DeepseekV3Config(hidden_size=HIDDEN, n_routed_experts=EXPERTS)
router = DeepseekV3TopkRouter(config).bfloat16()
torch.nn.init.normal_(router.weight, std=HIDDEN**-0.5)
router.e_score_correction_bias = 0.05 * torch.randn(EXPERTS)
hidden = torch.randn(1, TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
# By expert, since the router may list a token's experts in any order.
upstream = torch.randn(TOKENS, EXPERTS)


def call() -> tuple[torch.Tensor, ...]:
    _, weights, chosen = router(hidden)
    return torch.autograd.grad(weights, (hidden, router.weight), upstream.gather(1, chosen))


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
