"""A matmul of 16-bit activations by int4 weights, with a scale for each group of 128 weights along K.

With few rows the call is bound by reading and unpacking the weights. Why this is fast:

- It computes the transposed product, `weight @ x.T`. `wgmma` wants 64 rows on its left and takes that operand from
  registers. So the weights fill the wide side and go from unpacking straight into the matmul, and the few rows of `x`
  are padded only to 16.
- Each word is loaded once. It holds a weight from each quarter of a group, and each quarter feeds a matmul of its own.
  Interleaving them into one tile would send the unpacked weights through shared memory.
- Converting an integer to a float is a slow instruction. Writing the four bits into the mantissa of a power of two
  whose last bit is worth 1, and subtracting, gives the same value exactly.
- A step of the loop is one group, so its scale can multiply the small fp32 product and not every weight. Scaling the
  weights would also make Triton 3.6 pass them through shared memory.
- With few rows there are too few output tiles to keep enough loads in flight, so K is split too. The fp32 partial
  sums are added by a second kernel in a fixed order, which needs no zeroed output and gives the same bits each time.

A repository's packed format is part of its interface. If it orders the weights otherwise, keep a matmul for each
shift, and reorder the small tile of `x` to match.
"""

import torch
import triton
import triton.language as tl

GROUP = 128
# Several programs for each of an H100's 132 SMs.
_PROGRAMS = 1024


@triton.jit
def _unpack(words, shift: tl.constexpr, dtype: tl.constexpr):
    """One `code - 8` from each word, as a float. 0x4300 is 128 in bf16, and 0x6400 is 1024 in fp16."""
    bits = (words >> shift) & 15 | (0x4300 if dtype == tl.bfloat16 else 0x6400)
    return bits.to(dtype, bitcast=True) - (136 if dtype == tl.bfloat16 else 1032)


@triton.jit
def _int4_matmul_kernel(
    x_ptr, packed_ptr, scales_ptr, out_ptr, m, n, groups, groups_per_split, x_stride,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row_tiles, split = tl.cdiv(m, BLOCK_M), tl.program_id(1)
    rows = (tl.program_id(0) % row_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    first = split * groups_per_split
    end = tl.minimum(first + groups_per_split, groups)

    places = tl.arange(0, GROUP // 4)[None, :]
    x_ptrs = x_ptr + rows[:, None] * x_stride + first * GROUP + places
    packed_ptrs = packed_ptr + (first.to(tl.int64) * n + columns[:, None]) * (GROUP // 4) + places
    scale_ptrs = scales_ptr + first.to(tl.int64) * n + columns
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for _ in range(first, end):
        scale = tl.load(scale_ptrs, mask=columns < n, other=0.0)
        words = tl.load(packed_ptrs, mask=(columns < n)[:, None], other=0)
        product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for quarter in tl.static_range(4):
            x = tl.load(x_ptrs + quarter * (GROUP // 4), mask=(rows < m)[:, None], other=0.0)
            product = tl.dot(_unpack(words, 4 * quarter, x.dtype), x.T, product)
        acc += product * scale[:, None]
        scale_ptrs += n
        x_ptrs += GROUP
        packed_ptrs += n * (GROUP // 4)

    offsets = (split.to(tl.int64) * m + rows[None, :]) * n + columns[:, None]
    tl.store(out_ptr + offsets, acc, mask=(columns < n)[:, None] & (rows < m)[None, :])


@triton.jit
def _add_splits_kernel(partial_ptr, out_ptr, size, splits, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(partial_ptr + split * size + offsets, mask=offsets < size, other=0.0)
    tl.store(out_ptr + offsets, total, mask=offsets < size)


def pack(codes: torch.Tensor) -> torch.Tensor:
    """Packs `codes[n, k]`, each from 0 to 15, as int16 `[k / 128, n, 32]`. This is done once, on quantizing."""
    quarters = codes.to(torch.int16).unflatten(1, (-1, 4, GROUP // 4)).unbind(2)
    words = quarters[0] | quarters[1] << 4 | quarters[2] << 8 | quarters[3] << 12
    return words.transpose(0, 1).contiguous()


def int4_matmul(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`x[m, k] @ weight.T`, where `weight[j, i] = (codes[j, i] - 8) * scales[i // 128, j]`.

    `x` has a last stride of 1. `scales` is contiguous, and has the dtype of `x`.
    """
    m, (groups, n) = x.shape[0], scales.shape
    is_skinny = m <= 64
    block_m, block_n, warps = (max(16, triton.next_power_of_2(m)), 64, 4) if is_skinny else (128, 128, 8)
    tiles = triton.cdiv(m, block_m) * triton.cdiv(n, block_n)
    wanted_splits = max(1, _PROGRAMS // max(1, tiles)) if is_skinny else 1
    groups_per_split = max(4, triton.cdiv(groups, wanted_splits))
    splits = triton.cdiv(groups, groups_per_split)
    out = x.new_empty((m, n))
    partial = x.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else out
    _int4_matmul_kernel[(tiles, splits)](
        x, packed, scales, partial, m, n, groups, groups_per_split, x.stride(0),
        GROUP=GROUP, BLOCK_M=block_m, BLOCK_N=block_n, num_warps=warps, num_stages=4,
    )  # fmt: skip
    if splits > 1:
        _add_splits_kernel[(triton.cdiv(m * n, 1024),)](partial, out, m * n, splits, BLOCK=1024)
    return out
