"""Parses the text of Triton IR (TTIR) into a tree of operations."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_VALUE = r"%[\w.$#-]+"
_OPERATION = re.compile(r'\s*(?:(%[^ ]+(?:, %[^ ]+)*) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r" loc\(.*\)$")
_TENSOR_SHAPE = re.compile(r"tensor<((?:\d+x)+)")


@dataclass
class IrOperation:
    """One operation, such as `%sum = arith.addi %a, %b : i32`. `text` is the rest of its line after the name."""

    results: list[str]
    name: str
    text: str
    regions: list[list["IrOperation"]] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        """Every value that the line names. For `scf.for`, the first four are the counter, start, stop and step."""
        return re.findall(_VALUE, self.text)

    @property
    def bindings(self) -> list[tuple[str, str]]:
        """The values that a loop defines, each with its initial value. For `scf.for`, the first is the counter."""
        return re.findall(rf"({_VALUE}) = ({_VALUE})", self.text)

    @property
    def shapes(self) -> list[list[int]]:
        """The shape of each tensor type on the line, in order."""
        return [[int(size) for size in shape.split("x")[:-1]] for shape in _TENSOR_SHAPE.findall(self.text)]

    @property
    def integer(self) -> int | None:
        """The value of an integer constant, or of a constant tile that holds one integer throughout."""
        number = re.match(r" (?:dense<)?(-?\d+)>? :", self.text) if self.name == "arith.constant" else None
        return int(number[1]) if number else None

    def grid_size(self, grid: list[int]) -> int:
        """The grid's size on the axis that `tt.get_program_id` or `tt.get_num_programs` asks about."""
        return [*grid, 1, 1]["xyz".index(self.text.split()[0])]


@functools.lru_cache(maxsize=64)
def parse_functions(ttir: str) -> list[IrOperation]:
    """The `tt.func` operations of a module. The kernel is the public one."""
    top_level = _parse_regions(iter(ttir.splitlines()))[0]
    in_modules = [operation for module in top_level for region in module.regions for operation in region]
    return [operation for operation in in_modules if operation.name == "tt.func"]


def _parse_regions(lines: Iterator[str]) -> list[list[IrOperation]]:
    """Consumes the regions of one operation, up to its closing brace."""
    regions: list[list[IrOperation]] = [[]]
    for raw_line in lines:
        line = _LOCATION.sub("", raw_line).rstrip()
        opens_region = line.endswith("{")
        if line.lstrip().startswith("}"):
            if not opens_region:
                break
            regions.append([])
        elif found := _OPERATION.match(line):
            nested = _parse_regions(lines) if opens_region else []
            regions[-1].append(IrOperation(_result_names(found[1] or ""), found[2], found[3], nested))
    return regions


def _result_names(text: str) -> list[str]:
    """`%r:2` defines two values, which later lines call `%r#0` and `%r#1`."""
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text):
        names += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    return names
