"""Sends the launches of a kernel that was compiled beforehand, as in `kernel.warmup(...)[grid](...)`, to the hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from .patching import interpreting, wrap

# It takes a kernel, its arguments, its launch options, its grid, and a function like `JITFunction.run`.
Dispatch = Callable[[Any, tuple[Any, ...], dict[str, Any], Any, Callable[..., Any]], Any]
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _options_among(given: dict[str, Any], kernel: Any) -> dict[str, Any]:
    """An option that is also a parameter of the kernel is left out, as the launch passes it by position."""
    return {name: given[name] for name in _OPTIONS if given.get(name) and name not in kernel.arg_names}


@dataclass
class Deferred:
    """Stands for a binary where compiling would be wasted or slow: under the interpreter, and in a dry run.

    The repository may keep it, so it compiles as it was asked to once something needs the binary.
    """

    _launcher: Callable[[Callable[[], Any], Any], Callable[..., Any]]
    _compile: Callable[[], Any]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return self._launcher(self._compile, grid)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile(), name)


class Launches:
    """`compile_and_run` is Triton's own `run`."""

    def __init__(self, dispatch: Dispatch, compile_and_run: Callable[..., Any]) -> None:
        self._dispatch, self._compile_and_run = dispatch, compile_and_run
        self._launcher_of = CompiledKernel.__getitem__

        @wrap(CompiledKernel, "__getitem__")
        def _(launcher_of: Callable[..., Any], compiled: Any, grid: Any) -> Any:
            if not isinstance(kernel := getattr(compiled.src, "fn", None), JITFunction):
                return launcher_of(compiled, grid)
            options = _options_among(compiled.metadata._asdict(), kernel)
            return self._launcher(kernel, options, lambda: compiled, grid)

    def deferred(self, kernel: Any, kwargs: dict[str, Any], compile_it: Callable[[], Any]) -> Deferred:
        launcher = functools.partial(self._launcher, kernel, _options_among(kwargs, kernel))
        return Deferred(launcher, functools.cache(compile_it))

    def _launcher(
        self, kernel: Any, options: dict[str, Any], binary: Callable[[], Any], grid: Any
    ) -> Callable[..., Any]:
        def run(stream: Any, _: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if warmup or kwargs != options or interpreting():
                return self._compile_and_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            # Compiling anew would hide a binary that does not suit the arguments.
            self._launcher_of(binary(), grid)(*args, stream=stream)
            return binary()

        def launch(*args: Any, stream: Any = None) -> None:
            self._dispatch(kernel, args, dict(options), grid, functools.partial(run, stream))

        return launch
