"""Reads compiled kernels, and lets Triton compile without a GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import subprocess
import tempfile
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, mangle_type

from .offline_target import OFFLINE_DEVICE

COMPILE_ERRORS = (CompilationError, OutOfResources, PTXASError)
OFFLINE_TARGET = GPUTarget(OFFLINE_DEVICE.backend, OFFLINE_DEVICE.architecture, OFFLINE_DEVICE.warp_size)


def device_name(compiled: Any) -> str | None:
    return getattr(compiled, "name", None)


def describe_compiled(compiled: Any, shared_limit_bytes: int, sass: bool) -> dict[str, Any]:
    metadata = compiled.metadata
    if metadata.shared > shared_limit_bytes:
        raise OutOfResources(metadata.shared, shared_limit_bytes, "shared memory")
    registers, spill_bytes = _resources(compiled)
    return {
        "registers": registers,
        "spill_bytes": spill_bytes,
        "shared_bytes": metadata.shared,
        "num_warps": metadata.num_warps,
        "num_stages": metadata.num_stages,
        "ttir": compiled.asm["ttir"],
        "assembly": compiled.asm.get("ptx") or compiled.asm.get("amdgcn", ""),
        "ttgir": compiled.asm.get("ttgir", ""),
        "sass": _dump(compiled.asm["cubin"], "--dump-sass") if sass and "cubin" in compiled.asm else "",
    }


@functools.lru_cache(maxsize=64)
def _dump(cubin: bytes, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, capture_output=True, text=True).stdout


def _resources(compiled: Any) -> tuple[int | None, int | None]:
    if not isinstance(triton.runtime.driver.active, OfflineDriver):
        compiled._init_handles()
        return compiled.n_regs, 4 * compiled.n_spills
    if "amdgcn" in compiled.asm:
        found = (
            re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])
            for name in ("vgpr_count", "private_segment_fixed_size")
        )
        registers, scratch_bytes = (int(match[1]) if match else None for match in found)
        return registers, scratch_bytes
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _dump(compiled.asm["cubin"], "--dump-resource-usage"))
    return (int(usage[1]), int(usage[2])) if usage else (None, None)


def import_argument_types() -> None:
    """Triton imports Gluon when it first looks at an argument. A parent that does so spares each of its forks."""
    mangle_type(0)


def warm_up_compiler() -> None:
    """Does Triton's one-time work, such as hashing its own files, before threads or forks race to do it."""
    importlib.import_module("triton.runtime.cache").triton_key()
    import_argument_types()


def missing_builds(compilers: list[Callable[[], Any]], unhooked: bool = False) -> dict[Hashable, Callable[[], Any]]:
    """A build function for each kernel that the compilers need and this process lacks.

    A build asks the driver for nothing but its target, so it can run in a fork. An `unhooked` one is Triton's own.
    """
    build, found = JITFunction._do_compile, dict[Hashable, Callable[[], Any]]()

    def note(kernel: Any, key: Any, *args: Any, **kwargs: Any) -> None:
        found[kernel.cache_key, str(key)] = functools.partial(
            inspect.unwrap(build) if unhooked else build, kernel, key, *args, **kwargs
        )

    JITFunction._do_compile = note
    try:
        for compiler in compilers:
            with contextlib.suppress(Exception):
                compiler()
    finally:
        JITFunction._do_compile = build
    return found


def launcher_builds(kernels: list[Any]) -> list[Callable[[], Any]]:
    """A function for each distinct signature that builds its launcher, for which Triton may run a C compiler."""
    if not (launcher := getattr(triton.runtime.driver.active, "launcher_cls", None)):
        return []
    distinct = {str(list(kernel.src.signature.values())): kernel for kernel in kernels}
    return [functools.partial(launcher, kernel.src, kernel.metadata) for kernel in distinct.values()]


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()


def fix_target(target: Any) -> None:
    triton.runtime.driver.active.get_current_target = lambda: target


class OfflineDriver:
    """Answers what the compiler, the autotuner and scripts ask of a GPU's driver."""

    utils = SimpleNamespace(
        get_device_properties=lambda _: {
            "max_shared_mem": OFFLINE_DEVICE.shared_memory_per_block_optin,
            "multiprocessor_count": OFFLINE_DEVICE.multi_processor_count,
            "max_num_regs": OFFLINE_DEVICE.regs_per_multiprocessor,
            "warpSize": OFFLINE_DEVICE.warp_size,
        }
    )

    def get_current_target(self) -> Any:
        return OFFLINE_TARGET

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Any]:
        def tie(launch: Callable[[], None], quantiles: Any) -> list[float]:
            # The launch runs, as on a GPU, so that a repeated in-place update shows. All tie, so the first is chosen.
            launch()
            return [1.0] * len(quantiles)

        return tie


def offending_line(error: BaseException) -> str:
    """The line of a kernel that a compilation error points at."""
    lines, number = (getattr(error, "src", None) or "").splitlines(), getattr(getattr(error, "node", None), "lineno", 0)
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


def go_offline() -> None:
    triton.runtime.driver.set_active(OfflineDriver())
