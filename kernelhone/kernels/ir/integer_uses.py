"""Finds in Triton IR what a kernel does with the integers that it loads."""

from collections import defaultdict
from dataclasses import dataclass, field

from kernelhone.evidence import Launch
from kernelhone.kernels.ir.parser import IrOperation, parse_functions

# These operations pass a value on unchanged, in another type or shape.
_COPIES = ("arith.extsi", "arith.extui", "arith.trunci", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@dataclass
class IntegerUse:
    """The uses of one tensor's values."""

    # The kinds of access, among "load", "store" and "atomic", whose addresses they are part of.
    addresses: set[str] = field(default_factory=set)
    # Whether they bound a loop, or are compared in order with something that varies.
    limits: bool = False
    is_compared: bool = False
    # The constants that they are tested against: for equality, and as the first value that is too large.
    equals: set[int] = field(default_factory=set)
    ceilings: set[int] = field(default_factory=set)
    may_be_negative: bool = False
    # Whether they are converted to 64 bits as they were loaded.
    is_widened: bool = False

    @property
    def is_data(self) -> bool:
        return not (self.addresses or self.limits or self.is_compared)

    def add(self, other: "IntegerUse") -> None:
        self.addresses |= other.addresses
        self.equals |= other.equals
        self.ceilings |= other.ceilings
        self.limits |= other.limits
        self.is_compared |= other.is_compared
        self.may_be_negative |= other.may_be_negative
        self.is_widened |= other.is_widened

    def note_test(self, relation: str, constant: int) -> None:
        """Notes a test such as `value lt constant`."""
        if relation in ("eq", "ne"):
            self.equals.add(constant)
            return
        edge = constant + 1 if relation in ("le", "gt") else constant
        self.may_be_negative |= edge == 0
        (self.equals if edge == 1 else self.ceilings).add(0 if edge == 1 else edge)


class _Follower:
    def __init__(self, launch: Launch) -> None:
        self.uses = {name: IntegerUse() for name, tensor in launch.tensors.items() if not tensor.is_float}
        self._numbers = {f"%{name}": value for name, value in launch.scalars.items()}
        # For each value: the tensors that it points into, those that it was computed from, and those that it is from.
        self._pointees = defaultdict[str, set[str]](set, {f"%{name}": {name} for name in launch.tensors})
        self._sources = defaultdict[str, set[str]](set)
        self._copied = defaultdict[str, set[str]](set)

    def _of(self, values: list[str], table: dict[str, set[str]]) -> list[IntegerUse]:
        return [self.uses[name] for value in values for name in table[value]]

    def _pass_on(self, operands: list[str], results: list[str]) -> None:
        for table in (self._pointees, self._sources):
            found = {name for operand in operands for name in table[operand]}
            for result in results:
                table[result] |= found

    def visit(self, operation: IrOperation) -> None:
        name, operands, results = operation.name, operation.operands, operation.results
        if operation.regions:
            self._visit_regions(operation)
        elif name in ("tt.load", "tt.store") or name.startswith("tt.atomic"):
            for use in self._of(operands[:1], self._sources):
                use.addresses.add(name.removeprefix("tt.").partition("_")[0])
            for result in results:
                self._sources[result] = self._copied[result] = self._pointees[operands[0]] & self.uses.keys()
        elif name == "arith.cmpi":
            self._note_comparison(operation.text.split(",")[0].strip()[-2:], operands)
        elif (number := operation.integer) is not None:
            self._numbers[results[0]] = number
        elif not name.endswith("tofp"):
            self._pass_on(operands, results)
            if name in _COPIES:
                self._copied[results[0]] = self._copied[operands[0]]
                for use in self._of(results, self._copied):
                    use.is_widened |= name == "arith.extsi" and "i64" in operation.text
                if operands[0] in self._numbers:
                    self._numbers[results[0]] = self._numbers[operands[0]]

    def _visit_regions(self, operation: IrOperation) -> None:
        if operation.name == "scf.for":
            for use in self._of(operation.operands[1:4], self._sources):
                use.limits = True
        for carried, initial in operation.bindings:
            self._pass_on([initial], [carried])
        # A reduction's result comes from its operands, and a loop's or a branch's from what its regions yield.
        self._pass_on([] if operation.name.startswith("scf.") else operation.operands, operation.results)
        for inner in (inner for region in operation.regions for inner in region):
            self.visit(inner)
            if inner.name == "scf.yield":
                for operand, result in zip(inner.operands, operation.results, strict=False):
                    self._pass_on([operand], [result])

    def _note_comparison(self, relation: str, operands: list[str]) -> None:
        for (value, other), seen_as in ((operands, relation), (operands[::-1], _MIRRORED.get(relation, relation))):
            for use in self._of([value], self._copied):
                use.is_compared = True
                if other in self._numbers:
                    use.note_test(seen_as, self._numbers[other])
            for use in self._of([value], self._sources):
                use.limits |= relation in _MIRRORED and other not in self._numbers


def integer_uses(ttir: str, launch: Launch) -> dict[str, IntegerUse]:
    """The uses of each of the launch's integer tensors, by the name of its parameter."""
    follower = _Follower(launch)
    for function in parse_functions(ttir):
        follower.visit(function)
    return follower.uses
