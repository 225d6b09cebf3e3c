"""A decode loop that normalises each layer's new keys and appends them to that layer's cache, one launch a layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _append_kernel(key_ptr, weight_ptr, cache_ptr, position, capacity, head_size, BLOCK_SIZE: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_SIZE)
    mask = cols < head_size
    key = tl.load(key_ptr + head * head_size + cols, mask=mask, other=0).to(tl.float32)
    key *= tl.rsqrt(tl.sum(key * key) / head_size + 1e-6) * tl.load(weight_ptr + cols, mask=mask)
    tl.store(cache_ptr + (head * capacity + position) * head_size + cols, key, mask=mask)


def cache_append(keys: Tensor, weights: Tensor, cache: Tensor, position: int) -> Tensor:
    assert keys.is_contiguous() and weights.is_contiguous() and cache.is_contiguous()
    n_layers, n_heads, capacity, head_size = cache.shape
    assert position < capacity
    BLOCK_SIZE = triton.next_power_of_2(head_size)
    for layer in range(n_layers):
        _append_kernel[(n_heads,)](keys[layer], weights[layer], cache[layer], position, capacity, head_size, BLOCK_SIZE)
    return cache


def cache_append_in_torch(keys: Tensor, weights: Tensor, cache: Tensor, position: int) -> Tensor:
    wide = keys.float()
    cache[:, :, position] = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weights[:, None]
    return cache


def make_inputs() -> list[Tensor]:
    device, shape = ("cuda", (32, 8, 512, 128)) if torch.cuda.is_available() else ("cpu", (5, 2, 3, 16))
    n_layers, n_heads, _, head_size = shape
    shapes = ((n_layers, n_heads, head_size), (n_layers, head_size), shape)
    return [torch.randn(each, dtype=torch.bfloat16, device=device) for each in shapes]


def main() -> None:
    torch.manual_seed(0)
    keys, weights, cache = make_inputs()
    for position in range(cache.shape[2]):
        cache_append(keys, weights, cache, position)
    torch.testing.assert_close(cache, cache_append_in_torch(keys, weights, cache.clone(), 0))


if __name__ == "__main__":
    main()
