"""Convolution, bias and ReLU on six shapes, by five algorithms. Stride 1, an odd square filter, the same size out."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


@triton.jit
def _bias_relu_kernel(x_ptr, bias_ptr, y_ptr, n_channels, n_pixels, BLOCK_SIZE: tl.constexpr):
    plane = tl.program_id(0).to(tl.int64)
    pixels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + plane * n_pixels + pixels, mask=pixels < n_pixels).to(tl.float32)
    x += tl.load(bias_ptr + plane % n_channels)
    tl.store(y_ptr + plane * n_pixels + pixels, tl.where(x < 0, 0, x), mask=pixels < n_pixels)


def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    x, bias = x.contiguous(), bias.contiguous()
    batch, n_channels, height, width = x.shape
    y = torch.empty_like(x, dtype=bias.dtype)
    grid = (batch * n_channels, triton.cdiv(height * width, 1024))
    _bias_relu_kernel[grid](x, bias, y, n_channels, height * width, BLOCK_SIZE=1024)
    return y


@triton.jit
def _direct_kernel(x_ptr, w_ptr, bias_ptr, y_ptr, C, K, H, W, R, PIXELS: tl.constexpr, BLOCK: tl.constexpr):
    tiles = tl.cdiv(H * W, PIXELS)
    image = tl.program_id(0).to(tl.int64) // tiles
    pixels = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[None, :]
    filters = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    total = tl.zeros((BLOCK, PIXELS), tl.float32)
    for start in range(0, C * R * R, BLOCK):
        taps = start + tl.arange(0, BLOCK)
        row = pixels // W + (taps // R % R)[:, None] - R // 2
        col = pixels % W + (taps % R)[:, None] - R // 2
        inside = (taps < C * R * R)[:, None] & (row >= 0) & (row < H) & (col >= 0) & (col < W)
        x = tl.load(x_ptr + ((image * C + (taps // (R * R))[:, None]) * H + row) * W + col, mask=inside, other=0.0)
        exists = (filters < K) & (taps < C * R * R)[None, :]
        w = tl.load(w_ptr + filters * C * R * R + taps[None, :], mask=exists, other=0.0)
        total = tl.dot(w, x, total, input_precision="ieee")
    total += tl.load(bias_ptr + filters, mask=filters < K)
    at = (image * K + filters) * H * W + pixels
    tl.store(y_ptr + at, tl.where(total < 0, 0, total), mask=(filters < K) & (pixels < H * W))


def convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """By cuDNN."""
    y = functional.conv2d(x, weight, padding="same").contiguous()
    batch, n_channels, height, width = y.shape
    grid = (batch * n_channels, triton.cdiv(height * width, 1024))
    _bias_relu_kernel[grid](y, bias.contiguous(), y, n_channels, height * width, BLOCK_SIZE=1024)
    return y


def directly(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    assert weight.shape[2] == weight.shape[3] and weight.shape[2] % 2 == 1 and weight.shape[0] <= 65535
    (N, C, H, W), (K, _, R, _) = x.shape, weight.shape
    y = x.new_empty((N, K, H, W))
    grid = (N * triton.cdiv(H * W, 128), triton.cdiv(K, 32))
    _direct_kernel[grid](x.contiguous(), weight.contiguous(), bias.contiguous(), y, C, K, H, W, R, PIXELS=128, BLOCK=32)
    return y


def by_im2col(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    assert weight.shape[2] == weight.shape[3] and weight.shape[2] % 2 == 1
    columns = functional.unfold(x, weight.shape[2], padding=weight.shape[2] // 2)
    return bias_relu((weight.flatten(1) @ columns).unflatten(2, x.shape[2:]), bias)


def _spread(d: Tensor, axis: int) -> Tensor:
    a, b, c, e = d.unbind(axis)
    return torch.stack([a - c, b + c, c - b, b - e], axis)


def _spread_filter(g: Tensor, axis: int) -> Tensor:
    a, b, c = g.unbind(axis)
    return torch.stack([a, (a + b + c) / 2, (a - b + c) / 2, c], axis)


def _gather(m: Tensor, axis: int) -> Tensor:
    a, b, c, e = m.unbind(axis)
    return torch.stack([a + b + c, b - c - e], axis)


def by_winograd(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F(2×2, 3×3): 16 products for the 36 of each four pixels."""
    assert weight.shape[2:] == (3, 3) and x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0
    tiles = functional.pad(x.float(), (1, 1, 1, 1)).unfold(2, 4, 2).unfold(3, 4, 2)
    filters = _spread_filter(_spread_filter(weight.float(), 2), 3)
    products = torch.einsum("nchwij,kcij->nkhiwj", _spread(_spread(tiles, 4), 5), filters)
    return bias_relu(_gather(_gather(products, 3), 5).flatten(4).flatten(2, 3), bias)


def by_fft(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    assert weight.shape[2] == weight.shape[3] and weight.shape[2] % 2 == 1
    (H, W), edge = x.shape[2:], weight.shape[2] // 2
    size = (H + 2 * edge, W + 2 * edge)
    images, filters = torch.fft.rfft2(x.float(), size), torch.fft.rfft2(weight.float().flip(2, 3), size)
    whole = torch.fft.irfft2(torch.einsum("nchw,kchw->nkhw", images, filters), size)
    return bias_relu(whole[:, :, edge : edge + H, edge : edge + W], bias)


def convolution_in_torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv2d(x, weight, bias, padding="same").relu()


VARIANTS = (convolution, directly, by_im2col, by_winograd, by_fft)
# Batch, channels, filters, side of the image, side of the filter.
SHAPES = [
    (32, 3, 32, 224, 3),
    (32, 64, 64, 56, 3),
    (32, 256, 256, 14, 3),
    (32, 256, 64, 56, 1),
    (16, 16, 16, 96, 31),
    (1, 512, 512, 8, 3),
]


def make_inputs() -> list[list[Tensor]]:
    device, shapes = ("cuda", SHAPES) if torch.cuda.is_available() else ("cpu", [(2, 5, 6, 8, 3), (2, 2, 4, 7, 5)])
    sizes = [((N, C, side, side), (K, C, R, R), (K,)) for N, C, K, side, R in shapes]
    return [[torch.randn(each, dtype=torch.float16, device=device) / 4 for each in call] for call in sizes]


def main() -> None:
    torch.manual_seed(0)
    calls = make_inputs()
    for _ in range(100 if torch.cuda.is_available() else 2):
        results = [convolution(*each) for each in calls]
    for result, call in zip(results, calls, strict=True):
        torch.testing.assert_close(result, convolution_in_torch(*call), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    main()
