"""The inputs, PyTorch references and libraries for the skills' worked examples. The tests and the benchmark share them.

A case's `build` takes a `Tensors` and one of the case's sizes, and returns a `Problem`.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.examples.stepwise import stepwise_linear_attention

SKILLS = Path(__file__).parents[2] / "kernelhone/skills"
SDPA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}


@dataclass
class Problem:
    """Calls that take no arguments and give the same tensors. A library is a function that prepares such a call."""

    example: Callable
    reference: Callable
    libraries: dict[str, Callable[[], Callable]]


@dataclass
class Case:
    """`small` sizes are odd ones for the tests. The first of them is one that the libraries take too."""

    build: Callable[..., Problem]
    real: dict
    small: list[dict]


@dataclass
class Tensors:
    device: str
    dtype: torch.dtype

    def normal(self, *shape, scale=1.0):
        return torch.randn(shape, device=self.device, dtype=self.dtype).mul_(scale)

    def integers(self, end, *shape, dtype=torch.int64):
        return torch.randint(end, shape, device=self.device, dtype=dtype)


CASES: dict[str, Case] = {}


def case(real, small):
    """Registers a case. Each small size is given by its values, in the order of the real one's."""

    def register(build):
        CASES[build.__name__] = Case(build, real, [dict(zip(real, values, strict=True)) for values in small])
        return build

    return register


@functools.cache
def example(name):
    (file,) = SKILLS.glob(f"*/references/{name}.py")
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def trainable(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def wide(*tensors):
    return [tensor.double() for tensor in tensors]


def with_gradients(function, inputs, dout=None):
    inputs = trainable(*inputs)
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, dout)


def sdpa(backend, q, k, v, is_causal):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


def plain_attention(q, k, v, visible):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).masked_fill(~visible, 0) @ v


def causal_attention(q, k, v):
    return plain_attention(q, k, v, q.new_ones((q.shape[2], q.shape[2]), dtype=torch.bool).tril())


def attention_inputs(make, batch, heads, kv_heads, length, dim):
    """Heads are the inner dimension in memory, as a projection leaves them."""
    return [make.normal(batch, length, count, dim).transpose(1, 2) for count in (heads, kv_heads, kv_heads)]


ATTENTION = {"batch": 4, "heads": 32, "kv_heads": 8, "length": 4096, "dim": 128}
SMALL_ATTENTION = [(2, 4, 2, 141, 40), (1, 1, 1, 259, 16), (1, 3, 1, 2, 16)]


@case(ATTENTION, SMALL_ATTENTION)
def attention_forward(make, **size):
    q, k, v = attention_inputs(make, **size)
    return Problem(
        lambda: example("attention_forward").attention_forward(q, k, v)[0],
        lambda: causal_attention(*wide(q, k, v)),
        {
            f"SDPA, {name}": lambda backend=backend: lambda: sdpa(backend, q, k, v, is_causal=True)
            for name, backend in SDPA_BACKENDS.items()
        },
    )


@case(ATTENTION, SMALL_ATTENTION)
def attention_backward(make, **size):
    q, k, v = attention_inputs(make, **size)
    dout = make.normal(*q.shape)
    out, lse = example("attention_forward").attention_forward(q, k, v)

    def library(backend):
        inputs = trainable(q, k, v)
        result = sdpa(backend, *inputs, is_causal=True)
        # In its output's own layout, so that the library need not copy it.
        gradient = torch.empty_like(result).copy_(dout)
        return lambda: torch.autograd.grad(result, inputs, gradient, retain_graph=True)

    return Problem(
        lambda: example("attention_backward").attention_backward(q, k, v, out, lse, dout),
        lambda: with_gradients(causal_attention, wide(q, k, v), dout.double())[1:],
        {f"SDPA, {name}": functools.partial(library, backend) for name, backend in SDPA_BACKENDS.items()},
    )


# SDPA's fast backends take no lengths, so the timed caches are full and both sides read the same bytes.
@case(
    {"batch": 16, "heads": 32, "kv_heads": 8, "capacity": 8192, "dim": 128, "lengths": None},
    [(1, 4, 2, 70, 16, None), (4, 6, 2, 601, 40, [601, 0, 1, 257])],
)
def decode_attention(make, batch, heads, kv_heads, capacity, dim, lengths):
    q, k, v = make.normal(batch, heads, dim), *(make.normal(batch, kv_heads, capacity, dim) for _ in range(2))
    lengths = torch.tensor(lengths or [capacity] * batch, device=make.device, dtype=torch.int32)
    visible = (torch.arange(capacity, device=make.device) < lengths[:, None])[:, None, None, :]
    for cache in (k, v):
        cache.masked_fill_(~visible.mT, torch.nan)
    queries = {"": q[:, :, None], ", heads packed": q.view(batch, kv_heads, -1, dim)}

    def library(backend, query):
        return lambda: sdpa(backend, query, k, v, is_causal=False).reshape(q.shape)

    return Problem(
        lambda: example("decode_attention").decode_attention(q, k, v, lengths),
        lambda: plain_attention(*wide(q[:, :, None], k.nan_to_num(), v.nan_to_num()), visible)[:, :, 0],
        {
            f"SDPA, {name}{form}": functools.partial(library, backend, query)
            for (name, backend), (form, query) in itertools.product(SDPA_BACKENDS.items(), queries.items())
        },
    )


@case(
    {"batch": 8, "heads": 16, "length": 4096, "key_dim": 128, "value_dim": 128, "mean_decay": 0.05},
    [(1, 1, 19, 16, 32, 0.05), (2, 2, 139, 24, 72, 0.02), (1, 1, 70, 16, 16, 8.0)],
)
def gated_linear_attention(make, batch, heads, length, key_dim, value_dim, mean_decay):
    q, k, v = (make.normal(batch, heads, length, dim, scale=0.5) for dim in (key_dim, key_dim, value_dim))
    log_decay = torch.rand(batch, heads, length, device=make.device) * -2 * mean_decay

    def reference():
        state, outs = 0, []
        for q_t, k_t, v_t, g_t in zip(*(tensor.unbind(2) for tensor in wide(q, k, v, log_decay)), strict=True):
            state = g_t.exp()[..., None, None] * state + k_t[..., :, None] * v_t[..., None, :]
            outs.append((q_t[..., :, None] * state).sum(-2))
        return torch.stack(outs, 2), state

    return Problem(
        lambda: example("gated_linear_attention").gated_linear_attention(q, k, v, log_decay),
        reference,
        {"A step-by-step Triton kernel": lambda: lambda: stepwise_linear_attention(q, k, v, log_decay)},
    )


@case({"m": 8192, "n": 8192, "k": 4096}, [(131, 264, 72), (2200, 264, 8), (1, 8, 200)])
def persistent_matmul(make, m, n, k):
    x, weight = make.normal(m, k), make.normal(n, k, scale=k**-0.5)
    return Problem(
        lambda: example("persistent_matmul").persistent_matmul(x, weight),
        lambda: x.double() @ weight.double().T,
        {"cuBLAS": lambda: lambda: x @ weight.T},
    )


@case(
    {"counts": [250, 500, 750, 1000, 1048, 1298, 1548, 1798] * 4, "n": 4096, "k": 2048},
    [([5, 140, 31], 24, 72), ([0, 129, 0, 0, 1, 128, 0], 261, 136)],
)
def grouped_matmul(make, counts, n, k):
    x, weights = make.normal(sum(counts), k), make.normal(len(counts), n, k, scale=k**-0.5)
    ends = torch.tensor([*itertools.accumulate(counts)], device=make.device, dtype=torch.int32)

    def each_expert(x, weights):
        out = x.new_empty((len(x), n))
        for rows, weight, result in zip(x.split(counts), weights, out.split(counts), strict=True):
            torch.mm(rows, weight.T, out=result)
        return out

    return Problem(
        lambda: example("grouped_matmul").grouped_matmul(x, weights, ends),
        lambda: each_expert(*wide(x, weights)),
        {
            "torch._grouped_mm": lambda: lambda: torch._grouped_mm(x, weights.mT, offs=ends),
            "cuBLAS for each expert": lambda: lambda: each_expert(x, weights),
        },
    )


@case({"m": 16, "n": 28672, "k": 8192}, [(3, 72, 1152), (33, 7, 128)])
def int4_matmul(make, m, n, k):
    module = example("int4_matmul")
    x, codes = make.normal(m, k), make.integers(16, n, k, dtype=torch.uint8)
    scales = make.normal(k // module.GROUP, n, scale=0.01)
    packed = module.pack(codes)

    def dequantized(dtype):
        return (codes.to(dtype) - 8) * scales.T.to(dtype).repeat_interleave(module.GROUP, 1)

    def int4pack():
        weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], 2)
        return lambda: torch._weight_int4pack_mm(x, weight, module.GROUP, scales_and_zeros)

    return Problem(
        lambda: module.int4_matmul(x, packed, scales),
        lambda: x.double() @ dequantized(torch.float64).T,
        {
            "torch._weight_int4pack_mm": int4pack,
            "cuBLAS on 16-bit weights": lambda: functools.partial(F.linear, x, dequantized(x.dtype)),
        },
    )


@case({"m": 2048, "n": 8192, "k": 4096}, [(261, 136, 256)])
def int4_matmul_many_rows(make, **size):
    return int4_matmul(make, **size)


@case({"rows": 4096, "classes": 128256, "masked": 0}, [(9, 37, 0), (5, 33001, 16400)])
def cross_entropy(make, rows, classes, masked):
    logits = make.normal(rows, classes + 16, scale=3)[:, :classes]
    logits[:, :masked] = -torch.inf
    targets = masked + make.integers(classes - masked, rows)
    targets[1::64] = -100

    def eager(logits):
        return with_gradients(lambda logits: F.cross_entropy(logits, targets), [logits])

    return Problem(
        lambda: example("cross_entropy").cross_entropy(logits, targets),
        lambda: eager(logits.double()),
        {"F.cross_entropy, forward and backward": lambda: functools.partial(eager, logits.contiguous())},
    )


@case({"rows": 65536, "width": 4096}, [(11, 77), (1, 1030)])
def rms_norm(make, rows, width):
    x, weight, dy = make.normal(1, rows, width), make.normal(width), make.normal(1, rows, width)

    def plain(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    def library():
        return with_gradients(lambda x, weight: F.rms_norm(x, (width,), weight, 1e-6), [x, weight], dy)

    return Problem(
        lambda: with_gradients(example("rms_norm").rms_norm, [x, weight], dy),
        lambda: with_gradients(plain, wide(x, weight), dy.double()),
        {"F.rms_norm, forward and backward": lambda: library},
    )


@case({"tokens": 65536, "table_rows": 32000, "width": 4096}, [(401, 13, 37), (7, 5, 2051)])
def embedding_backward(make, tokens, table_rows, width):
    grad, padding_index = make.normal(tokens, width), 2
    # Zipf's law, as in text: an index's frequency falls as one over its rank.
    indices = (table_rows ** torch.rand(tokens, device=make.device)).long() - 1

    def reference():
        table = grad.new_zeros((table_rows, width), dtype=torch.float64).index_add_(0, indices, grad.double())
        table[padding_index] = 0
        return table

    def library():
        return torch.ops.aten.embedding_dense_backward(grad, indices, table_rows, padding_index, False)

    return Problem(
        lambda: example("embedding_backward").embedding_backward(grad, indices, table_rows, padding_index),
        reference,
        {"embedding_dense_backward": lambda: library},
    )


@case({"rows": 16384, "width": 14336, "one_projection": False}, [(3, 1031, True), (5, 1, False)])
def gated_activation(make, rows, width, one_projection):
    halves, dout = make.normal(1, rows, 2 * width, scale=2).chunk(2, -1), make.normal(1, rows, width)
    inputs = halves if one_projection else [half.contiguous() for half in halves]

    def eager(gate, up):
        return F.silu(gate) * up

    return Problem(
        lambda: with_gradients(example("gated_activation").gated_activation, inputs, dout),
        lambda: with_gradients(eager, wide(*inputs), dout.double()),
        {"Eager PyTorch, forward and backward": lambda: lambda: with_gradients(eager, inputs, dout)},
    )
