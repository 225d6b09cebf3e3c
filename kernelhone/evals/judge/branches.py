"""The code that a candidate adds, the thresholds that it tests, and the probes that reach both sides of them."""

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelhone.errors import SandboxError
from kernelhone.evals.judge.case import Case
from kernelhone.evidence import Capture, Probe, Site
from kernelhone.kernels.lab import call_of
from kernelhone.kernels.probes import Sizes, fitted, resized_bytes
from kernelhone.kernels.source import Function, SourceFile, is_kernel, is_launch, last_name
from kernelhone.sandbox.messages import Sketch, Stretch

_FOLDED: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: lambda a, b: a << min(abs(b), 64),
    ast.Pow: lambda a, b: int(a ** min(abs(b), 64)),
}
_ABOUT_THE_DEVICE = re.compile(r"cuda|hip\b|device|capability", re.IGNORECASE)
_MAX_THRESHOLDS = 6
_MAX_SIZE_IN_A_ROW = 1 << 17
# By whether there is a GPU. The interpreter takes milliseconds for each program.
_MAX_BYTES = {True: 1 << 30, False: 8 << 20}
_MAX_PROGRAMS = {True: math.inf, False: 2100}
_MAX_PROBES = 24


@dataclass(frozen=True)
class Branch:
    """Code that only some calls run. A `fallback` is the old path under a new condition."""

    stretch: Stretch
    condition: str
    fallback: bool
    kernel: str | None


def _arms(node: ast.AST) -> Iterator[tuple[ast.expr | None, list[Any]]]:
    """Each arm of each conditional, with its test. What follows an early return is an arm too."""
    for each in ast.walk(node):
        if isinstance(each, ast.IfExp):
            yield from ((each.test, [arm]) for arm in (each.body, each.orelse))
        elif isinstance(each, ast.If):
            yield from ((each.test, arm) for arm in (each.body, each.orelse) if arm)
        elif isinstance(each, ast.ExceptHandler):
            yield None, each.body
        for block in (getattr(each, name, None) for name in ("body", "orelse")):
            for place, statement in enumerate(block[:-1] if isinstance(block, list) else []):
                if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return):
                    yield statement.test, block[place + 1 :]  # type: ignore[index]


def _number(node: ast.AST, source: SourceFile, depth: int = 0) -> int | None:
    if isinstance(node, ast.Constant):
        return int(node.value) if isinstance(node.value, int | float) and 1 <= node.value < 1e18 else None
    if isinstance(node, ast.Call) and last_name(node) == "constexpr" and node.args:
        return _number(node.args[0], source, depth)
    if isinstance(node, ast.Name) and depth < 4:
        values = [getattr(each, "value", None) for each in source.symbols.get(node.id, [])]
        return _number(values[-1], source, depth + 1) if values and values[-1] else None
    if isinstance(node, ast.BinOp) and type(node.op) in _FOLDED:
        left, right = (_number(each, source, depth) for each in (node.left, node.right))
        return _FOLDED[type(node.op)](left, right) if left and right else None
    return None


class Additions:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.branches: list[Branch] = []
        self.thresholds: list[int] = []
        for symbol in case.candidate.symbols:
            old = {
                ast.dump(each)
                for node in case.before[symbol.file].symbols.get(symbol.name, [])
                for each in ast.walk(node)
            }
            known = old or {ast.dump(each) for each in ast.walk(case.before[symbol.file].tree)}
            for node in case.after[symbol.file].symbols.get(symbol.name, []):
                if not isinstance(node, ast.ClassDef):
                    self._read(symbol.file, node, known)
        self.thresholds = list(dict.fromkeys(self.thresholds))[:_MAX_THRESHOLDS]

    @property
    def stretches(self) -> list[Stretch]:
        return [each.stretch for each in self.branches]

    def _read(self, file: str, node: ast.AST, known: set[str]) -> None:
        for test, arm in _arms(node) if isinstance(node, Function) else ():
            is_new = any(ast.dump(each) not in known for each in arm)
            if (is_new or (test and ast.dump(test) not in known)) and not isinstance(arm[-1], ast.Raise | ast.Pass):
                ends = (arm[0].lineno, arm[0].col_offset), (arm[-1].end_lineno, arm[-1].end_col_offset)
                works = isinstance(arm[0], ast.expr) or any(is_launch(each) for part in arm for each in ast.walk(part))
                self.branches.append(
                    Branch(
                        Stretch(file=file, start=ends[0], end=ends[1]),
                        condition=ast.unparse(test) if test else "except",
                        fallback=not is_new and works,
                        kernel=getattr(node, "name", None) if is_kernel(node) else None,
                    )
                )
        for each in (each for each in ast.walk(node) if ast.dump(each) not in known):
            tested: list[Any] = []
            if isinstance(each, ast.Compare):
                tested = [each.left, *each.comparators]
            elif isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod):
                tested = [each.right]
            elif isinstance(each, ast.Call) and last_name(each) in ("min", "max", "minimum", "maximum"):
                tested = each.args
            numbers = (_number(part, self._case.after[file]) for part in tested)
            self.thresholds += [number for number in numbers if number and number > 1]

    def _around_thresholds(self, capture: Capture) -> Iterator[dict[int, int]]:
        """A threshold may be on one size, on the rows of a flattened tensor, or on its elements or bytes."""
        sizes, largest = Sizes(capture), max(capture.tensors, key=lambda each: each.stored_bytes)
        for threshold in self.thresholds:
            for size in dict.fromkeys(sizes.outer + sizes.inner):
                if size in sizes.outer or threshold <= _MAX_SIZE_IN_A_ROW:
                    yield from ({size: new} for new in (threshold - 1, threshold, threshold + 1))
                wholes = (math.prod(largest.shape[:-1]), largest.elements, largest.stored_bytes)
                for rest in {each // size for each in wholes if size in largest.shape and each > size}:
                    edge = -(-threshold // rest)
                    yield from ({size: new} for new in (edge - 1, edge, edge + 1) if 0 < new <= _MAX_SIZE_IN_A_ROW)

    def _features(self, sketch: Sketch) -> set[object]:
        """What a call has that another may lack: a branch, or a number that is below, at or above a threshold."""
        found: set[object] = set(sketch.reached)
        for launch in sketch.launches:
            numbers = launch.scalars | {f"axis {axis}": size for axis, size in enumerate(launch.grid)}
            # A capped grid or block hides the size that it was made from.
            largest = max(launch.tensors.values(), key=lambda each: each.elements, default=None)
            numbers |= {f"size {axis}": size for axis, size in enumerate(largest.shape if largest else [])}
            for name, number in numbers.items():
                found |= {(launch.kernel, name, each, max(-2, min(2, number - each))) for each in self.thresholds}
        return found

    def probes(self, site: Site, capture: Capture, plain: Probe) -> list[Probe]:
        """The host code is tried on many sizes, which costs little. Those that show something new are kept."""
        can_time, sizes = self._case.profile.device.can_time, []
        for changes in self._around_thresholds(capture):
            fits = (fitted(capture, changes, _MAX_BYTES[can_time] >> shift) for shift in (8, 4, 0))
            sizes += [each for each in [next(filter(None, fits), None)] if each and each not in sizes]
        if not sizes:
            return []
        sizes.sort(key=lambda each: resized_bytes(capture, each))
        tried = [plain, *(Probe(capture=capture.id, values="shifted", sizes=each) for each in sizes)]
        chosen, seen = [], set[object]()
        with contextlib.suppress(SandboxError):
            sketches = self._case.challenger.compiler.sketch([call_of(site, each) for each in tried], self.stretches)
            for probe, sketch in zip(tried, sketches, strict=True):
                affordable = sum(each.programs for each in sketch.launches) <= _MAX_PROGRAMS[can_time]
                if affordable and (sketch.fault or self._features(sketch) - seen):
                    # A size that the baseline does not take must not use up what it would have shown.
                    seen |= self._features(sketch) if self._case.lab.well_defined(site, [probe]) else set()
                    chosen.append(probe)
        return [each for each in chosen if not self._case.lab.is_known_undefined(each)][-_MAX_PROBES:]

    def unreached(self, reached: set[int], launched: set[str]) -> tuple[list[str], list[str]]:
        """Branches that no counted probe ran: those that leave the verdict open, and those worth a note."""
        gaps: list[str] = []
        notes: list[str] = []
        for number, branch in enumerate(self.branches):
            # A kernel's helper is compiled into it, where its branches cannot be followed.
            if number not in reached and (branch.kernel is None or branch.kernel in launched):
                needs_gpu = not self._case.profile.device.can_time and _ABOUT_THE_DEVICE.search(branch.condition)
                place = f"{branch.stretch.file}:{branch.stretch.start[0]}"
                (notes if branch.fallback or needs_gpu else gaps).append(
                    f"the branch at {place}, on `{branch.condition}`"
                )
        return gaps, notes
