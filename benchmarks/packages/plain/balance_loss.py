"""OLMoE's load-balancing loss over all its layers on a padded batch, forward and backward."""

import torch
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

LAYERS, BATCH, LENGTH, EXPERTS, TOP_K = 16, 4, 4096, 64, 8

torch.manual_seed(0)
torch.set_default_device("cuda")
logits = tuple(torch.randn(BATCH * LENGTH, EXPERTS, dtype=torch.bfloat16, requires_grad=True) for _ in range(LAYERS))
mask = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))).long()


def call() -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(load_balancing_loss_func(logits, EXPERTS, TOP_K, mask), logits)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
