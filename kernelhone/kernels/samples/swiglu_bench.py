"""An ordinary `do_bench` script: a SwiGLU kernel with one program a row, beside PyTorch."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _swiglu_kernel(gate_ptr, up_ptr, y_ptr, n_cols, BLOCK_SIZE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK_SIZE)
    mask = cols < n_cols
    gate = tl.load(gate_ptr + start + cols, mask=mask).to(tl.float32)
    up = tl.load(up_ptr + start + cols, mask=mask).to(tl.float32)
    tl.store(y_ptr + start + cols, gate * tl.sigmoid(gate) * up, mask=mask)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.contiguous(), up.contiguous()
    n_rows, n_cols = gate.shape
    y = torch.empty_like(gate)
    BLOCK_SIZE = triton.next_power_of_2(n_cols)
    _swiglu_kernel[(n_rows,)](gate, up, y, n_cols, BLOCK_SIZE=BLOCK_SIZE, num_warps=8)
    return y


def swiglu_in_torch(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def main() -> None:
    device, n_rows, widths = ("cuda", 4096, (11008, 18944)) if torch.cuda.is_available() else ("cpu", 3, (2500,))
    for n_cols in widths:
        gate, up = (torch.randn((n_rows, n_cols), dtype=torch.bfloat16, device=device) for _ in range(2))
        torch.testing.assert_close(swiglu(gate, up), swiglu_in_torch(gate.float(), up.float()).bfloat16())
        for function in (swiglu, swiglu_in_torch):
            time_ms = triton.testing.do_bench(functools.partial(function, gate, up))
            print(f"{function.__name__:16} {n_rows}x{n_cols}: {time_ms * 1e3:.1f} us")


if __name__ == "__main__":
    main()
