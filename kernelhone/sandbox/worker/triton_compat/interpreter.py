"""Bridges the gaps of Triton's interpreter, and watches its memory accesses."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from . import interpreter_caches, interpreter_math
from .compiler import OFFLINE_TARGET, go_offline, import_argument_types
from .launch_hook import PendingLaunch
from .patching import interpreter_module, wrap


def bridge_interpreter() -> None:
    interpreter = interpreter_module()
    go_offline()
    _bridge_scalars(interpreter)
    _bridge_narrow_floats(interpreter)
    _bridge_libdevice(interpreter)
    _bridge_aliases(interpreter)
    _bridge_argmax(interpreter)
    interpreter_caches.install(interpreter)
    import_argument_types()
    # The interpreter repeats each integer operation in 64 bits, for an assertion that only `debug` ever makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    for name in ("do_bench", "do_bench_cudagraph"):
        setattr(triton.testing, name, _bench_once)


def _bridge_aliases(interpreter: Any) -> None:
    """Patches aliases such as a file's `exp = tl.exp`. The interpreter patches only Triton's own modules."""

    class Globals:
        pass

    @wrap(interpreter, "_patch_lang")
    def _(patch: Callable[..., Any], function: Any) -> Any:
        scope = patch(function)
        if not function.__module__.startswith("triton."):
            file = Globals()
            file.__dict__ = function.__globals__
            for name, value in list(function.__globals__.items()):
                if inspect.isfunction(value) and triton.language.core.is_builtin(value):
                    interpreter._patch_attr(file, name, value, interpreter.interpreter_builder, scope)
        return scope


def _bridge_argmax(interpreter: Any) -> None:
    """Gives an index for a row of NaNs, as a GPU does. NumPy raises there."""
    numpy = interpreter.np
    replacements = {numpy.nanargmax: (numpy.argmax, -numpy.inf), numpy.nanargmin: (numpy.argmin, numpy.inf)}

    @wrap(interpreter.ReduceOps, "min_max")
    def _(reduce: Callable[..., Any], self: Any, source: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        def index(data: Any, **axes: Any) -> Any:
            choose, worst = replacements[idx_reduce_op]
            return choose(numpy.where(numpy.isnan(data), worst, data) if data.dtype.kind == "f" else data, **axes)

        return reduce(self, source, val_reduce_op, index if idx_reduce_op in replacements else idx_reduce_op)


def watch_accesses(note: Callable[[str, tuple[int, ...], Any, Any], None]) -> None:
    """Tells `note` of each load, store and integer atomic: its program, its addresses, and the bits that it stores."""
    builder, numpy = interpreter_module().InterpreterBuilder, interpreter_module().np

    def active(elements: Any, mask: Any) -> Any:
        # Block pointers hand over a bare array.
        mask = mask if hasattr(mask, "astype") else mask.data
        data = elements.data if elements.data.shape == mask.shape else numpy.broadcast_to(elements.data, mask.shape)
        return data[mask.astype(bool)]

    @wrap(builder, "create_masked_load")
    def _(load: Callable[..., Any], self: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        note("load", self.grid_idx, active(pointers, mask).astype("int64"), None)
        return load(self, pointers, mask, *args, **kwargs)

    @wrap(builder, "create_masked_store")
    def _(
        store: Callable[..., Any], self: Any, pointers: Any, values: Any, mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        bits = active(values, mask)
        bits = bits.view(f"int{8 * bits.itemsize}").astype("int64")
        note("store", self.grid_idx, active(pointers, mask).astype("int64"), bits)
        return store(self, pointers, values, mask, *args, **kwargs)

    def atomic(operate: Callable[..., Any], self: Any, *args: Any) -> Any:
        result = operate(self, *args)
        if result.data.dtype.kind in "iu":
            note("lock", self.grid_idx, None, None)
        return result

    for name in ("create_atomic_cas", "create_atomic_rmw"):
        wrap(builder, name)(atomic)


def imitate_tensor_cores() -> None:
    """Makes `tl.dot` act as on tensor cores, which have a minimum size and in TF32 drop an operand's last 13 bits."""
    interpreter = interpreter_module()
    if OFFLINE_TARGET.backend != "cuda":
        return
    min_dot_size = importlib.import_module("triton.backends.nvidia.compiler").min_dot_size(OFFLINE_TARGET)
    interpreter.interpreter_builder.codegen_fns["min_dot_size"] = min_dot_size

    @wrap(interpreter.InterpreterBuilder, "create_dot")
    def _(dot: Callable[..., Any], self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if precision == interpreter._ir.INPUT_PRECISION.TF32 and a.dtype.scalar == b.dtype.scalar == tl.float32:
            truncated = (
                (operand.data.astype("float32").view("uint32") & 0xFFFFE000).view("float32") for operand in (a, b)
            )
            a, b = (interpreter.TensorHandle(data, tl.float32) for data in truncated)
        return dot(self, a, b, total, precision, *rest)


def _bench_once(fn: Callable[[], Any], *args: Any, quantiles: Any = None, **kwargs: Any) -> Any:
    start = time.perf_counter()
    fn()
    time_ms = (time.perf_counter() - start) * 1e3
    if quantiles and len(quantiles) > 1:
        return [time_ms] * len(quantiles)
    return [time_ms] if kwargs.get("return_mode") == "all" else time_ms


def _bridge_scalars(interpreter: Any) -> None:
    @wrap(interpreter, "_patch_lang_tensor")
    def _(patch: Callable[..., None], tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        # numpy 2.4 refuses int() of an array of one element, which is what a loop bound is.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @wrap(interpreter, "_implicit_cvt")
    def _(convert: Callable[..., Any], value: Any) -> Any:
        # A compiled kernel sees these as tensors, and may call `.to` on them.
        if isinstance(value, bool):
            return tl.tensor(interpreter.interpreter_builder.get_int1(value), tl.int1)
        if isinstance(value, float):
            return tl.tensor(interpreter.interpreter_builder.get_fp32(value), tl.float32)
        return convert(value)

    def unwrap_tensor(operate: Callable[..., Any], constant: Any, other: Any) -> Any:
        # `CONSTANT * x` would be a constexpr that holds a tensor, which later operations refuse.
        result = operate(constant, other)
        return result.value if isinstance(getattr(result, "value", None), tl.tensor) else result

    operators = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
    for name in operators.split():
        wrap(tl.constexpr, f"__{name}__")(unwrap_tensor)

    @wrap(interpreter.InterpreterBuilder, "create_splat")
    def _(splat: Callable[..., Any], self: Any, target: Any, value: Any) -> Any:
        # A comparison's result is labelled with its operands' type, and would be spread as numbers of that type.
        return splat(self, target, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    @wrap(interpreter.InterpretedFunction, "run")
    def _(run: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # The interpreter would hand a grid function its own tensors in place of the launch's arguments.
        programs = grid if warmup else PendingLaunch(kernel, args, kwargs, grid, run).programs()
        with interpreter.np.errstate(all="ignore"):
            return run(kernel, *args, grid=programs, warmup=warmup, **kwargs)


def _bridge_narrow_floats(interpreter: Any) -> None:
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_narrow(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar.name in interpreter_math.NARROW

    def widen(value: Any) -> Any:
        return (
            handle(interpreter_math.decode(value.data, value.dtype.scalar.name), tl.float32)
            if is_narrow(value)
            else value
        )

    def to_narrow(value: Any, dtype: Any, toward_zero: bool = False) -> Any:
        return handle(interpreter_math.encode(value.data, dtype.name, toward_zero), dtype)

    def in_fp32(operation: Callable[..., Any], self: Any, *args: Any) -> Any:
        formats = [value.dtype.scalar for value in args if is_narrow(value)]
        if not formats:
            return operation(self, *args)
        result = operation(self, *map(widen, args))
        return handle(result.data, tl.int1) if result.data.dtype == bool else to_narrow(result, formats[0])

    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        wrap(builder, name)(in_fp32)
    wrap(builder, "create_dot")(lambda dot, self, a, b, *rest: dot(self, widen(a), widen(b), *rest))
    builder.get_bf16 = lambda self, value: to_narrow(self.get_fp32(value), tl.bfloat16)

    def convert(cast: Callable[..., Any], self: Any, source: Any, target: Any, *rounding: Any) -> Any:
        if target.scalar.name in interpreter_math.NARROW:
            return to_narrow(widen(source), target.scalar, rounding == (interpreter._ir.ROUNDING_MODE.RTZ,))
        if is_narrow(source):
            return handle(widen(source).data.astype(interpreter._get_np_dtype(target.scalar)), target.scalar)
        return cast(self, source, target, *rounding)

    wrap(builder, "cast_impl")(convert)
    wrap(builder, "create_fp_to_fp")(convert)

    def reduce_in_fp32(apply: Callable[..., Any], self: Any, inputs: Any) -> Any:
        if not any(is_narrow(tensor.handle) for tensor in inputs):
            return apply(self, inputs)
        cast = interpreter.interpreter_semantic.cast
        results = apply(
            self, tuple(cast(tensor, tl.float32) if is_narrow(tensor.handle) else tensor for tensor in inputs)
        )
        results = results if isinstance(results, (list, tuple)) else [results]
        return [cast(result, given.dtype) for result, given in zip(results, inputs, strict=True)]

    wrap(interpreter.ReduceOps, "apply_impl")(reduce_in_fp32)
    wrap(interpreter.ScanOps, "apply_impl")(reduce_in_fp32)

    @wrap(builder, "create_atomic_rmw")
    def _(atomic: Callable[..., Any], self: Any, kind: Any, pointers: Any, values: Any, *rest: Any) -> Any:
        if is_narrow(values):
            raise NotImplementedError(f"atomics on {values.dtype} are not available under Triton's interpreter")
        return atomic(self, kind, pointers, values, *rest)


def _bridge_libdevice(interpreter: Any) -> None:
    def implement(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **_: Any) -> Any:
            tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
            if any(tensor.dtype.name in interpreter_math.NARROW for tensor in tensors):
                raise TypeError(f"libdevice.{name} takes no {tensors[0].dtype} argument")
            data = interpreter_math.call_libdevice(name, [tensor.handle.data for tensor in tensors])
            dtype = getattr(tl, "int1" if data.dtype == bool else data.dtype.name)
            kind = (
                tl.block_type(dtype, list(data.shape)) if any(tensor.type.is_block() for tensor in tensors) else dtype
            )
            return tl.tensor(interpreter.TensorHandle(data, dtype), kind)

        return call

    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        module = importlib.import_module(path)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == path:
                setattr(module, name, implement(name))
