"""Finds 32-bit arithmetic that overflows on its way to an address, by working a launch's last program through its IR.

Each value is known as a range over its tile's elements, or not at all. An unknown value is never reported.
"""

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernelhone.evidence import Launch
from kernelhone.kernels.ir.parser import IrOperation, parse_functions

_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "minsi": min,
    "maxsi": max,
    "shli": lambda a, b: a << min(abs(b), 64),
    "shrsi": lambda a, b: a >> abs(b),
    "divsi": lambda a, b: abs(a) // max(1, abs(b)) * (1 if (a < 0) == (b < 0) else -1),
}
_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_COPIES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "arith.extsi", "arith.trunci")
_INT32_RESULT = re.compile(r"(?<![\w<])i32$|xi32>$")


@dataclass(frozen=True)
class _Range:
    """A value's bounds in exact arithmetic. `wrapped` says that 32 bits could not hold it, or what it came from."""

    low: int
    high: int
    wrapped: bool = False


@dataclass
class _Program:
    launch: Launch
    loaded_index: int | None
    values: dict[str, _Range | None]
    # The pointers into tensors that hold the caller's indices.
    index_pointers: set[str]
    overflow: int | None = None

    def run(self, region: list[IrOperation]) -> list[_Range | None]:
        """Evaluates a region, and returns what it yields."""
        for operation in region:
            operands = [self.values.get(name) for name in operation.operands]
            if operation.name == "scf.yield":
                return operands
            if operation.name == "tt.addptr" and (offset := operands[1]) and offset.wrapped:
                self.overflow = max(offset.high, -offset.low)
            if operation.name != "tt.load" and self.index_pointers.intersection(operation.operands[:1]):
                self.index_pointers.update(operation.results)
            results = self._enter(operation, operands) if operation.regions else [self._evaluate(operation, operands)]
            self.values |= dict.fromkeys(operation.results) | dict(zip(operation.results, results, strict=False))
        return []

    def _enter(self, operation: IrOperation, operands: list[_Range | None]) -> list[_Range | None]:
        if operation.name == "scf.for":
            return self._loop(operation, *operands[1:4])
        if operation.name == "scf.if" and (condition := operands[0]) and condition.low == condition.high:
            then, otherwise, *_ = [*operation.regions, []]
            return self.run(then if condition.low else otherwise)
        if operation.name == "scf.while":
            self.values |= dict.fromkeys(name for name, _ in operation.bindings)
        for region in operation.regions:
            self.run(region)
        return []

    def _loop(self, loop: IrOperation, *bounds: _Range | None) -> list[_Range | None]:
        """Evaluates the first iteration, which shows how fast each carried value grows, and then the last."""
        (counter, _), *carried = loop.bindings
        names, initial = [name for name, _ in carried], [self.values.get(source) for _, source in carried]
        start, stop, step = bounds
        iterations = range(start.low, stop.high, step.low) if start and stop and step and step.low else None
        if iterations is not None and not iterations:
            return initial
        self.values |= {counter: start} | dict(zip(names, initial, strict=True))
        yielded = self.run(loop.regions[0])
        if iterations and len(yielded) == len(carried):
            types = re.findall(r"tensor<.*?>+|[^ ,()]+", loop.text.partition("->")[2])
            self.values[counter] = _Range(iterations[-1], iterations[-1], wrapped=bool(start and start.wrapped))
            for name, old, new, type_name in zip(names, initial, yielded, types, strict=False):
                last = None
                if old and new:
                    growth = (new.high - old.high) * (len(iterations) - 1)
                    last = _Range(old.low + growth, old.high + growth, old.wrapped)
                self.values[name] = _checked(last, is_int32=type_name.rstrip(">").endswith("i32"))
            self.run(loop.regions[0])
        return []

    def _evaluate(self, operation: IrOperation, operands: list[_Range | None]) -> _Range | None:
        name, text = operation.name, operation.text
        if (number := operation.integer) is not None:
            return _exactly(number)
        if name == "tt.make_range" and (ends := re.search(r"end = (\d+).*start = (\d+)", text)):
            return _Range(int(ends[2]), int(ends[1]) - 1)
        if name == "tt.get_num_programs":
            return _exactly(operation.grid_size(self.launch.grid))
        if name == "tt.get_program_id":
            return _exactly(operation.grid_size(self.launch.grid) - 1)
        if name == "tt.load":
            is_an_index = operation.operands[0] in self.index_pointers and re.search(r"ptr<i(32|64)>", text)
            return _exactly(self.loaded_index) if self.loaded_index and is_an_index else None
        if name == "arith.select":
            condition, *operands = operands
            if condition and condition.low == condition.high:
                return operands[0] if condition.low else operands[1]
        known = list(filter(None, operands))
        if not known or len(known) < len(operands):
            return None
        # The type on a comparison's line is that of its operands.
        return _checked(_combine(operation, known), is_int32=name != "arith.cmpi" and bool(_INT32_RESULT.search(text)))


def _exactly(number: int) -> _Range:
    return _Range(number, number)


def _combine(operation: IrOperation, operands: list[_Range]) -> _Range | None:
    name, first, last = operation.name, operands[0], operands[-1]
    wrapped = any(operand.wrapped for operand in operands)
    corners = list(itertools.product((first.low, first.high), (last.low, last.high)))
    signed_name = name.removeprefix("arith.").replace("ui", "si")
    if name == "arith.extui":
        ends, wrapped = [first.low, first.high], first.high >= 1 << 32
    elif name in _COPIES or name == "arith.select":
        ends = [end for operand in operands for end in (operand.low, operand.high)]
    elif signed_name in _MONOTONIC:
        ends = [_MONOTONIC[signed_name](*corner) for corner in corners]
    elif signed_name == "remsi" and first.low >= 0 and last.low == last.high > 0:
        has_one_quotient = first.low // last.low == first.high // last.low
        ends = [first.low % last.low, first.high % last.low] if has_one_quotient else [0, last.low - 1]
    elif name == "arith.cmpi" and (order := _ORDERS.get(operation.text.split()[0][1:3])):
        ends = [int(order(*corner)) for corner in corners]
    else:
        return None
    return _Range(min(ends), max(ends), wrapped)


def _checked(value: _Range | None, is_int32: bool) -> _Range | None:
    if value and is_int32 and not -(1 << 31) <= value.low <= value.high < 1 << 31:
        return _Range(value.low, value.high, wrapped=True)
    return value


def overflowing_offset(ttir: str, launch: Launch, index: int | None = None, holders: Iterable[str] = ()) -> int | None:
    """An offset that the launch means to reach and cannot.

    Each integer that it loads from the parameters named in `holders` is taken to be `index`.
    """
    values: dict[str, _Range | None] = {f"%{name}": _exactly(value) for name, value in launch.scalars.items()}
    program = _Program(launch, index, values, {f"%{name}" for name in holders})
    for function in parse_functions(ttir):
        if " public " in function.text:
            program.run(function.regions[0])
    return program.overflow
