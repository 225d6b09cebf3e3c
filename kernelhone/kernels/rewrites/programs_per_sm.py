"""Resizes a persistent grid, and with it the partial buffers, from one program per SM to several."""

import ast
import re

from kernelhone.evidence import Launch, Symbol
from kernelhone.kernels.change import Change
from kernelhone.kernels.host import Host
from kernelhone.kernels.moves import Choice, Move, Reasoning
from kernelhone.kernels.source import calls, stores
from kernelhone.kernels.subject import Place, Subject

NAME = "programs-per-sm"
_SM_COUNT = re.compile(r"multi_?processor_count")


def sm_count_variable(host: Host) -> str | None:
    """The variable that takes the device's SM count and reaches the grid. Buffers sized by it then follow."""
    if not any(host.kernel.depends(loop.iter, *calls(host.kernel.body, "program_id")) for loop in host.kernel.loops):
        return None
    # Programs that wait for each other must all be resident at once.
    if host.kernel.may_wait:
        return None
    function = Symbol(file=host.file, name=host.code[host.file].symbol_at(host.call.lineno))
    counters = {
        symbol.name
        for symbol in host.code.uses(function)
        if any(_SM_COUNT.search(ast.dump(node)) for node in host.code[symbol.file].symbols[symbol.name])
    }
    for statement in host.feeding(host.subscript):
        for node in ast.walk(statement):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                # `min(SM count, tiles)` is no count of SMs, and a multiple of it could exceed the tiles.
                text, (name,) = ast.unparse(node.value), stores(node.targets[0])
                counts = _SM_COUNT.search(text) or set(re.findall(r"\w+", text)) & counters
                if (
                    counts
                    and not calls(node.value, "min")
                    and host.definition(name) is statement
                    and host.first_use(name)
                ):
                    return name
    return None


class ProgramsPerSm(Move):
    rewrite, is_evident = NAME, True

    def __init__(self, subject: Subject, places: list[Place], variable: str) -> None:
        super().__init__(subject, places[0])
        self.places, self._variable = places, variable
        self.axes = {"programs_per_sm": [2, 3, 4, 6, 8, 12, 16]}
        self.guesses = [{"programs_per_sm": min(4, max(2, self.compiled.resident_programs))}]
        if len(places) == 1:
            self.vary_warps()

    @property
    def key(self) -> str:
        return f"{NAME} in {self.host.function.name}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        for host in (place.host for place in self.places):
            for launch in filter(host.covers, launches):
                return host.guard_terms(launch, host.first_use(self._variable) or host.statement, {self._variable})
        return None

    def change(self, choice: Choice, change: Change) -> None:
        factor = choice["programs_per_sm"]
        change.overrides.assign(self._variable, f"*= {factor}  # several programs per SM hide load latency")

    def title(self, choice: Choice) -> str:
        return f"{choice['programs_per_sm']} programs per SM{self.warps_title(choice)}"

    def reasoning(self, choice: Choice) -> Reasoning:
        factor = choice["programs_per_sm"]
        return Reasoning(
            bad_relation=(
                f"The grid is `{self._variable}`, the SM count, though {self.compiled.resident_programs} programs fit "
                "on an SM. Each waits for its own loads, row after row, and no other warp can cover the wait."
            ),
            preconditions=[
                f"Each program's share of the loop, and every partial buffer, is sized from `{self._variable}`",
                "No program waits for another",
            ],
            changed_relation=f"Work to slots: {factor} times the programs, each with 1/{factor} of the loop.",
            predicted_evidence=[self.expects("programs", ">"), self.expects("warps_in_flight", ">")],
            new_cost=f"{factor} times the bytes in partial buffers, and in the reduction that follows.",
            falsifier=self.expects("warps_in_flight", "<="),
        )


def find(subject: Subject) -> list[Move]:
    """Launches that share one count, such as the two arms of an `if`, make one move."""
    sharing: dict[tuple[ast.AST, str], list[Place]] = {}
    for place in subject.places:
        has_room = place.launch.programs < place.compiled.resident_programs * subject.device.sm_count
        if has_room and (variable := sm_count_variable(place.host)):
            sharing.setdefault((place.host.function, variable), []).append(place)
    return [ProgramsPerSm(subject, places, variable) for (_, variable), places in sharing.items()]
