"""A Triton bias-and-GELU kernel, called from a function under `torch.compile`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _bias_gelu_kernel(x_ptr, bias_ptr, y_ptr, n, n_cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32) + tl.load(bias_ptr + offsets % n_cols, mask=mask)
    tl.store(y_ptr + offsets, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), mask=mask)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    n = x.numel()
    _bias_gelu_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, bias, y, n, x.shape[-1], BLOCK=256)
    return y


def bias_gelu_in_torch(x: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x + bias)


@torch.compile
def mlp(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    return (bias_gelu(x @ up, bias) @ down).tanh() + x


def main() -> None:
    device, tokens, width, steps = ("cuda", 65536, 512, 300) if torch.cuda.is_available() else ("cpu", 6, 24, 2)
    torch.manual_seed(0)
    shapes = [(tokens, width), (width, 4 * width), (4 * width,), (4 * width, width)]
    x, up, bias, down = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    up, down = up * width**-0.5, down * width**-0.5
    for _ in range(steps):
        y = mlp(x, up, bias, down)
    expected = (bias_gelu_in_torch((x @ up).float(), bias) @ down.float()).tanh() + x
    error = float((y - expected).norm() / expected.norm())
    assert error < 0.02, error
    print(f"the result is within {error:.1e} of PyTorch's")


if __name__ == "__main__":
    main()
