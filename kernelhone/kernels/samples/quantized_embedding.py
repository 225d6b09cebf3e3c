"""Looks up rows of 8, 4 or 2 bits a value, each behind an fp16 scale and bias, with no pooling."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _lookup_kernel(table_ptr, ids_ptr, y_ptr, row_bytes, width, BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row_ptr = table_ptr + tl.load(ids_ptr + token).to(tl.int64) * row_bytes
    header_ptr = row_ptr.to(tl.pointer_type(tl.float16))
    scale = tl.load(header_ptr).to(tl.float32)
    bias = tl.load(header_ptr + 1).to(tl.float32)
    for start in range(0, row_bytes, BLOCK_SIZE):
        at = start + tl.arange(0, BLOCK_SIZE)
        packed = tl.load(row_ptr + at, mask=at < row_bytes, other=0)
        for part in tl.static_range(8 // BITS):
            cols = (at - 4) * (8 // BITS) + part
            code = (packed >> (part * BITS)) & ((1 << BITS) - 1)
            tl.store(y_ptr + token * width + cols, code * scale + bias, mask=(at >= 4) & (cols < width))


def quantized_embedding(table: Tensor, ids: Tensor, bits: int) -> Tensor:
    assert table.is_contiguous() and ids.is_contiguous() and bits in (8, 4, 2)
    row_bytes = table.shape[1]
    assert row_bytes > 4 and row_bytes % 2 == 0
    width = (row_bytes - 4) * 8 // bits
    y = torch.empty((ids.numel(), width), dtype=torch.float16, device=table.device)
    _lookup_kernel[(ids.numel(),)](table, ids, y, row_bytes, width, BITS=bits, BLOCK_SIZE=64, num_warps=1)
    return y


def quantized_embedding_in_torch(table: Tensor, ids: Tensor, bits: int) -> Tensor:
    rows = table[ids]
    scale, bias = rows[:, :4].contiguous().view(torch.float16).float().split(1, dim=1)
    codes = rows[:, 4:, None] >> torch.arange(0, 8, bits, device=table.device, dtype=torch.uint8) & (1 << bits) - 1
    values: Tensor = codes.flatten(1) * scale + bias
    return values.half()


def make_inputs(bits: int = 8, width: int = 256) -> list[Tensor]:
    device, n_rows, n_ids = ("cuda", 1 << 20, 1 << 20) if torch.cuda.is_available() else ("cpu", 9, 6)
    header = (torch.rand((n_rows, 2), device=device) / 16).half().view(torch.uint8)
    codes = torch.randint(256, (n_rows, width * bits // 8), dtype=torch.uint8, device=device)
    return [torch.cat([header, codes], dim=1), torch.randint(n_rows, (n_ids,), device=device)]


def main() -> None:
    torch.manual_seed(0)
    tables = {bits: make_inputs(bits) for bits in (8, 4, 2)}
    for _ in range(100 if torch.cuda.is_available() else 2):
        results = {bits: quantized_embedding(table, ids, bits) for bits, (table, ids) in tables.items()}
    for bits, (table, ids) in tables.items():
        torch.testing.assert_close(results[bits], quantized_embedding_in_torch(table, ids, bits))


if __name__ == "__main__":
    main()
