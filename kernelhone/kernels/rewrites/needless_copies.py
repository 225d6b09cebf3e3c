"""Gives a kernel the tensor itself where it only reads a copy of it."""

import ast
import functools

import sympy

from kernelhone.kernels.analysis.dependence import written
from kernelhone.kernels.change import Change
from kernelhone.kernels.host_moves import HostMove, made_for_launches
from kernelhone.kernels.moves import Choice, Move, Reasoning, require, viable
from kernelhone.kernels.subject import Place, Subject
from kernelhone.kernels.uses import may_change, other_uses

NAME = "needless-copies"


class NeedlessCopies(HostMove):
    rewrite = NAME

    def __init__(self, subject: Subject, place: Place, statement: ast.Assign, name: str, call: ast.Call) -> None:
        super().__init__(subject, place, statement)
        assert isinstance(call.func, ast.Attribute)
        self._call, self._source, parameters = call, ast.unparse(call.func.value), self.host.parameters_of(name)
        require(self._source.isidentifier() and not call.args and not call.keywords, "it is no plain copy")
        require(len(parameters) == 1 and not other_uses(self.host, name, statement), "something else uses the copy")
        targets = written(self.flow)
        require(targets is not None and parameters[0] not in targets, "the kernel may write into the copy")
        is_rebound = name == self._source
        require(is_rebound or not may_change(self.host, self._source, statement, targets), "the original may change")
        if call.func.attr == "clone":
            self.conditions = [f"{self._source}.is_contiguous()"]
        else:
            self.conditions = self._strides_that_it_assumes(name, parameters[0])

    def _strides_that_it_assumes(self, name: str, parameter: str) -> list[str]:
        tensors = [each for capture in self.subject.site.captures for each in capture.tensors]
        copy = self.launch.tensors[parameter]
        require(any(each.shape == copy.shape and each.strides != copy.strides for each in tensors), "nothing is copied")
        rank, given = len(copy.shape), {ast.unparse(value): each for each, value in self.host.arguments.items()}
        strides = [
            given.get(f"{name}.stride({axis})") or given.get(f"{name}.stride({axis - rank})") for axis in range(rank)
        ]
        require(all(strides[:-1]) and any(strides), "the kernel is not told its strides")
        symbols = {sympy.Symbol(each) for each in strides if each}
        for access in self.flow.accesses:
            used = access.offset.free_symbols & symbols
            require(used == (symbols if access.base == parameter else set()), "its strides serve another tensor too")
        source = self._source
        span = " + ".join(
            f"{source}.stride({axis}) * {source}.size({axis})" for axis, each in enumerate(strides) if each
        )
        # The kernel may compute its offsets in 32 bits, which were enough for the copy.
        return [f"{source}.dim() == {rank}", *[f"{source}.stride(-1) == 1"] * (not strides[-1]), f"{span} < 2**31"]

    def change(self, choice: Choice, change: Change) -> None:
        change.host.replace(self._call, change.guard.choose(self._source, change.host.text(self._call)))

    def title(self, choice: Choice) -> str:
        return f"read `{self._source}` in place"

    def reasoning(self, choice: Choice) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{ast.unparse(self._call)}` moves the whole tensor twice more than the kernel needs.",
            preconditions=["Only the kernel uses the copy, and only reads it", "It follows the original's strides"],
            changed_relation="Lifetime: no copy is made.",
            predicted_evidence=[self.expects("peak_bytes", "<")],
            new_cost="Strided reads, where the original is not contiguous.",
        )


def find(subject: Subject) -> list[Move]:
    made = made_for_launches(subject, "clone", "contiguous")
    return viable(*(functools.partial(NeedlessCopies, subject, *each) for each in made))
