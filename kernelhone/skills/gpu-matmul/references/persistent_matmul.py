"""A persistent matmul whose tiles are moved by TMA, for Hopper.

Why it is fast:

- A descriptor lets one thread ask for a whole tile, which the copy engine writes to shared memory in the layout that
  `wgmma` reads. No register holds a pointer or a mask, so there is room for a 128×256 fp32 accumulator. Reads past an
  edge give zeros and writes there are dropped, so odd sizes need no code.
- A tile that large fits only once on an SM, and then nothing hides a program's start and end. So one program stays on
  each SM and loops over tiles. `flatten=True` merges that loop with the loop over K, and the pipeline loads the next
  tile's operands while this tile is stored.
- Tiles are visited in bands of a few rows, a column at a time. The tiles in flight then form a rough square, and share
  both operands in L2.

Descriptors that the host builds need no `triton.set_allocator`, unlike those of `tl.make_tensor_descriptor`. They add
host time to each launch, so they suit large calls. cuBLAS is hard to beat on a plain matmul: use this structure where
an epilogue, applied to `acc` before the store, saves a pass over the output.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _persistent_matmul_kernel(
    x_desc, weight_desc, out_desc, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    band_tiles = BAND * column_tiles
    k_steps = tl.cdiv(k, BLOCK_K)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        band_start, place = tile // band_tiles * BAND, tile % band_tiles
        band_height = tl.minimum(BAND, row_tiles - band_start)
        first_row = (band_start + place % band_height) * BLOCK_M
        first_column = place // band_height * BLOCK_N

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(k_steps):
            x = x_desc.load([first_row, step * BLOCK_K])
            weight = weight_desc.load([first_column, step * BLOCK_K])
            # Transposing a tile in shared memory is free: `wgmma` reads either order.
            acc = tl.dot(x, weight.T, acc)
        out_desc.store([first_row, first_column], acc.to(out_desc.dtype))


def persistent_matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x[m, k] @ weight[n, k].T`, for 16-bit tensors that are not empty.

    TMA needs a last stride of 1, and each row to start at a multiple of 16 bytes. That holds for the output too, so
    `n` is a multiple of 8. A caller keeps its old kernel for other layouts and for GPUs before sm_90.
    """
    (m, k), n = x.shape, weight.shape[0]
    out = x.new_empty((m, n))
    block_m, block_n, block_k = 128, 256, 64
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    programs = min(sms, triton.cdiv(m, block_m) * triton.cdiv(n, block_n))
    # Three stages of 48 KB and the output tile's 64 KB fit in an SM's 227 KB. A fourth stage would not.
    _persistent_matmul_kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [block_m, block_k]),
        TensorDescriptor.from_tensor(weight, [block_n, block_k]),
        TensorDescriptor.from_tensor(out, [block_m, block_n]),
        m, n, k, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, BAND=16, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
