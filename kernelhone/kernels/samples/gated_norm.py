"""Training steps through a gated activation and an RMS norm, each with a Triton forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _gate_forward_kernel(a_ptr, b_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    a = tl.load(a_ptr + start + cols, mask=mask).to(tl.float32)
    b = tl.load(b_ptr + start + cols, mask=mask).to(tl.float32)
    tl.store(y_ptr + start + cols, tl.sigmoid(a) * b, mask=mask)


@triton.jit
def _gate_backward_kernel(dy_ptr, a_ptr, b_ptr, da_ptr, db_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    dy = tl.load(dy_ptr + start + cols, mask=mask).to(tl.float32)
    b = tl.load(b_ptr + start + cols, mask=mask).to(tl.float32)
    gate = tl.sigmoid(tl.load(a_ptr + start + cols, mask=mask).to(tl.float32))
    tl.store(da_ptr + start + cols, dy * b * gate * (1 - gate), mask=mask)
    tl.store(db_ptr + start + cols, dy * gate, mask=mask)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.contiguous(), b.contiguous()
        n_rows, n_cols = a.shape
        y = torch.empty_like(a)
        _gate_forward_kernel[(n_rows,)](a, b, y, n_cols, BLOCK=triton.next_power_of_2(n_cols))
        ctx.save_for_backward(a, b)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        n_rows, n_cols = a.shape
        da, db = torch.empty_like(a), torch.empty_like(b)
        _gate_backward_kernel[(n_rows,)](dy.contiguous(), a, b, da, db, n_cols, BLOCK=triton.next_power_of_2(n_cols))
        return da, db


@triton.jit
def _norm_forward_kernel(x_ptr, w_ptr, y_ptr, rstd_ptr, n_cols, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    x = tl.load(x_ptr + row * n_cols + cols, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / n_cols + eps)
    tl.store(rstd_ptr + row, rstd)
    tl.store(y_ptr + row * n_cols + cols, x * rstd * tl.load(w_ptr + cols, mask=mask), mask=mask)


@triton.jit
def _norm_backward_kernel(dy_ptr, x_ptr, w_ptr, rstd_ptr, dx_ptr, dw_ptr, n_rows, n_cols, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    w = tl.load(w_ptr + cols, mask=mask, other=0.0).to(tl.float32)
    dw = tl.zeros((BLOCK,), dtype=tl.float32)
    for row in range(program, n_rows, tl.num_programs(0)):
        rstd = tl.load(rstd_ptr + row)
        normed = tl.load(x_ptr + row * n_cols + cols, mask=mask, other=0.0).to(tl.float32) * rstd
        dy = tl.load(dy_ptr + row * n_cols + cols, mask=mask, other=0.0).to(tl.float32)
        dx = (dy * w - normed * tl.sum(dy * w * normed) / n_cols) * rstd
        tl.store(dx_ptr + row * n_cols + cols, dx, mask=mask)
        dw += dy * normed
    tl.store(dw_ptr + program * n_cols + cols, dw, mask=mask)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        n_rows, n_cols = x.shape
        y = torch.empty_like(x)
        rstd = torch.empty(n_rows, dtype=torch.float32, device=x.device)
        _norm_forward_kernel[(n_rows,)](x, w, y, rstd, n_cols, eps, BLOCK=triton.next_power_of_2(n_cols))
        ctx.save_for_backward(x, w, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w, rstd = ctx.saved_tensors
        n_rows, n_cols = x.shape
        # Each program sums the weight's gradient over its own rows, so no atomics are needed.
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        dx = torch.empty_like(x)
        dw = torch.empty((programs, n_cols), dtype=torch.float32, device=x.device)
        block = triton.next_power_of_2(n_cols)
        _norm_backward_kernel[(programs,)](dy.contiguous(), x, w, rstd, dx, dw, n_rows, n_cols, BLOCK=block)
        return dx, dw.sum(0).to(w.dtype), None


def block(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    y: Tensor = Norm.apply(Gate.apply(a, b).view(-1, w.numel()), w, 1e-6)
    return y


def block_in_torch(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    return torch.rms_norm((a.sigmoid() * b).view(-1, w.numel()), w.shape, w, 1e-6)


def main() -> None:
    device, tokens, heads, steps = ("cuda", 49152, 6, 100) if torch.cuda.is_available() else ("cpu", 3, 2, 2)
    torch.manual_seed(0)
    shapes = [(tokens, heads * 768), (tokens, heads * 768), (768,)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in shapes]
    dy = torch.randn((tokens * heads, 768), dtype=torch.bfloat16, device=device)
    for _ in range(steps):
        gradients = torch.autograd.grad(block(*inputs), inputs, dy)
    expected = torch.autograd.grad(block_in_torch(*(each.float() for each in inputs)), inputs, dy.float())
    error = max(
        float((got - want).float().norm() / want.float().norm()) for got, want in zip(gradients, expected, strict=True)
    )
    assert error < 0.02, error
    print(f"gradients are within {error:.1e} of PyTorch's")


if __name__ == "__main__":
    main()
