"""A product of ternary activations and packed ternary weights, by popcount or on int8 tensor cores.

A word holds 16 trits: its low half says which are not zero, and its high half which are negative.
An activation counts by its sign.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit
def _pack_kernel(x_ptr, words_ptr, n_trits, n_words, BLOCK_SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    words = tl.arange(0, BLOCK_SIZE)
    packed = tl.zeros((BLOCK_SIZE,), tl.int32)
    for bit in range(16):
        trit = tl.load(x_ptr + row * n_trits + words * 16 + bit, mask=words * 16 + bit < n_trits, other=0)
        packed |= (trit != 0).to(tl.int32) << bit | (trit < 0).to(tl.int32) << (bit + 16)
    tl.store(words_ptr + row * n_words + words, packed, mask=words < n_words)


@triton.jit
def _xnor_kernel(x_ptr, w_ptr, bits_ptr, n_cols, n_words, BLOCK_SIZE: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64)
    words = tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + pair // n_cols * n_words + words, mask=words < n_words, other=0)
    w = tl.load(w_ptr + pair % n_cols * n_words + words, mask=words < n_words, other=0)
    counted = x & w & 0xFFFF
    agreeing = ~(x ^ w) & (counted << 16)
    tl.store(bits_ptr + pair * n_words + words, agreeing | counted, mask=words < n_words)


@triton.jit
def _popcount_kernel(bits_ptr, counts_ptr, n_words, BLOCK_SIZE: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64)
    words = tl.arange(0, BLOCK_SIZE)
    bits = tl.load(bits_ptr + pair * n_words + words, mask=words < n_words, other=0)
    tl.store(counts_ptr + 2 * pair, tl.sum(libdevice.popc(bits & 0xFFFF)))
    tl.store(counts_ptr + 2 * pair + 1, tl.sum(libdevice.popc(bits >> 16 & 0xFFFF)))


@triton.jit
def _unpack_kernel(counts_ptr, y_ptr, n_pairs, BLOCK_SIZE: tl.constexpr):
    pairs = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    counted = tl.load(counts_ptr + 2 * pairs, mask=pairs < n_pairs)
    agreeing = tl.load(counts_ptr + 2 * pairs + 1, mask=pairs < n_pairs)
    tl.store(y_ptr + pairs, 2 * agreeing - counted, mask=pairs < n_pairs)


def ternary_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x` is int8, and `weight` has a row of words for each column of the result."""
    assert weight.shape[1] == triton.cdiv(x.shape[1], 16)
    x, weight = x.contiguous(), weight.contiguous()
    n_rows, n_trits = x.shape
    n_cols, n_words = weight.shape
    n_pairs = n_rows * n_cols
    block_size = triton.next_power_of_2(n_words)
    packed = weight.new_empty((n_rows, n_words))
    bits = weight.new_empty((n_pairs, n_words))
    counts = weight.new_empty((n_pairs, 2))
    y = weight.new_empty((n_rows, n_cols))
    _pack_kernel[(n_rows,)](x, packed, n_trits, n_words, BLOCK_SIZE=block_size)
    _xnor_kernel[(n_pairs,)](packed, weight, bits, n_cols, n_words, BLOCK_SIZE=block_size)
    _popcount_kernel[(n_pairs,)](bits, counts, n_words, BLOCK_SIZE=block_size)
    _unpack_kernel[(triton.cdiv(n_pairs, 1024),)](counts, y, n_pairs, BLOCK_SIZE=1024)
    return y


@triton.jit
def _widen_kernel(words_ptr, trits_ptr, n_trits, n_words, BLOCK_SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    trits = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    word = tl.load(words_ptr + row * n_words + trits // 16, mask=trits < n_trits) >> trits % 16
    tl.store(trits_ptr + row * n_trits + trits, (word & 1) * (1 - (word >> 15 & 2)), mask=trits < n_trits)


@triton.jit
def _int8_kernel(x_ptr, w_ptr, y_ptr, M, N, K, BLOCK: tl.constexpr):
    tiles = tl.cdiv(N, BLOCK)
    rows = tl.program_id(0).to(tl.int64) // tiles * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(0).to(tl.int64) % tiles * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.int32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0)
        w = tl.load(w_ptr + cols * K + inner[:, None], mask=(cols < N) & (inner[:, None] < K), other=0)
        total = tl.dot(x, w, total, out_dtype=tl.int32)
    tl.store(y_ptr + rows * N + cols, total, mask=(rows < M) & (cols < N))


def on_tensor_cores(x: Tensor, weight: Tensor) -> Tensor:
    assert weight.shape[1] == triton.cdiv(x.shape[1], 16)
    (M, K), (N, n_words) = x.shape, weight.shape
    trits, y = x.new_empty((N, K)), weight.new_empty((M, N))
    _widen_kernel[(N, triton.cdiv(K, 2048))](weight.contiguous(), trits, K, n_words, BLOCK_SIZE=2048)
    grid = (triton.cdiv(M, 128) * triton.cdiv(N, 128),)
    _int8_kernel[grid](x.sign().contiguous(), trits, y, M, N, K, BLOCK=128, num_warps=8)
    return y


def ternary_matmul_in_torch(x: Tensor, weight: Tensor) -> Tensor:
    """fp32 holds these sums exactly."""
    words = weight[:, :, None] >> torch.arange(16, device=x.device, dtype=torch.int32)
    trits = ((words & 1) * (1 - (words >> 15 & 2))).flatten(1)[:, : x.shape[1]]
    return (x.sign().float() @ trits.float().T).int()


VARIANTS = (ternary_matmul, on_tensor_cores)
# Rows, columns, and trits to a row. The popcount path holds a word for each pair and 16 trits: 2 GB for the last.
SHAPES = [(1, 4096, 4096), (64, 2048, 4096), (1024, 2048, 4096)]


def make_inputs() -> list[list[Tensor]]:
    device, shapes = ("cuda", SHAPES) if torch.cuda.is_available() else ("cpu", [(3, 5, 112)])
    return [
        [
            torch.randint(-1, 2, (rows, trits), dtype=torch.int8, device=device),
            torch.randint(-(2**31), 2**31, (cols, trits // 16), dtype=torch.int32, device=device),
        ]
        for rows, cols, trits in shapes
    ]


def main() -> None:
    torch.manual_seed(0)
    calls = make_inputs()
    for _ in range(60 if torch.cuda.is_available() else 2):
        results = [ternary_matmul(*each) for each in calls]
    for result, call in zip(results, calls, strict=True):
        assert torch.equal(result, ternary_matmul_in_torch(*call))


if __name__ == "__main__":
    main()
