"""Measures a call's time on the GPU, and the GPU's peak bandwidth and arithmetic rates."""

from __future__ import annotations

import ctypes
import functools
import itertools
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

from ..record import cupti
from ..runtime import side_effects
from ..triton_compat import offline_target

_CYCLES_PER_US = 2000
_LONG_CALL_US = 10_000
# What torch's properties leave out, with its number in the CUDA driver's `CUdevice_attribute`.
_DRIVER_ATTRIBUTES = {"programs_per_sm": 106, "reserved_shared_bytes": 111}


def properties(has_gpu: bool) -> Any:
    return torch.cuda.get_device_properties(torch.cuda.current_device()) if has_gpu else offline_target.OFFLINE_DEVICE


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.ones(properties(True).L2_cache_size // 2, dtype=torch.int32, device="cuda")


def clear_l2() -> None:
    # Reading leaves clean lines; a write would charge the next call for evicting them.
    _cache_filler().max()


def time_calls(prepare: Callable[[], Callable[[], Any]], calls: int, lead_us: float) -> dict[str, list[float]]:
    """Times the calls. Each starts on a cold L2, behind a spin of `lead_us` that lets the host queue its launches."""
    events, host_us = [], []
    for _ in range(calls):
        invoke = prepare()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        clear_l2()
        torch.cuda._sleep(int(lead_us * _CYCLES_PER_US))
        start.record()
        began = time.perf_counter()
        invoke()
        host_us.append((time.perf_counter() - began) * 1e6)
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return {"device_us": [start.elapsed_time(end) * 1e3 for start, end in events], "host_us": host_us}


def first_times(prepare: Callable[[], Callable[[], Any]]) -> dict[str, list[float]]:
    """The times of a few calls, or of one if it is long."""
    first = time_calls(prepare, 1, 0)
    more = time_calls(prepare, 0 if first["device_us"][0] > _LONG_CALL_US else 2, 0)
    return {name: times + more[name] for name, times in first.items()}


def cost(prepare: Callable[[], Callable[[], Any]]) -> dict[str, Any]:
    """One call's time in each kernel, whoever launches it, and on the host. Disturbances only ever add time."""
    runs = []
    for _ in range(2):
        invoke = prepare()
        clear_l2()
        runs.append(cupti.kernel_times(invoke))
    return {
        "kernels_us": min(runs, key=lambda times: sum(times.values())),
        "host_us": min(time_calls(prepare, 2, 0)["host_us"]),
    }


def operation_times(prepare: Callable[[], Callable[[], Any]]) -> list[dict[str, Any]]:
    prepare()()
    invoke = prepare()
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, record_shapes=True) as profiler:
        invoke()
    rows = [row for row in profiler.key_averages(group_by_input_shape=True) if row.key.startswith("aten::")]
    return [
        {
            "name": row.key.removeprefix("aten::"),
            "shapes": [shape for shape in row.input_shapes if shape and all(type(size) is int for size in shape)],
            "count": row.count,
            "time_us": row.self_device_time_total,
        }
        for row in sorted(rows, key=lambda row: -row.self_device_time_total)
        if row.self_device_time_total
    ]


def peak_bytes(invoke: Callable[[], Any], has_gpu: bool) -> int:
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        invoke()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        invoke()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def stolen_share() -> float:
    """The share of the GPU's time that other processes take.

    Processes take turns on a GPU, a millisecond or more at a time. That shows as gaps in a series of short spins.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(200)]
    # Each kernel and event is made once beforehand, and the host gets a lead, so that it causes no gap itself.
    for lead_us in (0, 10_000):
        torch.cuda._sleep(lead_us * _CYCLES_PER_US)
        for event in events:
            torch.cuda._sleep(200 * _CYCLES_PER_US)
            event.record()
        torch.cuda.synchronize()
    steps_ms = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return max(0.0, 1 - statistics.median(steps_ms) / statistics.fmean(steps_ms))


def _rate(work: float, call: Callable[[], Any]) -> float:
    call()
    return work / statistics.median(time_calls(lambda: call, 7, 100)["device_us"]) * 1e6


def _int8_rate(half: torch.Tensor) -> float | None:
    square = half.to(torch.int8)
    try:
        # cuBLAS's fast kernels want the second operand in column-major order.
        return _rate(2 * len(square) ** 3, lambda: torch._int_mm(square, square.T))
    except RuntimeError:
        return None


def _ceilings(memory_bytes: int) -> dict[str, float | None]:
    source = torch.randn(min(1 << 28, memory_bytes // 64), dtype=torch.float32, device="cuda")
    target, side = torch.empty_like(source), 4096
    single = source[: side * side].view(side, side)
    half = single.half()
    torch.set_float32_matmul_precision("highest")
    side_effects.accept_flags()
    return {
        "copy_bytes_per_s": _rate(2 * source.nbytes, lambda: target.copy_(source)),
        "matrix_flops_per_s": _rate(2 * side**3, lambda: half @ half),
        "vector_flops_per_s": _rate(2 * side**3, lambda: single @ single),
        "int8_flops_per_s": _int8_rate(half),
    }


def _nvidia_limits(device: Any) -> dict[str, int]:
    driver, handle, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), torch.cuda.current_device())
    found = {"generation": device.major, "minor": device.minor}
    for name, attribute in _DRIVER_ATTRIBUTES.items():
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle) == 0:
            found[name] = value.value
    return found


def describe_device(has_gpu: bool) -> dict[str, Any]:
    device = properties(has_gpu)
    return {
        "name": device.name,
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
        "triton_version": triton.__version__,
        "sm_count": device.multi_processor_count,
        "warp_size": device.warp_size,
        "threads_per_sm": device.max_threads_per_multi_processor,
        "registers_per_sm": device.regs_per_multiprocessor,
        "shared_bytes_per_sm": device.shared_memory_per_multiprocessor,
        "l2_bytes": device.L2_cache_size,
        "memory_bytes": device.total_memory,
        "ceilings": _ceilings(device.total_memory) if has_gpu else None,
        **(_nvidia_limits(device) if has_gpu and not torch.version.hip else {}),
    }
