"""Runs the worked examples, and prints its findings as JSON. Triton picks its mode on import, hence a process for this."""

import json
import sys

import torch
from triton.runtime.jit import JITFunction

from benchmarks.examples.cases import CASES, Tensors, as_tuple
from kernelhone.sandbox.worker.triton_compat import compiler, interpreter
from kernelhone.sandbox.worker.triton_compat.offline_target import OFFLINE_DEVICE


def error(result, expected):
    """The worst element's error, relative to the reference's magnitude there plus its RMS."""
    assert result.shape == expected.shape
    return ((result.double() - expected).abs() / (expected.abs() + expected.square().mean().sqrt())).max().item()


def errors(case, device):
    """The error of each result at each small size, or None on a GPU that the examples are not written for."""
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        return None
    # Fills new tensors with NaN, which shows an element that no program stored.
    torch.use_deterministic_algorithms(True, warn_only=True)
    found = []
    for size in case.small:
        torch.manual_seed(0)
        problem = case.build(Tensors(device, torch.float16), **size)
        found += [error(*pair) for pair in zip(as_tuple(problem.example()), as_tuple(problem.reference()), strict=True)]
    return found


def resources(case):
    """What each kernel needs at the benchmark's size, compiled for sm_90 and not launched."""
    run, builds = JITFunction.run, {}

    def only_compile(kernel, *args, warmup, **kwargs):
        builds[kernel.__name__] = run(kernel, *args, warmup=True, **kwargs)

    compiler.go_offline()
    JITFunction.run = only_compile
    try:
        case.build(Tensors("meta", torch.bfloat16), **case.real).example()
    finally:
        JITFunction.run = run
    return {name: described(build) for name, build in builds.items()}


def described(build):
    found = compiler.describe_compiled(build, OFFLINE_DEVICE.shared_memory_per_block_optin, sass=True)
    matmuls, waits = found["sass"].count("HGMMA"), found["sass"].count("WARPGROUP.DEPBAR")
    return {key: found[key] for key in ("registers", "spill_bytes", "shared_bytes")} | {
        "serializes_wgmma": 0 < matmuls <= waits
    }


if __name__ == "__main__":
    mode, *names = sys.argv[1:]
    if mode == "cpu":
        interpreter.bridge_interpreter()
    found = {}
    for name in names or CASES:
        try:
            found[name] = resources(CASES[name]) if mode == "sm_90" else errors(CASES[name], mode)
        except Exception as failure:
            found[name] = f"{failure!r} from {failure.__cause__!r}"
    print(json.dumps(found))
