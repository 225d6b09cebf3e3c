"""Sends the launches of a kernel that was compiled beforehand, as in `kernel.warmup(...)[grid](...)`, to the hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from .patching import wrap

# It takes a kernel, its arguments, its launch options, its grid, and a function like `JITFunction.run`.
Dispatch = Callable[[Any, tuple[Any, ...], dict[str, Any], Any, Callable[..., Any]], Any]
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


@dataclass
class Interpreted:
    """What `warmup` gives under the interpreter, which compiles nothing."""

    kernel: Any
    kwargs: dict[str, Any]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        options = {name: value for name, value in self.kwargs.items() if name in _OPTIONS}
        return lambda *args, stream=None: self.kernel[grid](*args, **options)


def intercept(dispatch: Dispatch, compile_and_run: Callable[..., Any]) -> None:
    @wrap(CompiledKernel, "__getitem__")
    def _(launcher_of: Callable[..., Any], compiled: Any, grid: Any) -> Callable[..., Any]:
        if not isinstance(kernel := getattr(compiled.src, "fn", None), JITFunction):
            return launcher_of(compiled, grid)  # type: ignore[no-any-return]
        options = {name: value for name in _OPTIONS if (value := getattr(compiled.metadata, name, None))}

        def run(stream: Any, _: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            # Compiling anew would hide a binary that does not suit the arguments.
            if warmup or kwargs != options:
                return compile_and_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            launcher_of(compiled, grid)(*args, stream=stream)
            return compiled

        return lambda *args, stream=None: dispatch(kernel, args, dict(options), grid, functools.partial(run, stream))
