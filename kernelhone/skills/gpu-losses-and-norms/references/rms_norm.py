"""RMSNorm, forward and backward.

Both directions are bound by memory, so the aim is to touch each tensor once. Why this is fast:

- A row stays in registers between its reduction and its use. The forward saves one fp32 number a row, and the backward
  recomputes the normalized row from it.
- The weight's gradient is a sum over all rows. A second kernel for it would read `x` and `dy` again, and atomics would
  queue on the same few addresses. Here a fixed number of programs each loop over rows and keep a sum in registers.
  The small buffer of partial sums is added up afterwards, in a fixed order.
- A persistent loop has only one row in flight unless it is pipelined. `tl.range(num_stages=3)` loads the next rows
  while this one is reduced, and there are two programs for each SM.

For rows of a few hundred elements, give a program a 2D tile of several rows. Rows too wide for registers need a loop
over columns, and a second read.
"""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm_forward_kernel(x_ptr, weight_ptr, y_ptr, rstd_ptr, width, x_stride, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(x_ptr + row * x_stride + columns, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 0) / width + eps)
    tl.store(rstd_ptr + row, rstd)
    tl.store(y_ptr + row * width + columns, x * rstd * weight, mask=inside)


@triton.jit
def _rms_norm_backward_kernel(
    x_ptr, weight_ptr, rstd_ptr, dy_ptr, dx_ptr, partial_ptr, rows, width, x_stride, dy_stride, BLOCK: tl.constexpr
):
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), tl.float32)
    # `row` is int64, because the loop starts at `program`.
    for row in tl.range(program, rows, tl.num_programs(0), num_stages=3):
        x = tl.load(x_ptr + row * x_stride + columns, mask=inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * dy_stride + columns, mask=inside, other=0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row)
        normalized, weighted = x * rstd, dy * weight
        dweight += dy * normalized
        dx = (weighted - normalized * (tl.sum(weighted * normalized, 0) / width)) * rstd
        tl.store(dx_ptr + row * width + columns, dx, mask=inside)
    tl.store(partial_ptr + program * width + columns, dweight, mask=inside)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _launch_options(width: int) -> dict[str, int]:
    """16 elements a thread leave the backward room for its four fp32 copies of a row."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": max(1, block // 512)}


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x_rows, weight, y = _as_rows(x), weight.contiguous(), x.new_empty(x.shape)
        rows, width = x_rows.shape
        rstd = x.new_empty(rows, dtype=torch.float32)
        _rms_norm_forward_kernel[(rows,)](
            x_rows, weight, y, rstd, width, x_rows.stride(0), eps, **_launch_options(width)
        )
        ctx.save_for_backward(x_rows, weight, rstd)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight, rstd = ctx.saved_tensors
        (rows, width), dy_rows, dx = x.shape, _as_rows(dy), x.new_empty(dy.shape)
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        programs = min(rows, 2 * sms)
        partial = x.new_empty((programs, width), dtype=torch.float32)
        _rms_norm_backward_kernel[(programs,)](
            x, weight, rstd, dy_rows, dx, partial, rows, width, x.stride(0), dy_rows.stride(0), **_launch_options(width)
        )
        return dx, partial.sum(0).to(weight.dtype), None


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`x * rsqrt(mean(x²) + eps) * weight` over the last dimension, which may be up to 8192 wide."""
    return _RMSNorm.apply(x, weight, eps)
