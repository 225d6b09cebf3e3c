"""A move is one rewrite at one place, with the numbers that the tuner may still choose."""

import ast
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from kernelhone.evidence import Compiled, Device, Launch, Site
from kernelhone.kernels.codebase import Codebase
from kernelhone.kernels.edits import Edits
from kernelhone.kernels.guards import Guard
from kernelhone.kernels.host import Host
from kernelhone.kernels.overrides import Overrides
from kernelhone.ledger import Sources
from kernelhone.records import Condition

Choice = dict[str, int]
_MAX_PER_THREAD = 64
NO_NEW_SPILLS = Condition(metric="spill_bytes", relation=">", value=1, of_baseline=True)


@dataclass
class Place:
    """One launch statement, with the heaviest captured launch that it made."""

    host: Host
    launch: Launch
    compiled: Compiled


@dataclass
class Subject:
    """A site as it stands now, with every win so far. `launches` is by capture, the heaviest first."""

    code: Codebase
    site: Site
    device: Device
    launches: dict[str, list[Launch]]

    def places(self) -> list[Place]:
        found: list[Place] = []
        for launch in (launch for launches in self.launches.values() for launch in launches):
            known = any(place.host.covers(launch) for place in found)
            if not known and launch.compiled and (host := Host.find(self.code, launch)):
                found.append(Place(host, launch, launch.compiled))
        return found


class Tunable(Protocol):
    """What the tuner needs of a move, or of anything else with numbers to choose."""

    subject: Subject
    axes: dict[str, list[int]]
    guesses: list[Choice]
    current: Choice

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None: ...

    def fits_registers(self, choice: Choice) -> bool: ...

    def edit(self, choice: Choice, guard: Guard) -> Sources: ...


class Move(ABC):
    """`axes` holds the values to try. The first of `guesses` not ruled out is proposed where nothing can be timed."""

    rewrite: str
    axes: dict[str, list[int]]
    guesses: list[Choice]

    def __init__(self, subject: Subject, place: Place) -> None:
        self.subject, self.places = subject, [place]
        self.host, self.launch, self.compiled = place.host, place.launch, place.compiled
        # The choice that leaves the code as it is, where there is one.
        self.current: Choice = {}

    @property
    def key(self) -> str:
        return f"{self.rewrite} of {self.launch.kernel.name} in {self.host.function.name}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        """What a guard could test in a call that made these launches. None if the call never reaches this move."""
        launch = next((each for each in launches if self.host.covers(each)), None)
        return self.host.guard_terms(launch, self.anchor(), self.changed_variables()) if launch else None

    def anchor(self) -> ast.stmt:
        """The earliest statement at which the guard is tested."""
        return self.host.statement

    def changed_variables(self) -> set[str]:
        return {given.id for name in self.axes if isinstance(given := self.host.arguments.get(name), ast.Name)}

    def fits_registers(self, choice: Choice) -> bool:
        """A tile far beyond what threads can hold would spill, and can take minutes to compile."""

        def per_thread(values: Choice) -> float:
            blocks = [
                size for name, size in (self.launch.scalars | values).items() if self.host.kernel.shapes_tiles(name)
            ]
            threads = values.get("num_warps", self.compiled.num_warps) * self.subject.device.warp_size
            return math.prod(sorted(blocks)[-2:]) / threads

        return per_thread(choice) <= max(per_thread({}), _MAX_PER_THREAD * (2 if self.host.kernel.has_dot else 1))

    def edit(self, choice: Choice, guard: Guard) -> Sources:
        host_file, kernel_file = self.host.file, self.launch.kernel.file
        edits = {file: Edits(self.subject.code[file]) for file in (host_file, kernel_file)}
        overrides = Overrides(self.host, edits[host_file], guard)
        self.change(choice, guard, overrides, edits[host_file], edits[kernel_file])
        edited = {file: overrides.finish() if file == host_file else each.apply() for file, each in edits.items()}
        return {file: content for file, content in edited.items() if content != self.subject.code.content(file)}

    @abstractmethod
    def change(self, choice: Choice, guard: Guard, overrides: Overrides, host: Edits, kernel: Edits) -> None: ...

    @abstractmethod
    def title(self, choice: Choice) -> str: ...

    @abstractmethod
    def reasoning(self, choice: Choice) -> dict[str, Any]:
        """The fields of the record that are this rewrite's own."""

    def expects(self, metric: Any, relation: Any, value: float = 1, of_baseline: bool = True) -> Condition:
        kernel = self.launch.kernel.name
        return Condition(metric=metric, relation=relation, value=value, of_baseline=of_baseline, kernel=kernel)
