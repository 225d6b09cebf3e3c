"""A script that runs kernels that Triton's interpreter gets wrong by itself, and prints their errors against PyTorch."""

import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl

from kernelhone.sandbox.worker.triton_compat import interpreter

interpreter.bridge_interpreter()

from triton.language.extra.libdevice import j0, tanh  # noqa: E402

larger = tl.maximum
TWO = tl.constexpr(2.0)


@triton.jit
def doubled(x):
    return larger(x, x) + x


@triton.jit
def elementwise(x_ptr, y_ptr, out_ptr, scale, n, CASE: tl.constexpr):
    at = tl.arange(0, 256)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    if CASE == "arithmetic":
        out = x * y + x
    elif CASE == "comparison":
        out = tl.where(x < y, -x, 0.5)
    elif CASE == "scalar_mask":
        out = tl.where((scale > 0) & (x < y), x, y)
    elif CASE == "rounding":
        out = (x.to(tl.float32) * scale.to(tl.float32)).to(tl.bfloat16)
    elif CASE == "fp8":
        out = x.to(tl.float8e4nv).to(tl.float32)
    elif CASE == "reduction":
        out = tl.sum(x) + tl.zeros_like(x)
    elif CASE == "libdevice":
        out = tanh(x.to(tl.float32))
    elif CASE == "alias":
        out = larger(x, y)
    elif CASE == "constant_first":
        out = tl.where(TWO < x, x, tl.abs(TWO * x))  # noqa: SIM300
    elif CASE == "unknown_libdevice":
        out = j0(x.to(tl.float32))
    elif CASE == "broadcast":
        out = tl.reshape(tl.load(x_ptr + tl.arange(0, 16))[:, None] + tl.reshape(y, (16, 16)), (256,))
    elif CASE == "helper_twice":
        out = doubled(doubled(x))
    elif CASE == "float_shape":
        out = tl.full(tl.block_type(tl.float32, [256.0]).shape, 0, tl.float32)
    elif CASE == "argmax":
        out = tl.zeros((256,), tl.float32) + tl.argmax(x, 0) + tl.argmin(x.to(tl.float32) * 0 / 0, 0) // 256
    elif CASE == "loop":
        out = tl.zeros((256,), tl.float32)
        for _ in range(n):
            out += x
    else:
        out = tl.reshape(tl.dot(tl.reshape(x, (16, 16)), tl.reshape(y, (16, 16))), (256,))
    tl.store(out_ptr + at, out)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def tuned(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at))


torch.manual_seed(0)
x, y = torch.randn(2, 256).bfloat16()
EXPECTED = {
    "arithmetic": x * y + x,
    "comparison": torch.where(x < y, -x, 0.5),
    "scalar_mask": torch.minimum(x, y),
    "rounding": (x.float() * 1.37).bfloat16(),
    "fp8": x.to(torch.float8_e4m3fn),
    "reduction": x.sum().expand(256),
    "libdevice": x.float().tanh(),
    "alias": torch.maximum(x, y),
    "constant_first": torch.where(x > 2, x, (2 * x).abs()),
    "unknown_libdevice": x,
    "broadcast": (x[:16, None] + y.view(16, 16)).flatten(),
    "helper_twice": 4 * x,
    "float_shape": x,
    "argmax": x.argmax().expand(256),
    "loop": x.float() * 3,
    "dot": (x.float().view(16, 16) @ y.float().view(16, 16)).flatten(),
    "autotune": x,
}
results = {}
for case, expected in EXPECTED.items():
    out = torch.empty(256)
    try:
        if case == "autotune":
            tuned[lambda meta: (256 // meta["BLOCK"],)](x, out)
        else:
            elementwise[(1,)](x, y, out, 1.37, 3, case)
        results[case] = float((out - expected.float()).abs().max())
    except Exception as error:
        results[case] = str(error)
print(json.dumps(results))
