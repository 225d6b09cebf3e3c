"""The gradient of an embedding table: a scatter-add, done by sorting and without atomics.

Atomics need a zeroed fp32 table and a cast afterwards. They queue on frequent indices, and their order changes the
bits. Why this is fast:

- Sorting the indices, which are tiny beside the rows, turns the scatter into a gather. Each row of the table has one
  owner, which sums its run of the sorted order in fp32 registers and stores it once, in the final dtype.
- A row that no index names has an empty run, and its owner stores zeros. So the table needs no fill.
- Real indices are skewed, and one program would be left summing the most frequent token alone. So a first kernel sums
  each chunk of the sorted order that holds a single index, all in parallel. An owner then reads one partial sum for
  each whole chunk of its run, and single rows only at the two ends.
- `searchsorted` finds the runs with an output of fixed size. `unique` and `nonzero` would make the host wait.

The sort is stable, so the order of each sum is fixed and the bits repeat. The sort is also a fixed cost of several
launches: for a few rows, or for indices that seldom collide, relaxed atomics are faster.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_rows(total, source_ptr, order_ptr, start, end, stride, columns, width):
    """Adds the rows `order[start:end]`, or `start:end` if there is no order. Four loads are in flight at a time."""
    for first in range(start, end, 4):
        for ahead in tl.static_range(4):
            place = tl.cast(first + ahead, tl.int64)
            row = place if order_ptr is None else tl.load(order_ptr + place, mask=place < end, other=0)
            mask = columns < tl.where(place < end, width, 0)
            total += tl.load(source_ptr + row * stride + columns, mask=mask, other=0.0).to(tl.float32)
    return total


@triton.jit
def _chunk_sums_kernel(
    grad_ptr, sorted_ptr, order_ptr, partial_ptr, width, grad_stride, CHUNK: tl.constexpr, BLOCK: tl.constexpr
):
    chunk = tl.program_id(0).to(tl.int64)
    start = chunk * CHUNK
    if tl.load(sorted_ptr + start) == tl.load(sorted_ptr + start + CHUNK - 1):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        total = _add_rows(total, grad_ptr, order_ptr, start, start + CHUNK, grad_stride, columns, width)
        tl.store(partial_ptr + chunk * width + columns, total, mask=columns < width)


@triton.jit
def _table_rows_kernel(
    grad_ptr, order_ptr, bounds_ptr, partial_ptr, table_ptr, width, grad_stride, padding_index,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(bounds_ptr + index)
    end = tl.where(index == padding_index, start, tl.load(bounds_ptr + index + 1))
    # The run is a head, whole chunks and a tail. Any of the three may be empty.
    head_end = tl.minimum(tl.cdiv(start, CHUNK) * CHUNK, end)
    tail_start = tl.maximum(end // CHUNK * CHUNK, head_end)
    total = tl.zeros((BLOCK,), tl.float32)
    total = _add_rows(total, grad_ptr, order_ptr, start, head_end, grad_stride, columns, width)
    total = _add_rows(total, partial_ptr, None, head_end // CHUNK, tail_start // CHUNK, width, columns, width)
    total = _add_rows(total, grad_ptr, order_ptr, tail_start, end, grad_stride, columns, width)
    tl.store(table_ptr + index * width + columns, total, mask=columns < width)


def embedding_backward(
    grad: torch.Tensor, indices: torch.Tensor, table_rows: int, padding_index: int = -1
) -> torch.Tensor:
    """Sums the rows of `grad[tokens, width]` by `indices[tokens]`. The row `padding_index` of the result is zero."""
    tokens, width = grad.shape
    grad = grad if grad.stride(1) == 1 else grad.contiguous()
    # A radix sort's passes grow with the width of its keys.
    sorted_indices, order = indices.to(torch.int32).sort(stable=True)
    every_index = torch.arange(table_rows + 1, dtype=torch.int32, device=grad.device)
    bounds = torch.searchsorted(sorted_indices, every_index)
    chunk, block = 32, min(2048, triton.next_power_of_2(width))
    partial = grad.new_empty((tokens // chunk, width), dtype=torch.float32)
    table = grad.new_empty((table_rows, width))
    column_tiles = triton.cdiv(width, block)
    _chunk_sums_kernel[(tokens // chunk, column_tiles)](
        grad, sorted_indices, order, partial, width, grad.stride(0), CHUNK=chunk, BLOCK=block
    )
    _table_rows_kernel[(table_rows, column_tiles)](
        grad, order, bounds, partial, table, width, grad.stride(0), padding_index, CHUNK=chunk, BLOCK=block
    )
    return table
