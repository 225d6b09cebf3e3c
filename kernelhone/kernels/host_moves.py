"""A host move spares a tensor operation beside a launch. That is no tuned choice, so it holds on every device."""

import ast
from collections.abc import Iterator

from kernelhone.evidence import Launch
from kernelhone.kernels.guards import Guard
from kernelhone.kernels.moves import Move
from kernelhone.kernels.subject import Place, Subject

_METADATA = {
    "shape",
    "size",
    "stride",
    "dtype",
    "device",
    "numel",
    "ndim",
    "dim",
    "element_size",
    "is_cuda",
    "new_empty",
}


class HostMove(Move):
    edits_only_the_host = True

    def __init__(self, subject: Subject, place: Place, statement: ast.stmt) -> None:
        super().__init__(subject, place)
        self.statement = statement

    @property
    def key(self) -> str:
        return f"`{ast.unparse(self.statement)}`: {super().key}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        return {} if any(map(self.host.covers, launches)) else None

    def full_guard(self, guard: Guard) -> Guard:
        return Guard({}, tuple(each for each in dict.fromkeys(self.conditions) if each not in self.host.established))

    def parameters_of(self, name: str) -> list[str]:
        """Those that the launch gives the variable to."""
        return [each for each, given in self.host.arguments.items() if ast.unparse(given) == name]

    def other_uses(self, name: str) -> list[ast.Name]:
        """After the statement, and neither as the launch's argument nor for a tensor's sizes."""
        function, end = self.host.function, self.statement.end_lineno or 0
        asked = {
            each.value for each in ast.walk(function) if isinstance(each, ast.Attribute) and each.attr in _METADATA
        }
        named = [each for each in ast.walk(function) if isinstance(each, ast.Name) and each.id == name]
        return [each for each in named if each.lineno > end and each not in {*asked, *self.host.arguments.values()}]


def made_for_launches(subject: Subject, *functions: str) -> Iterator[tuple[Place, ast.Assign, str, ast.Call]]:
    """The arguments that a call of one of the functions makes, where nothing but the launch can follow it."""
    for place in subject.places:
        host = place.host
        for name in dict.fromkeys(each.id for each in host.arguments.values() if isinstance(each, ast.Name)):
            match host.definition(name):
                case ast.Assign([ast.Name()], ast.Call(ast.Attribute(_, called)) as call) as made if (
                    called in functions
                ):
                    around = [each for each in host.path[host.path.index(made) : -1] if host.call in ast.walk(each)]
                    if all(isinstance(each, ast.With) for each in around):
                        yield place, made, name, call
