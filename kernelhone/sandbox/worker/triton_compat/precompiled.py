"""Sends the launches of a kernel that was compiled beforehand, as in `kernel.warmup(...)[grid](...)`, to the hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from .patching import interpreting, thread_state

# It takes a kernel, its arguments, its launch options, its grid, and a function like `JITFunction.run`.
Dispatch = Callable[[Any, tuple[Any, ...], dict[str, Any], Any, Callable[..., Any]], Any]
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _options_among(given: dict[str, Any], kernel: Any) -> dict[str, Any]:
    """An option that is also a parameter of the kernel is left out, as the launch passes it by position."""
    return {name: given[name] for name in _OPTIONS if given.get(name) and name not in kernel.arg_names}


class UnchosenBinaryError(RuntimeError):
    """The repository launches a binary that its autotuner compiled in a dry run, and so never chose."""


@dataclass
class Deferred:
    """Stands for a binary where compiling would be wasted or slow: under the interpreter, and in a dry run.

    The repository may keep it, so it compiles as it was asked to once something needs the binary.
    """

    _launcher: Callable[[Callable[[], Any], Any], Callable[..., Any]]
    _compile: Callable[[], Any]
    # The kernel's name, if this is only the last of its autotuner's configurations.
    unchosen_kernel: str = ""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if self.unchosen_kernel and not getattr(thread_state, "is_dry", False):
            raise UnchosenBinaryError(
                f"the repository keeps the binary of the autotuned `{self.unchosen_kernel}`, so a replay would not run "
                "the workload's configuration; launch it through its autotuner while it is optimized"
            )
        return self._launcher(self._compile, grid)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile(), name)


class Launches:
    """`compile_and_run` is Triton's own `run`.

    If `note` is given, it is only told the kernel's function at each launch, which costs the host almost nothing.
    """

    def __init__(
        self, dispatch: Dispatch, compile_and_run: Callable[..., Any], note: Callable[[Any], None] | None = None
    ) -> None:
        self._dispatch, self._compile_and_run = dispatch, compile_and_run
        self._launcher_of = launcher_of = CompiledKernel.__getitem__

        def hooked(compiled: Any, grid: Any) -> Any:
            if not isinstance(kernel := getattr(compiled.src, "fn", None), JITFunction):
                return launcher_of(compiled, grid)
            if not note:
                options = _options_among(compiled.metadata._asdict(), kernel)
                return self._launcher(kernel, options, lambda: compiled, grid)
            launch = launcher_of(compiled, grid)

            def noted_launch(*args: Any, stream: Any = None) -> None:
                note(kernel.fn)
                launch(*args, stream=stream)

            return noted_launch

        CompiledKernel.__getitem__ = hooked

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
