"""The places in host code where a number can be given another value."""

import ast
from dataclasses import dataclass

from kernelhone.evidence import Symbol
from kernelhone.kernels.source.module import Function
from kernelhone.sandbox.protocol import AutotuneConfig

OPTIONS = ("num_warps", "num_stages")


@dataclass(frozen=True)
class Anchor:
    """The statement of a function before which a guard can be tested. `conditions` must be part of that guard."""

    function: Function
    statement: ast.stmt
    conditions: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Place:
    """Where a number is set, and its present value. Code that runs on import has no `anchor`, and takes no guard."""

    name: str
    value: int
    file: str
    anchor: Anchor | None

    @property
    def line(self) -> int:
        assert self.anchor
        return self.anchor.statement.lineno


@dataclass(frozen=True, eq=False)
class Variable(Place):
    """A local variable, or with `dictionary`, an entry of one. It is set again just before it is first read."""

    dictionary: str = ""
    # The number that it was given, if it only ever gets one of a few that are written out.
    literal: ast.Constant | None = None
    is_computed: bool = False


@dataclass(frozen=True, eq=False)
class Expression(Place):
    """An expression, in each spot where it stands for this number. `stale` holds what is built from it on import."""

    nodes: tuple[ast.expr, ...]
    stale: tuple[Symbol, ...] = ()

    @property
    def line(self) -> int:
        return self.nodes[0].lineno


@dataclass(frozen=True, eq=False)
class Keyword(Place):
    """An argument that the launch does not spell out. It has its default, or comes from a `**dictionary`."""

    call: ast.Call


@dataclass(frozen=True, eq=False)
class Bypass(Place):
    """An entry of an autotuner's only configuration. A second launch passes it directly."""

    call: ast.Call
    tuner: ast.expr


@dataclass(frozen=True, eq=False)
class Autotuner:
    """An autotuner's list of configurations, as written and as built, and the one that it chose."""

    written: ast.expr
    configs: list[AutotuneConfig]
    chosen: AutotuneConfig


@dataclass(frozen=True, eq=False)
class ConfigEntry(Place):
    """An entry of the configuration that an autotuner chose. Other values go into a new configuration."""

    autotuner: Autotuner


@dataclass(frozen=True)
class Constant:
    """A number that was seen to steer the site's launches. All its places take the same value."""

    name: str
    places: tuple[Place, ...]
    # Whether it decides which launches are made, and not only their arguments.
    changes_the_sequence: bool = False
    # If it is a threshold, the value that sends the captured call the other way.
    crossing: int | None = None

    @property
    def value(self) -> int:
        return self.places[0].value


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a statement."""
    found = [getattr(statement, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in found if block and isinstance(block, list)]


def earliest(block: list[ast.stmt], nodes: list[ast.AST]) -> ast.stmt:
    """The last statement of a function's body, at any depth, before which code runs ahead of all the nodes."""
    first, *others = [statement for statement in block if not {*nodes}.isdisjoint(ast.walk(statement))]
    if not (others or first in nodes or isinstance(first, Function)):
        for inner in blocks_of(first):
            if {*nodes} <= {node for statement in inner for node in ast.walk(statement)}:
                # Nothing can stand between an `if` and its `elif`.
                found = earliest(inner, nodes)
                return first if found.col_offset == first.col_offset else found
    return first


def is_settled(function: Function, name: str, statement: ast.stmt) -> bool:
    """Whether the function assigns the name only before that statement."""
    return all(
        node.lineno < statement.lineno
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)
    )
