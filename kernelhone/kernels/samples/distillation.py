"""A distillation loss in two kernels, whose programs own the same rows. As one kernel, it would spill."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _log_softmaxes_kernel(student_ptr, teacher_ptr, p_ptr, q_ptr, n_cols, BLOCK_SIZE: tl.constexpr):
    cols = tl.arange(0, BLOCK_SIZE)
    at = tl.program_id(0).to(tl.int64) * n_cols + cols
    student = tl.load(student_ptr + at, mask=cols < n_cols, other=-float("inf")).to(tl.float32)
    student -= tl.max(student)
    tl.store(p_ptr + at, student - tl.log(tl.sum(tl.exp(student))), mask=cols < n_cols)
    teacher = tl.load(teacher_ptr + at, mask=cols < n_cols, other=-float("inf")).to(tl.float32)
    teacher -= tl.max(teacher)
    tl.store(q_ptr + at, teacher - tl.log(tl.sum(tl.exp(teacher))), mask=cols < n_cols)


@triton.jit
def _divergence_kernel(p_ptr, q_ptr, loss_ptr, n_cols, BLOCK_SIZE: tl.constexpr):
    cols = tl.arange(0, BLOCK_SIZE)
    at = tl.program_id(0).to(tl.int64) * n_cols + cols
    p = tl.load(p_ptr + at, mask=cols < n_cols, other=0)
    q = tl.load(q_ptr + at, mask=cols < n_cols, other=0)
    tl.store(loss_ptr + tl.program_id(0), tl.sum(tl.exp(q) * (q - p)))


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    student, teacher = student.contiguous(), teacher.contiguous()
    n_rows, n_cols = student.shape
    BLOCK_SIZE = triton.next_power_of_2(n_cols)
    p = torch.empty_like(student, dtype=torch.float32)
    q = torch.empty_like(p)
    _log_softmaxes_kernel[(n_rows,)](student, teacher, p, q, n_cols, BLOCK_SIZE=BLOCK_SIZE, num_warps=32)
    loss = p.new_empty(n_rows)
    _divergence_kernel[(n_rows,)](p, q, loss, n_cols, BLOCK_SIZE=BLOCK_SIZE, num_warps=32)
    return loss


def distillation_in_torch(student: Tensor, teacher: Tensor) -> Tensor:
    p, q = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return (q.exp() * (q - p)).sum(-1)


def make_inputs() -> list[Tensor]:
    device, n_rows = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 2)
    return [torch.randn((n_rows, 32000), dtype=torch.bfloat16, device=device) for _ in range(2)]


def main() -> None:
    torch.manual_seed(0)
    inputs = make_inputs()
    for _ in range(300 if torch.cuda.is_available() else 2):
        loss = distillation(*inputs)
    torch.testing.assert_close(loss, distillation_in_torch(*inputs), rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    main()
