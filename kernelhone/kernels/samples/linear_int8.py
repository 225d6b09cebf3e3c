"""A linear layer that feeds an int8 one: a tiled matmul, then bias, GELU, a scale for each channel and rounding."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


@triton.jit
def _matmul_kernel(x_ptr, w_ptr, y_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        w = tl.load(w_ptr + cols[None, :] * K + ks[:, None], mask=(cols[None, :] < N) & (ks[:, None] < K), other=0.0)
        total = tl.dot(x, w, total)
    tl.store(y_ptr + rows[:, None] * N + cols[None, :], total, mask=(rows[:, None] < M) & (cols[None, :] < N))


def linear_int8(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    (M, K), N = x.shape, weight.shape[0]
    y = x.new_empty((M, N))
    grid = (triton.cdiv(N, 128), triton.cdiv(M, 128))
    _matmul_kernel[grid](x, weight, y, M, N, K, BLOCK_M=128, BLOCK_N=128, BLOCK_K=64, num_warps=8)
    y = functional.gelu(y + bias, approximate="tanh") * scale
    return y.round().clamp(-128, 127).to(torch.int8)


def linear_int8_in_torch(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    y = functional.gelu(x @ weight.T + bias, approximate="tanh") * scale
    return y.round().clamp(-128, 127).to(torch.int8)


def make_inputs() -> list[Tensor]:
    device, (M, N, K) = ("cuda", (8192, 4096, 1024)) if torch.cuda.is_available() else ("cpu", (48, 32, 80))
    x, weight, bias = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((M, K), (N, K), (N,)))
    return [x, weight * K**-0.5, bias, 16 + 8 * torch.rand_like(bias)]


def main() -> None:
    torch.manual_seed(0)
    inputs = make_inputs()
    for _ in range(300 if torch.cuda.is_available() else 2):
        y = linear_int8(*inputs)
    print(f"largest distance from PyTorch: {(y.int() - linear_int8_in_torch(*inputs)).abs().max().item()}")


if __name__ == "__main__":
    main()
