"""Leaves out the zeros of a buffer that the kernel then overwrites whole."""

import ast
import functools
import math

import sympy

from kernelhone.kernels.analysis.facts import PROGRAMS, Access
from kernelhone.kernels.analysis.flow import Flow
from kernelhone.kernels.change import Change
from kernelhone.kernels.host_moves import HostMove, made_for_launches
from kernelhone.kernels.moves import Choice, Move, Reasoning, require, viable
from kernelhone.kernels.source import last_name
from kernelhone.kernels.subject import Place, Subject
from kernelhone.kernels.trees import expression, operand
from kernelhone.kernels.uses import is_first_used_by_the_launch

NAME = "zero-fills"


class ZeroFills(HostMove):
    rewrite = NAME

    def __init__(self, subject: Subject, place: Place, statement: ast.Assign, name: str, call: ast.Call) -> None:
        super().__init__(subject, place, statement)
        flow, self._name, self._call, parameters = self.flow, name, call, self.host.parameters_of(name)
        require(flow.is_understood and len(parameters) == 1, "the kernel cannot be followed")
        require(
            is_first_used_by_the_launch(self.host, name, statement),
            "it is read first",
        )
        require(not any(isinstance(each, ast.Return) for each in flow.known), "a program may return early")
        require(all(each.address.pointers for each in flow.accesses), "an address is not known")
        accesses = [each for each in flow.accesses if parameters[0] in each.address.pointers]
        require(len(accesses) == 1 and accesses[0].kind == "store", "the kernel reads it, or writes it in parts")
        self._bytes = self.launch.tensors[parameters[0]].stored_bytes
        sizes = [sorted(map(operand, each)) for each in (self._sizes(parameters[0]), self._extents(accesses[0]))]
        made, stored = (" * ".join(each) or "1" for each in sizes)
        self.conditions = [*place.as_compiled[1], *[f"{made} == {stored}"] * (made != stored)]
        is_known = all(self.host.available(expression(each), statement) for each in self.conditions)
        require(is_known, "what the kernel will write is decided after the buffer is made")

    def _sizes(self, parameter: str) -> list[str]:
        """Host code for factors of the buffer's size."""
        given = self._call.args
        require(given and all(map(self.host.can_repeat, given)), "its shape is not written out")
        match given:
            case [like] if last_name(self._call) == "zeros_like":
                return [f"{operand(like)}.numel()"]
            case [ast.Tuple(sizes) | ast.List(sizes)]:
                given = sizes
            case [ast.Attribute(like, "shape")]:
                return [f"{operand(like)}.numel()"]
        are_sizes = not any(isinstance(self.host.value(each), ast.Starred | ast.Tuple | ast.IfExp) for each in given)
        require(are_sizes and len(given) == len(self.launch.tensors[parameter].shape), "its shape is not written out")
        return list(map(ast.unparse, given))

    @property
    def flow(self) -> Flow:
        return self.place.as_compiled[0]

    def _extents(self, store: Access) -> list[str]:
        """Host code for each axis of what the store writes. In this launch they must tile the tensor with no gap."""
        flow = self.flow
        require(store.base and flow.only_bounds(store.mask) and not store.address.is_loaded, "it stores selectively")
        require(not any(isinstance(each, ast.If) for each in store.around), "it stores under a branch")
        counts = dict(zip(PROGRAMS, self.launch.grid, strict=False))
        counts |= {lane: flow.number(size) or 0 for lane, size in flow.lanes.items()}
        counts |= {loop.counter: flow.passes(loop) or 0 for loop in flow.loops_around(store)}
        free, axes = store.address.sources & counts.keys(), []
        for index, limit in sorted(store.below, key=str):
            parts = [(self._step(index, each), counts[each]) for each in index.free_symbols & free]
            unit = next((each for each in index.free_symbols & free if self._step(index, each) == 1), None)
            size = flow.number(limit) or 0
            require(unit is not None and _tiled(parts) >= size > 0, "its blocks leave gaps")
            axes.append((self._step(store.offset, unit), size, self.on_host(limit)))
            free -= index.free_symbols
        for each in sorted(free, key=str):
            axes.append((self._step(store.offset, each), counts[each], self._count_on_host(each)))
        require(flow.number(store.offset.xreplace(dict.fromkeys(counts, 0))) == 0, "it starts inside the tensor")
        require(_tiled([each[:2] for each in axes]) == self.launch.tensors[store.base].elements, "it leaves a part out")
        return [code for *_, code in axes]

    def _step(self, formula: sympy.Expr, symbol: sympy.Symbol) -> int:
        slope = self.flow.slope(formula, symbol)
        return 0 if slope is None else self.flow.number(slope) or 0

    def _count_on_host(self, symbol: sympy.Symbol) -> str:
        if symbol in PROGRAMS:
            require(not self.host.grid_parameter, "its grid is a function")
            return self.host.grid_sizes[PROGRAMS.index(symbol)]
        return self.given_size(self.flow.lanes.get(symbol, ""))

    def change(self, choice: Choice, change: Change) -> None:
        old, called = change.host.text(self._call), change.host.text(self._call.func)
        new = "empty".join(called.rsplit("zeros", 1)) + old.split(called, 1)[1]
        change.host.replace(self._call, change.guard.choose(new, old))

    def title(self, choice: Choice) -> str:
        return f"leave `{self._name}` unfilled"

    def reasoning(self, choice: Choice) -> Reasoning:
        return Reasoning(
            bad_relation=f"`{self._name}` is written twice: {self._bytes} bytes of zeros, then the kernel's results.",
            preconditions=["The kernel's one store to it reaches every element, and nothing reads it before"],
            changed_relation="Lifetime: the buffer's first values are the kernel's.",
            predicted_evidence=[self.expects("dram_bytes", "<").model_copy(update={"kernel": None})],
            new_cost="At most a test of sizes on the host.",
        )


def _tiled(axes: list[tuple[int, int]]) -> int:
    """How many neighbours these steps and counts reach, or 0 if they overlap or leave a gap."""
    ordered = sorted(each for each in axes if each[1] != 1)
    counts = [count for _, count in ordered]
    is_dense = all(step == math.prod(counts[:place]) for place, (step, _) in enumerate(ordered))
    return math.prod(counts) * is_dense


def find(subject: Subject) -> list[Move]:
    made = made_for_launches(subject, "zeros", "zeros_like", "new_zeros")
    return viable(*(functools.partial(ZeroFills, subject, *each) for each in made))
