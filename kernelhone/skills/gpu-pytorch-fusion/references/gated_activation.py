"""`silu(gate) * up` as a forward and a backward kernel behind a `torch.autograd.Function`.

Why it is fast:

- Eager PyTorch runs two kernels forward and three backward, which read or write 14 tensors of this size. These two
  kernels read or write 8.
- Only the inputs are saved. The backward recomputes the sigmoid, which costs less than loading it would.
- `gate` and `up` are often the two halves of one projection. The kernels take a row stride for each, so the halves
  are not copied.
- Nothing is reduced, so a row is cut into tiles of 1024 elements: 16 bytes a thread in bf16, and few registers. A
  block as wide as the row would be padded to a power of two, and few programs would fit on an SM.

The gradients go to new tensors. Writing them over the saved inputs would save memory, but it breaks a second backward
pass, and any other reader of those inputs.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def _own_tile(width, BLOCK: tl.constexpr):
    """The program's row and columns. The grid is flat because its other axes stop at 65535."""
    tiles = tl.cdiv(width, BLOCK)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _swiglu_forward_kernel(gate_ptr, up_ptr, out_ptr, width, gate_stride, up_stride, BLOCK: tl.constexpr):
    row, columns = _own_tile(width, BLOCK)
    inside = columns < width
    gate = tl.load(gate_ptr + row * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _swiglu_backward_kernel(
    gate_ptr, up_ptr, dout_ptr, dgate_ptr, dup_ptr, width, gate_stride, up_stride, dout_stride, BLOCK: tl.constexpr
):
    row, columns = _own_tile(width, BLOCK)
    inside = columns < width
    gate = tl.load(gate_ptr + row * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    dout = tl.load(dout_ptr + row * dout_stride + columns, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(dgate_ptr + row * width + columns, dout * up * (sigmoid + silu * (1 - sigmoid)), mask=inside)
    tl.store(dup_ptr + row * width + columns, dout * silu, mask=inside)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix with a last stride of 1, copied only if it must be, as the expanded gradient of a `sum()` must."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        out = gate.new_empty(gate.shape)
        gate, up = _as_rows(gate), _as_rows(up)
        rows, width = gate.shape
        _swiglu_forward_kernel[(rows * triton.cdiv(width, _BLOCK),)](
            gate, up, out, width, gate.stride(0), up.stride(0), BLOCK=_BLOCK
        )
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup = gate.new_empty(dout.shape), up.new_empty(dout.shape)
        dout = _as_rows(dout)
        rows, width = gate.shape
        _swiglu_backward_kernel[(rows * triton.cdiv(width, _BLOCK),)](
            gate, up, dout, dgate, dup, width, gate.stride(0), up.stride(0), dout.stride(0), BLOCK=_BLOCK
        )
        return dgate, dup


def gated_activation(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`. Calls on the CPU, and those that broadcast or promote a dtype, keep the eager code."""
    can_launch = not gate.is_cpu or triton.knobs.runtime.interpret
    if not can_launch or gate.shape != up.shape or gate.dtype != up.dtype:
        return torch.nn.functional.silu(gate) * up
    return _SwiGLU.apply(gate, up)
