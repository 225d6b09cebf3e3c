"""The workload of `benchmarks.replay`: `python six_sites.py NAME...` runs each operation once a step, in bf16.

Without a GPU the sizes are small, for Triton's interpreter.
"""

import sys
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[], object]


def size(on_gpu: int, interpreted: int) -> int:
    return on_gpu if DEVICE == "cuda" else interpreted


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def cross_entropy() -> Step:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    rows, width = size(4096, 8), size(50257, 1001)
    logits, labels = draw(rows, width).requires_grad_(), torch.randint(width, (rows,), device=DEVICE)
    # The kernel leaves the gradient in place of its input.
    return lambda: torch.autograd.grad(LigerCrossEntropyFunction.apply(logits.clone(), labels, None)[0], logits)


def softmax() -> Step:
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    x = draw(size(16384, 8), size(4100, 260)).requires_grad_()
    incoming = torch.randn_like(x)
    return lambda: torch.autograd.grad(LigerSoftmaxFunction.apply(x), x, incoming)


def rms_norm() -> Step:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    x, weight = draw(size(262144, 32), 128).requires_grad_(), draw(128).requires_grad_()
    incoming = torch.randn_like(x)
    return lambda: torch.autograd.grad(LigerRMSNormFunction.apply(x, weight, 1e-6), (x, weight), incoming.clone())


def nf4() -> Step:
    from conch.ops.quantization.bitsandbytes.functional import quantize_4bit

    x = draw(size(2**24, 512))
    return lambda: quantize_4bit(x, blocksize=64, quant_type="nf4")


def rotary() -> Step:
    from conch.ops.embedding.rotary_embedding import rotary_embedding

    tokens, heads = size(8192, 6), size(32, 4)
    query, key = draw(tokens, heads * 128), draw(tokens, heads // 4 * 128)
    angles = torch.arange(tokens, device=DEVICE)[:, None] * 1e4 ** -torch.linspace(0, 1, 64, device=DEVICE)
    cache, positions = torch.cat([angles.cos(), angles.sin()], 1).bfloat16(), torch.randperm(tokens, device=DEVICE)
    return lambda: rotary_embedding(positions, query, key, 128, cache)


def paged_attention() -> Step:
    from conch.ops.attention.paged_attention import paged_attention

    sequences, length, heads = size(64, 2), size(2048, 48), size(32, 4)
    pages = sequences * length // 16
    query, keys, values = draw(sequences, heads, 128), *(draw(pages, 16, heads // 4, 128) for _ in range(2))
    table = torch.randperm(pages, device=DEVICE, dtype=torch.int32).view(sequences, -1)
    lengths = torch.full((sequences,), length, device=DEVICE, dtype=torch.int32)
    return lambda: paged_attention(query, keys, values, table, lengths)


def main() -> None:
    torch.manual_seed(0)
    steps = [globals()[name]() for name in sys.argv[1:]]
    for _ in range(size(40, 1)):
        for step in steps:
            step()


if __name__ == "__main__":
    main()
