from types import SimpleNamespace

import pytest
import triton
from triton.compiler.compiler import CompiledKernel

from kernelhone.sandbox.worker.triton_compat import precompiled


@pytest.mark.parametrize(
    ("warps", "expected"),
    [(2, ["compiled", ("binary", (4, 1, 1), 7), ("binary", (4, 1, 1), 7)]), (8, [("anew", 8, 7), ("anew", 8, 7)])],
)
def test_kept_binary_is_compiled_once_and_launched_itself_unless_the_hook_changes_its_options(
    monkeypatch, warps, expected
):
    events = []
    monkeypatch.setattr(
        CompiledKernel, "__getitem__", lambda binary, grid: lambda value, stream: events.append((binary, grid, value))
    )

    def dispatch(kernel, args, options, grid, run):
        run(kernel, *args, grid=grid, warmup=False, **options | {"num_warps": warps})

    def compile_and_run(kernel, value, grid, warmup, num_warps):
        events.append(("anew", num_warps, value))

    launches = precompiled.Launches(dispatch, compile_and_run)
    kernel = SimpleNamespace(arg_names=["value", "BLOCK", "num_stages"])
    kept = launches.deferred(
        kernel, {"BLOCK": 64, "num_warps": 2, "num_stages": 4}, lambda: events.append("compiled") or "binary"
    )
    assert not events
    for _ in range(2):
        kept[4, 1, 1](7)
    assert events == expected


def test_kept_binary_of_a_timed_run_is_only_noted_at_each_launch(monkeypatch):
    def kernel(value):
        pass

    events = []
    monkeypatch.setattr(CompiledKernel, "__getitem__", lambda _, grid: lambda value, stream: events.append(value))
    precompiled.Launches(dispatch=None, compile_and_run=None, note=events.append)
    launch = CompiledKernel.__getitem__(SimpleNamespace(src=SimpleNamespace(fn=triton.JITFunction(kernel))), (4, 1, 1))
    launch(7)
    launch(8)
    assert events == [kernel, 7, kernel, 8]
