"""A worker's launch hook. It can note launches, or gather their compilations in place of running them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import job, loader
from ..record import stacks
from ..record.serialize import describe
from ..runtime import guarded_memory
from ..runtime.compile_time import hold_stream
from ..triton_compat import launch_hook, patching
from . import race_check
from .coverage import Coverage
from .parallel_compile import Compiler

_MAX_BLOCK = 65536
_MAX_LAUNCHES = 256


@dataclass
class Noted:
    """What the hook saw inside one `noting` block."""

    dry: bool
    coverage: Coverage
    checking: bool
    launches: list[dict[str, Any]] = field(default_factory=list)
    variants: list[str] = field(default_factory=list)
    compilations: list[Compiler] = field(default_factory=list)
    # Configurations that an autotuner would try. They may fail to compile.
    alternatives: list[Compiler] = field(default_factory=list)
    is_oversized: bool = False
    # Whether the call fails once it has made very many launches.
    is_brief: bool = False
    # This gives the index of the call's tensor that a launch's argument lies in, if there is one.
    index_of: Callable[[torch.Tensor], int | None] | None = None
    # This callback sees each launch first, and may raise to prevent it.
    on_launch: Callable[[launch_hook.PendingLaunch], None] | None = None

    @property
    def compilers(self) -> list[Compiler]:
        return self.compilations + self.alternatives


_noted: Noted | None = None


@contextlib.contextmanager
def noting(dry: bool = False, coverage: Coverage | None = None, checking: bool = False) -> Iterator[Noted]:
    """Notes the launches inside the block. If `dry` is set, they are not run.

    `checking` delays work on other streams, so that the results show whether anything waits for it.
    """
    global _noted
    _noted, patching.thread_state.is_dry = Noted(dry, coverage or Coverage([]), checking), dry
    try:
        # What a dry run knows belongs to this thread, so its backward pass must run here.
        threads = torch.autograd.set_multithreading_enabled(False) if dry else contextlib.nullcontext()
        with threads, _noted.coverage.tracing():
            yield _noted
    finally:
        _noted, patching.thread_state.is_dry = None, False


_warps_factor = 1.0


@contextlib.contextmanager
def other_warps(factor: float) -> Iterator[None]:
    """Gives each launch inside the block that many times its warps, which reorders its reductions."""
    global _warps_factor
    _warps_factor = factor
    try:
        yield
    finally:
        _warps_factor = 1


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _caller_locals(kernel: str) -> dict[str, Any]:
    """Describes the tensors that the kernel's caller holds in variables or on `self`. Its numbers map to None."""
    found = stacks.variables(kernel)
    own = getattr(found.get("self"), "__dict__", {})
    found |= {
        f"self.{name}": value
        for held in (own, own.get("_parameters", {}), own.get("_buffers", {}))
        for name, value in held.items()
    }
    plain = {
        name: value
        for name, value in found.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }
    numbers = [name for name, value in found.items() if type(value) in (int, float)]
    return {name: describe(tensor) for name, tensor in plain.items() if not tensor.is_nested} | dict.fromkeys(numbers)


def _inputs(arguments: dict[str, Any]) -> dict[str, int]:
    if not (_noted and _noted.index_of):
        return {}
    indices = {name: _noted.index_of(value) for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    return {name: index for name, index in indices.items() if index is not None}


def _describe(launch: launch_hook.PendingLaunch) -> dict[str, Any]:
    kernel, path = launch.function.__name__, launch.function.__code__.co_filename
    arguments, stack = launch.arguments(), stacks.lines(kernel)
    return {
        "kernel": {"file": job.relative(path) or path, "name": kernel},
        "caller": {"file": stack[-1][0], "line": stack[-1][1]} if stack else None,
        "grid": launch.programs(),
        "is_given_warps": "num_warps" in launch.kwargs,
        "is_autotuned": launch.autotuner is not None,
        "sole_config": launch.single_config_names(),
        "options": launch.options(),
        "configs": [config for config in launch.autotune_configs() if all(map(_is_plain, config["values"].values()))],
        "scalars": {name: int(value) for name, value in arguments.items() if isinstance(value, int)},
        "tensors": {name: describe(value) for name, value in arguments.items() if isinstance(value, torch.Tensor)},
        "inputs": _inputs(arguments),
        "beside": _caller_locals(kernel) if _noted and _noted.dry and not _noted.is_brief else {},
        "constants": {
            name: value
            for name, value in (launch.module_constants() | arguments).items()
            if _is_plain(value) and not (name in arguments and isinstance(value, int))
        },
    }


def _refuse_huge_blocks(launch: launch_hook.PendingLaunch) -> None:
    """Raises if a block or an unrolled loop has grown with an oversized input, and would never compile."""
    for name, size in launch.blocks().items():
        if size > _MAX_BLOCK:
            raise OverflowError(f"`{name}` would be {size}, which is too large to compile")


def _run_between_bands(launch: launch_hook.PendingLaunch) -> Any:
    """Runs the launch with guard bands around all its tensors. The results of `cat` or `contiguous` have none yet."""
    if launch.tuning or (arena := guarded_memory.current_arena()) is None:
        return launch.run()
    plain = (value for value in (*launch.args, *launch.kwargs.values()) if type(value) in guarded_memory.PLAIN_TENSORS)
    # A GPU reads pinned memory of the host, and could not read a copy of it.
    with arena.guarded_copies([tensor for tensor in plain if tensor.is_cuda or patching.interpreting()]) as copies:
        args = tuple(copies.get(id(value), value) for value in launch.args)
        kwargs = {name: copies.get(id(value), value) for name, value in launch.kwargs.items()}
        return replace(launch, args=args, kwargs=kwargs).run()


def _is_on_side_stream() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()


def _on_launch(launch: launch_hook.PendingLaunch) -> Any:
    if loader.loading_script:
        raise loader.WorkloadReachedError
    if _warps_factor != 1:
        launch.kwargs["num_warps"] = max(1, min(32, int(launch.options().get("num_warps", 4) * _warps_factor)))
    if _noted is None:
        return _run_between_bands(launch)
    if _noted.on_launch:
        _noted.on_launch(launch)
    if _noted.is_oversized:
        _refuse_huge_blocks(launch)
    if _noted.is_brief and len(_noted.launches) >= _MAX_LAUNCHES:
        raise OverflowError(f"it would make over {_MAX_LAUNCHES} launches")
    if not launch.tuning:
        _noted.launches.append(_describe(launch))
    _noted.coverage.note_launch(launch)
    if not _noted.dry:
        if _noted.checking and _is_on_side_stream():
            hold_stream()
        with _noted.coverage.tracing(on=False), race_check.one_launch():
            return _run_between_bands(launch)
    _noted.variants.append(launch.variant())
    (_noted.alternatives if launch.tuning else _noted.compilations).append(launch.compiler())
    return None


def install() -> None:
    launch_hook.intercept_launches(_on_launch)
