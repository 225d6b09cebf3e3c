"""A few kernels, launched in the many ways that people write a launch."""

from tests.repos import HEADER

FLAT_KERNEL = """

@triton.jit
def flat(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)
"""
OPS = (
    HEADER
    + "WIDTH = 128\n"
    + FLAT_KERNEL
    + """

def literal_block(x):
    y, n = torch.empty_like(x), x.numel()
    flat[(triton.cdiv(n, 128),)](x, y, n, 128)
    return y


def local_block(x):
    y, n = torch.empty_like(x), x.numel()
    block = 128  # a guess
    programs = (n + block - 1) // block
    flat[(programs,)](x, y, n, BLOCK=block, num_warps=4)
    return y


def constant_block(x):
    y, n = torch.empty_like(x), x.numel()
    grid = (triton.cdiv(n, WIDTH),)
    flat[grid](x, y, n, BLOCK=WIDTH)
    return y


def meta_block(x):
    y, n = torch.empty_like(x), x.numel()
    options = {"BLOCK": 128}
    flat[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](
        x,
        y,
        n,  # elements
        **options,
    )
    return y


def shared_grid(x, twice=False):
    y, n = torch.empty_like(x), x.numel()
    block = 128
    grid = (triton.cdiv(n, block),)
    if twice:
        flat[grid](x * 2, y, n, block)
    else:
        flat[grid](x, y, n, block)
    return y


def settings_for(n):
    return {"BLOCK": 128 if n < 4096 else 256}


def configured_block(x):
    y, n = torch.empty_like(x), x.numel()
    config = settings_for(n)
    flat[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, **config)
    return y


def configured_grid(x):
    y, n = torch.empty_like(x), x.numel()
    config = settings_for(n)
    flat[(triton.cdiv(n, config["BLOCK"]),)](x, y, n, **config)
    return y


def block_that_the_grid_ignores(x):
    y = torch.empty_like(x)
    flat[((x.numel() + 127) // 128,)](x, y, x.numel(), BLOCK=128)
    return y


@triton.autotune(
    configs=[
        triton.Config({"BLOCK": 64}, num_warps=2),
        triton.Config({"BLOCK": 128}, num_warps=4),
    ],
    key=["n"],
)
@triton.jit
def tuned(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)


def autotuned(x):
    y = torch.empty_like(x)
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


@triton.autotune([triton.Config({"BLOCK": block}, num_warps=4) for block in (64, 128)], key=["n"])
@triton.jit
def swept(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)


def comprehended(x):
    y = torch.empty_like(x)
    swept[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


CONFIGS = [
    triton.Config({"BLOCK": 64}, num_warps=2),
    triton.Config({"BLOCK": 128}, num_warps=4),
]


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def tabled(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)


def listed(x):
    y = torch.empty_like(x)
    tabled[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


@triton.jit
def wide(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(axis=0) * n_cols
    cols = tl.arange(0, BLOCK)
    tl.store(y_ptr + start + cols, tl.load(x_ptr + start + cols, mask=cols < n_cols) + cols, mask=cols < n_cols)


def wide_rows(x):
    n_rows, n_cols = x.shape
    y, grid = torch.empty_like(x), None
    grid = (n_rows,)
    block, warps = triton.next_power_of_2(n_cols), 8
    wide[grid](x, y, n_cols, BLOCK=block, num_warps=warps)
    return y, block


@triton.jit
def halves(x_ptr, y_ptr, n_cols, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    start, mask = tl.program_id(0) * n_cols, tl.arange(0, BLOCK) < n_cols
    cols = tl.arange(0, BLOCK).to(tl.int64)
    gate = tl.load(x_ptr + 2 * start + n_cols + tl.arange(0, BLOCK), mask=mask)
    y = gate * tl.load(x_ptr + 2 * start + cols, mask=mask)
    if LIMIT is not None:
        raise NotImplementedError
    tl.store(y_ptr + start + cols, y, mask=mask)


def gated_rows(x, dtype=None):
    x, n = x.contiguous(), x.shape[1] // 2
    y = x.new_empty((x.shape[0], n))
    halves[(x.shape[0],)](x, y, n, torch.finfo(dtype).max if dtype else None, triton.next_power_of_2(n))
    return y


@triton.jit
def total(x):
    return tl.sum(x)


@triton.jit
def centre(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * n_cols + cols, mask=cols < n_cols, other=0.0)
    tl.store(y_ptr + tl.program_id(0) * n_cols + cols, x - total(x) / n_cols, mask=cols < n_cols)


def reduced_rows(x):
    y = torch.empty_like(x)
    centre[(x.shape[0],)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def column_sums(x_ptr, partial_ptr, n_rows, n_cols, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        sums += tl.load(x_ptr + row * n_cols + cols, mask=cols < n_cols, other=0.0)
    tl.store(partial_ptr + tl.program_id(0) * n_cols + cols, sums, mask=cols < n_cols)


@triton.jit
def peaks(x_ptr, y_ptr, n, GROUP: tl.constexpr):
    at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    tl.store(y_ptr + tl.program_id(0), tl.max(tl.load(x_ptr + at, mask=at < n, other=0)))


def group_peaks(x, group=64):
    y = x.new_empty(triton.cdiv(x.numel(), group))
    peaks[(triton.cdiv(x.numel(), group),)](x, y, x.numel(), group)
    return y


@triton.jit
def by_peaks(x_ptr, peaks_ptr, y_ptr, n, GROUP: tl.constexpr):
    at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) / tl.load(peaks_ptr + tl.program_id(0)), mask=at < n)


def scaled_by_peaks(x):
    y, n, group = torch.empty_like(x), x.numel(), 64
    grid = (triton.cdiv(n, group),)
    found = x.new_empty(grid)
    peaks[grid](x, found, n, group)
    by_peaks[grid](x, found, y, n, group)
    return y


def count_sms(x):
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1


def persistent(x):
    sms = count_sms(x)
    n_rows, n_cols = x.shape
    partial = x.new_empty((sms, n_cols))
    column_sums[(sms,)](x, partial, n_rows, n_cols, BLOCK=triton.next_power_of_2(n_cols))
    return partial.sum(0)


def fixed_programs(x):
    partial = x.new_empty((2, x.shape[1]))
    column_sums[(2,)](x, partial, x.shape[0], x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return partial.sum(0)


@triton.jit
def product(a_ptr, b_ptr, c_ptr, M, K, BM: tl.constexpr, BK: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, N)
    c = tl.zeros((BM, N), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        ks = k * BK + tl.arange(0, BK)
        a = tl.load(a_ptr + rows[:, None] * K + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0.0)
        c = tl.dot(a, tl.load(b_ptr + ks[:, None] * N + cols[None, :], mask=ks[:, None] < K, other=0.0), c)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], c, mask=rows[:, None] < M)


def matmul(a, b):
    c = a.new_empty((a.shape[0], b.shape[1]))
    product[(triton.cdiv(a.shape[0], 64),)](a, b, c, a.shape[0], a.shape[1], BM=64, BK=32, N=b.shape[1])
    return c
"""
)
MAIN = """\
import torch
import ops

torch.manual_seed(0)
with torch.device(ops.DEVICE):
    vector, rows, a, b = torch.randn(700), torch.randn(3, 2100), torch.randn(128, 96).half(), torch.randn(96, 32).half()
for name in ("literal_block", "local_block", "constant_block", "meta_block", "block_that_the_grid_ignores", "autotuned", "comprehended", "group_peaks"):
    getattr(ops, name)(vector)
for name in ("shared_grid", "configured_block", "configured_grid", "scaled_by_peaks", "listed"):
    getattr(ops, name)(vector)
for name in ("wide_rows", "gated_rows", "reduced_rows", "persistent", "fixed_programs"):
    getattr(ops, name)(rows)
ops.matmul(a, b)
"""
FILES = {"ops.py": OPS, "main.py": MAIN}
