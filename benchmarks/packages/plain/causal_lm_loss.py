"""The next-token loss on Mistral 7B's vocabulary, with the prompts ignored, forward and backward."""

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

BATCH, LENGTH, VOCABULARY = 2, 2048, 32000

torch.manual_seed(0)
torch.set_default_device("cuda")
logits = torch.randn(BATCH, LENGTH, VOCABULARY, dtype=torch.bfloat16, requires_grad=True)
labels = torch.randint(VOCABULARY, (BATCH, LENGTH))
labels[:, : LENGTH // 8] = -100


def call() -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(ForCausalLMLoss(logits, labels, VOCABULARY), logits)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
