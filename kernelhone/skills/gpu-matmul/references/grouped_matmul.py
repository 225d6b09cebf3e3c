"""The matmuls of all the experts of a mixture-of-experts layer in one launch, for Hopper.

The rows are sorted by expert, and only the GPU knows how many each expert has. Why this is fast:

- One launch covers every expert, so small experts share the GPU and there is one last wave, not one for each.
- The host never reads the counts. Each expert wastes less than one tile, which bounds the grid. A program finds its
  expert from a running sum of the experts' tile counts, and the few programs past the last tile return at once. There
  is no padded copy of the rows, and no kernel that builds a table of tiles.
- The loop has no masks. An expert's last tile also reads rows of the next expert, but a row of the output depends only
  on the same row of the input, so it is enough to mask the store.
- Programs run expert by expert, and down a column of tiles first, so a tile of weights leaves DRAM once.

The tile's height should follow the rows an expert typically has. In decoding that is a handful, and the call is bound
by reading the weights: take 16 rows, a narrower N and a deeper K. TMA on Hopper cannot gather rows, so to skip the
sorted copy of `x`, load it through pointers at the sorted indices and keep the descriptor for the weights.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _grouped_matmul_kernel(
    x_desc, weights_desc, ends_ptr, out_ptr, n, k, EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, BLOCK_E)
    ends = tl.load(ends_ptr + experts, mask=experts < EXPERTS, other=0)
    starts = tl.load(ends_ptr + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    tiles = tl.cdiv(ends - starts, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    # The experts whose tiles all come before this one. That passes over empty experts too.
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    place = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)
    start = tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0)
    end = tl.load(ends_ptr + expert)
    row_tiles = tl.cdiv(end - start, BLOCK_M)
    first_row = start + place % row_tiles * BLOCK_M
    first_column = place // row_tiles * BLOCK_N

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # If the loop might not run, ptxas makes each `wgmma` wait for the one before (its warning C7515).
    tl.assume(k > 0)
    for first_k in range(0, k, BLOCK_K):
        x = x_desc.load([first_row, first_k])
        weight = weights_desc.load([expert, first_column, first_k]).reshape(BLOCK_N, BLOCK_K)
        acc = tl.dot(x, weight.T, acc)

    rows, columns = first_row + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
    mask = (rows < end)[:, None] & (columns < n)[None, :]
    tl.store(out_ptr + rows.to(tl.int64)[:, None] * n + columns[None, :], acc, mask=mask)


def grouped_matmul(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies the rows `ends[e - 1]:ends[e]` of `x[m, k]` by `weights[e].T`, where `weights` is `[experts, n, k]`.

    `ends` is int32, and its last value is `m`, which is not 0. The other tensors are 16-bit. TMA needs their last
    stride to be 1, and each of their rows to start at a multiple of 16 bytes.
    """
    m, (experts, n, k) = x.shape[0], weights.shape
    out = x.new_empty((m, n))
    block_m, block_n, block_k = 128, 256, 64
    _grouped_matmul_kernel[((m // block_m + experts) * triton.cdiv(n, block_n),)](
        TensorDescriptor.from_tensor(x, [block_m, block_k]),
        TensorDescriptor.from_tensor(weights, [1, block_n, block_k]),
        ends.contiguous(), out, n, k, EXPERTS=experts, BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out
