"""Hooks each kernel launch, below `autotune` and `heuristics`, and each compilation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface, TensorWrapper

from . import precompiled
from .patching import interpreter_module, interpreting, thread_state, wrap

# The code of the function that `kernel[grid]` returns.
LAUNCH_CODE = [constant for constant in KernelInterface.__getitem__.__code__.co_consts if inspect.iscode(constant)]


@dataclass
class PendingLaunch:
    """One launch, below `autotune` and `heuristics`."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    _run: Callable[..., Any]

    @property
    def function(self) -> Any:
        return self.kernel.fn

    @property
    def tuning(self) -> bool:
        """Whether an autotuner is trying a configuration, so that the workload did not ask for this launch."""
        return is_tuning()

    @property
    def is_first_choice(self) -> bool:
        """Whether this is a new launch, and not the last one again under its autotuner's next configuration."""
        return not getattr(thread_state, "is_later_choice", False)

    @property
    def autotuner(self) -> Any:
        """The autotuner that makes this launch, if any. It is known only inside `autotuning`."""
        tuner, _ = getattr(thread_state, "steered", (None, []))
        return tuner if tuner and tuner.base_fn is self.function else None

    def single_config_names(self) -> list[str]:
        """The names that the autotuner sets, if it has a single configuration that a launch could pass directly."""
        configs = thread_state.steered[1] if type(self.autotuner) is Autotuner else []
        return list(configs[0].all_kwargs()) if len(configs) == 1 and not configs[0].pre_hook else []

    def options(self) -> dict[str, int]:
        """The launch options that the caller, a heuristic or an autotuner has set."""
        return {name: self.kwargs[name] for name in ("num_warps", "num_stages") if type(self.kwargs.get(name)) is int}

    def autotune_configs(self) -> list[dict[str, Any]]:
        """Each configuration of the autotuner that makes this launch, as a `protocol.AutotuneConfig`."""
        return [
            {
                "values": {name: unwrapped(value) for name, value in config.kwargs.items()},
                "options": {name: getattr(config, name) for name in ("num_warps", "num_stages")},
                "pre_hook": getattr(config.pre_hook, "__name__", "<unnamed>") if config.pre_hook else "",
            }
            for config in (thread_state.steered[1] if self.autotuner else [])
        ]

    def run(self) -> Any:
        return self._run(self.kernel, *self.args, grid=self.grid, warmup=False, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        parameters, defaults = _parameters(self.function)
        given = defaults | dict(zip(parameters, self.args, strict=False)) | self.kwargs
        return {name: unwrapped(given[name]) for name in parameters if name in given}

    def blocks(self) -> dict[str, int]:
        """The arguments that size a tile or an unrolled loop, and so the compiled code."""
        sized = " ".join(re.findall(r"(?:static_range|arange)\((.*?)\)", inspect.getsource(self.function)))
        names = set(re.findall(r"\w+", sized))
        return {name: value for name, value in self.arguments().items() if name in names and isinstance(value, int)}

    def module_constants(self) -> dict[str, Any]:
        module, names = self.function.__globals__, self.function.__code__.co_names
        return {name: module[name].value for name in names if isinstance(module.get(name), tl.constexpr)}

    def programs(self) -> tuple[int, ...]:
        return tuple(int(size) for size in (self.grid(self.arguments()) if callable(self.grid) else self.grid))

    def variant(self) -> str:
        """The kernel's name and its constexpr arguments. Launches that differ in these are compiled separately."""
        fixed = {parameter.name for parameter in self.kernel.params if parameter.is_constexpr}
        return f"{self.function.__name__} {[value for name, value in self.arguments().items() if name in fixed]}"

    def compiler(self) -> Callable[[], Any]:
        """A function that compiles this launch on any thread, and keeps none of its tensors alive."""
        # An error part of the way through this would leave the kernel with a key that ignores its source.
        assert self.kernel.cache_key
        args = [_stand_in(value) for value in self.args]
        kwargs = {name: _stand_in(value) for name, value in self.kwargs.items()}
        return functools.partial(self._run, self.kernel, *args, grid=(1,), warmup=True, **kwargs)


@functools.lru_cache(maxsize=256)
def _parameters(function: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of a kernel's parameters, and their defaults."""
    found = inspect.signature(function).parameters
    return list(found), {name: entry.default for name, entry in found.items() if entry.default is not entry.empty}


def unwrapped(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return value.value
    return value.base if isinstance(value, TensorWrapper) else value


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    address, size = 0 if storage.device.type == "meta" else value.data_ptr(), storage.nbytes()
    return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address, ptr_range=lambda: size)


def intercept_launches(around: Callable[[PendingLaunch], Any], note_kept: Callable[[Any], None] | None = None) -> None:
    """Hands every launch to `around`, which calls `PendingLaunch.run` if it wants the launch to happen.

    A repository keeps binaries to save the host's time, and `around` would spend that again. If `note_kept` is given,
    it gets the kernel's function in place of each such launch.
    """
    owner = interpreter_module().InterpretedFunction if interpreting() else JITFunction
    run = owner.run

    def dispatch(*fields: Any) -> Any:
        return (getattr(thread_state, "diversion", None) or around)(PendingLaunch(*fields))

    kept_binaries = precompiled.Launches(dispatch, run, note_kept)

    def intercepted(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launched = None if warmup else dispatch(kernel, args, kwargs, grid, run)
        if interpreting():
            return kept_binaries.deferred(kernel, kwargs, lambda: None) if warmup else launched
        # The repository may keep what a launch returns, and launch that next time.
        if getattr(thread_state, "is_dry", False):
            return kept_binaries.deferred(kernel, kwargs, PendingLaunch(kernel, args, kwargs, grid, run).compiler())
        return run(kernel, *args, grid=grid, warmup=True, **kwargs) if warmup else launched

    owner.run = intercepted
    hide_from_dynamo(intercepted)
    hide_from_dynamo(dispatch)

    @wrap(Autotuner, "_bench")
    def _(bench: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread_state.tuning = True
        try:
            return bench(*args, **kwargs)
        finally:
            thread_state.tuning = False


@contextlib.contextmanager
def diverted(instead: Callable[[PendingLaunch], Any]) -> Iterator[None]:
    """Hands this thread's launches inside the block to `instead`, and not to the hook."""
    thread_state.diversion = instead
    try:
        yield
    finally:
        thread_state.diversion = None


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps torch.compile from compiling our hook after a graph break, as if it were the user's code."""
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_tuning() -> bool:
    return getattr(thread_state, "tuning", False)


Pause = Callable[[], contextlib.AbstractContextManager[None]]


def _inside(pause: Pause, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with pause():
        return original(*args, **kwargs)


def around_compiler_and_autotuner(pause: Pause) -> None:
    """Runs compilation, module loading and autotuning inside `pause()`."""
    paused = functools.partial(_inside, pause)
    wrap(JITFunction, "create_binder")(paused)
    wrap(JITFunction, "_do_compile")(paused)
    wrap(CompiledKernel, "_init_handles")(lambda load, kernel: None if kernel.module else paused(load, kernel))
    wrap(Autotuner, "_bench")(paused)


def is_kernel(value: object) -> bool:
    return isinstance(value, KernelInterface)


def innermost(kernel: Any) -> Any:
    """The kernel below its `autotune` and `heuristics`."""
    while is_kernel(kernel.fn):
        kernel = kernel.fn
    return kernel


def python_function(kernel: Any) -> Any:
    return innermost(kernel).fn
