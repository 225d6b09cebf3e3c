"""The workload of `scaled_loss.sh`: a distillation loss over four micro-batches, in bf16."""

import torch
from liger_kernel.ops.kl_div import LigerKLDivLossFunction

MICRO_BATCHES = 4


def main() -> None:
    device, shape, steps = ("cuda", (4096, 32000), 60) if torch.cuda.is_available() else ("cpu", (5, 72), 1)
    torch.manual_seed(0)
    student = torch.randn(shape, device=device, dtype=torch.bfloat16).log_softmax(1).requires_grad_()
    teacher = torch.randn_like(student).softmax(1)
    for _ in range(steps):
        for _ in range(MICRO_BATCHES):
            loss = LigerKLDivLossFunction.apply(student, teacher, "batchmean", False, 1e-10)
            torch.autograd.grad(loss / MICRO_BATCHES, student)


if __name__ == "__main__":
    main()
