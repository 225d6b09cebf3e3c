"""Counts a launch's bytes and operations from its Triton IR, by following its middle program through its loops."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelhone.evidence import Launch
from kernelhone.kernels.ir.parser import IrOperation, parse_functions

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: int(a / b),
    "divui": operator.floordiv,
    "remsi": lambda a, b: int(math.fmod(a, b)),
    "remui": operator.mod,
    "minsi": min,
    "maxsi": max,
    "extsi": int,
    "extui": int,
    "trunci": int,
}
_DIVISIONS = ("divsi", "divui", "remsi", "remui")
_ACCESS = re.compile(r"tt\.(?:descriptor_)?(load|store|atomic_\w+)")
_BYTE_TILE = re.compile(r"x(i8|f8\w+)>")
_WIDE_OPERANDS = re.compile(r"xf32> \*")
# The IR leaves out `ieee`, which tensor cores cannot do.
_PRECISION = re.compile(r"inputPrecision = (tf32|bf16)(?:x(\d))?")
_FLOAT_OPERATION = re.compile(
    r"math\.\w+|arith\.(add|sub|mul|div|neg|max\w*|min\w*)f|tt\.(extern_elementwise|precise_\w+)"
)


@dataclass
class Work:
    """The work of a whole grid.

    `moved_bytes` counts each tensor at most once in each direction. `requested_bytes` counts every element of every
    tile, masked or not.
    """

    moved_bytes: int = 0
    requested_bytes: int = 0
    matrix_flops: int = 0
    byte_flops: int = 0
    int8_flops: int = 0
    tf32_flops: int = 0
    vector_flops: int = 0
    counts_are_complete: bool = True
    # A loaded value reaches an address, a mask or a loop's bounds.
    follows_indices: bool = False


@dataclass
class _WorkCounter:
    launch: Launch
    numbers: dict[str, int]
    # The kernel's pointer arguments that each value was derived from.
    origins: dict[str, set[str]]
    loaded: set[str] = field(default_factory=set)
    # The elements accessed, by tensor and kind of access.
    elements: Counter[tuple[str, str]] = field(default_factory=Counter)
    # The keys of `elements` that were met in a loop whose trip count is not known.
    unbounded: set[tuple[str, str]] = field(default_factory=set)
    work: Work = field(default_factory=Work)
    may_have_returned: bool = False

    def visit(self, operation: IrOperation, trip_counts: list[int | None], is_conditional: bool = False) -> None:
        """`trip_counts` has an entry for each region around the operation, which is None where it is not known."""
        self.may_have_returned |= operation.name == "cf.cond_br"
        if operation.name == "tt.dot" and (is_conditional or self.may_have_returned):
            # It may run in few of the programs or iterations, as where masked tiles are skipped.
            self.work.counts_are_complete = False
        else:
            self._count(operation, trip_counts)
        self._follow_loads(operation)
        for result in operation.results:
            self._define(result, operation)
        for region in operation.regions:
            trip_count: int | None = 1
            if operation.name == "scf.for":
                trip_count = self._enter_loop(operation)
            elif operation.name == "scf.while":
                trip_count = None
            for inner in region:
                self.visit(inner, [*trip_counts, trip_count], is_conditional or operation.name == "scf.if")

    def _define(self, result: str, operation: IrOperation) -> None:
        name, operands = operation.name, operation.operands
        is_pointer = name != "tt.load" and ("tt.ptr" in operation.text or "tensordesc" in operation.text)
        derived_from = operands if is_pointer else []
        self.origins[result] = {origin for operand in derived_from for origin in self.origins.get(operand, ())}
        self.numbers.pop(result, None)
        if (number := self._scalar_value(operation)) is not None:
            self.numbers[result] = number

    def _scalar_value(self, operation: IrOperation) -> int | None:
        """The integer that the operation gives in the middle program, if that is known."""
        name, operands = operation.name.removeprefix("arith."), operation.operands
        if name == "constant":
            return None if operation.shapes else operation.integer
        if name == "tt.get_num_programs":
            return operation.grid_size(self.launch.grid)
        if name == "tt.get_program_id":
            return (operation.grid_size(self.launch.grid) - 1) // 2
        if name not in _ARITHMETIC or not self.numbers.keys() >= set(operands):
            return None
        values = [self.numbers[operand] for operand in operands]
        return None if name in _DIVISIONS and values[-1] == 0 else _ARITHMETIC[name](*values)

    def _follow_loads(self, operation: IrOperation) -> None:
        name = operation.name
        if not self.loaded.isdisjoint(_steering_operands(operation)):
            self.work.follows_indices = True
        # What a loop or a branch carries is taken to be loaded, since its body has not been read yet.
        if name == "scf.for":
            if "tt.ptr" not in operation.text:
                self.loaded |= {*operation.results, *(carried for carried, _ in operation.bindings[1:])}
        elif "load" in name or "atomic" in name or name.startswith("scf.") or self.loaded & set(operation.operands):
            self.loaded.update(operation.results)

    def _enter_loop(self, loop: IrOperation) -> int | None:
        """Binds the loop's values as in its first iteration, and returns its trip count if that is known."""
        for carried, initial in loop.bindings[1:]:
            self.origins[carried] = self.origins.get(initial, set())
            self.numbers.pop(carried, None)
        counter, *bounds = loop.operands[:4]
        self.numbers.pop(counter, None)
        start, stop, step = map(self.numbers.get, bounds)
        if start is None or stop is None or not step:
            return None
        self.numbers[counter] = start
        return len(range(start, stop, step))

    def _count(self, operation: IrOperation, trip_counts: list[int | None]) -> None:
        shapes, is_bounded = operation.shapes, None not in trip_counts
        executions = self.launch.programs * math.prod(count for count in trip_counts if count is not None)
        elements = executions * (math.prod(shapes[0]) if shapes else 1)
        if operation.name == "tt.dot":
            self._count_dot(operation.text, 2 * elements * shapes[1][-1])
        elif _FLOAT_OPERATION.fullmatch(operation.name):
            self.work.vector_flops += elements
        elif access := _ACCESS.fullmatch(operation.name):
            tensors = self.origins.get(operation.operands[0], set())
            # A descriptor that the host made is no tensor of the launch.
            self.work.counts_are_complete &= bool(tensors) or "descriptor" not in operation.name
            for tensor in tensors:
                self.elements[tensor, access[1]] += elements
                if not is_bounded:
                    self.unbounded.add((tensor, access[1]))
        else:
            return
        self.work.counts_are_complete &= is_bounded

    def _count_dot(self, text: str, flops: int) -> None:
        is_wide, precision = _WIDE_OPERANDS.search(text), _PRECISION.search(text)
        if is_wide and not precision:
            self.work.vector_flops += flops
            return
        # A precision such as `tf32x3` takes that many products.
        flops *= int(precision[2] or 1) if is_wide and precision else 1
        self.work.matrix_flops += flops
        if is_wide and precision and precision[1] == "tf32":
            self.work.tf32_flops += flops
        if byte_tile := _BYTE_TILE.search(text):
            self.work.byte_flops += flops
            self.work.int8_flops += flops if byte_tile[1] == "i8" else 0


def _steering_operands(operation: IrOperation) -> list[str]:
    """The operands that decide an address, a mask, a branch or a loop's bounds."""
    name, operands = operation.name, operation.operands
    if name in ("tt.addptr", "scf.if", "scf.condition") or "descriptor" in name or "tensor_ptr" in name:
        return operands
    return {"tt.load": operands[:2], "tt.store": operands[:1] + operands[2:], "scf.for": operands[1:4]}.get(name, [])


def count_work(ttir: str, launch: Launch) -> Work:
    """Counts a launch's work. Where a trip count depends on data, the loop's tensors count whole and its flops once."""
    counter = _WorkCounter(
        launch,
        numbers={f"%{name}": value for name, value in launch.scalars.items()},
        origins={f"%{name}": {name} for name in launch.tensors},
    )
    for function in parse_functions(ttir):
        counter.visit(function, [])
    work = counter.work
    for key, elements in counter.elements.items():
        tensor = launch.tensors[key[0]]
        requested = elements * tensor.item_bytes
        work.requested_bytes += requested
        work.moved_bytes += tensor.stored_bytes if key in counter.unbounded else min(requested, tensor.stored_bytes)
    if not counter.elements:
        work.moved_bytes = sum(tensor.stored_bytes for tensor in launch.tensors.values())
        work.counts_are_complete = False
    return work
