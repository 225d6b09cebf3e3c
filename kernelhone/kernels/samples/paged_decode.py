"""A decode loop over a paged KV cache. On a GPU, its step is recorded once into a CUDA graph and replayed."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass
class Pages:
    """`table` holds each sequence's pages in order, and `lengths` its number of tokens."""

    table: Tensor
    lengths: Tensor
    size: int


@triton.jit
def _attend_kernel(
    q_ptr, k_ptr, v_ptr, y_ptr, table_ptr, lengths_ptr, table_stride, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + (sequence * HEADS + head) * DIM + dims).to(tl.float32) * scale
    length = tl.load(lengths_ptr + sequence)
    peak, total, y = float("-inf"), 0.0, tl.zeros((DIM,), dtype=tl.float32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        mask = tokens < length
        pages = tl.load(table_ptr + sequence * table_stride + tokens // PAGE, mask=mask, other=0).to(tl.int64)
        offsets = ((pages * PAGE + tokens % PAGE) * HEADS + head)[:, None] * DIM + dims[None, :]
        k = tl.load(k_ptr + offsets, mask=mask[:, None], other=0.0).to(tl.float32)
        v = tl.load(v_ptr + offsets, mask=mask[:, None], other=0.0).to(tl.float32)
        scores = tl.where(mask, tl.sum(k * q[None, :], axis=1), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=0)
        y = y * decay + tl.sum(weights[:, None] * v, axis=0)
        peak = new_peak
    tl.store(y_ptr + (sequence * HEADS + head) * DIM + dims, y / total)


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, pages: Pages) -> Tensor:
    sequences, heads, dim = q.shape
    y = torch.empty_like(q)
    _attend_kernel[(sequences, heads)](
        q, k_cache, v_cache, y, pages.table, pages.lengths, pages.table.stride(0), dim**-0.5,
        HEADS=heads, DIM=dim, PAGE=pages.size, BLOCK=16,
    )  # fmt: skip
    return y


def attend_in_torch(q: Tensor, k_cache: Tensor, v_cache: Tensor, pages: Pages) -> Tensor:
    k, v = (cache[pages.table.long()].flatten(1, 2).transpose(1, 2).float() for cache in (k_cache, v_cache))
    mask = torch.arange(k.shape[2], device=q.device) < pages.lengths[:, None, None, None]
    return torch.nn.functional.scaled_dot_product_attention(q[:, :, None].float(), k, v, mask)[:, :, 0]


def main() -> None:
    on_gpu = torch.cuda.is_available()
    sequences, heads, dim, prompt, steps, layers = (32, 8, 128, 1536, 512, 4) if on_gpu else (3, 2, 16, 29, 3, 1)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        per_sequence = (prompt + steps) // 16
        table = torch.randperm(sequences * per_sequence, dtype=torch.int32).view(sequences, per_sequence)
        pages = Pages(table, torch.ones(sequences, dtype=torch.int32), size=16)
        caches = [torch.randn((2, table.numel(), 16, heads, dim), dtype=torch.bfloat16) for _ in range(layers)]
        hidden = torch.randn((sequences, heads, dim), dtype=torch.bfloat16)
        rows = torch.arange(sequences)

    def step() -> None:
        position = pages.lengths.long() - 1
        for cache in caches:
            cache[:, table[rows, position // 16].long(), position % 16] = hidden
            hidden.add_(attend(hidden, cache[0], cache[1], pages)).mul_(0.5)
        pages.lengths.add_(1)

    step()
    graph = torch.cuda.CUDAGraph() if on_gpu else None
    if graph:
        with torch.cuda.graph(graph):
            step()
    pages.lengths.random_(prompt // 2, prompt)
    for _ in range(steps):
        graph.replay() if graph else step()
    arguments = (hidden, caches[0][0], caches[0][1], pages)
    torch.testing.assert_close(attend(*arguments).float(), attend_in_torch(*arguments), rtol=2e-2, atol=2e-3)


if __name__ == "__main__":
    main()
