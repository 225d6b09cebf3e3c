"""Finds which places steer which launches, by changing each number and running the host code again.

The grid, the buffers and the heuristics then follow a number by the author's own code, however that is spelled.
"""

import contextlib
import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelhone.errors import DeclinedError
from kernelhone.evidence import Capture, Launch, Line, Probe, Symbol
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.constants import in_functions
from kernelhone.kernels.constants.at_launches import LaunchPlaces
from kernelhone.kernels.constants.places import OPTIONS, Constant, Expression, Place
from kernelhone.kernels.constants.writing import written
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.measure.host_runs import Edit
from kernelhone.kernels.source.module import calls, is_launch
from kernelhone.sandbox.protocol import CompiledLaunch, HostRun

# A kernel, and the line that launches it.
Statement = tuple[Symbol, Line | None]


def statement_of(launch: Launch) -> Statement:
    return launch.kernel, launch.caller


@dataclass
class Effect:
    """What changed with a number: the arguments of each launch, the grids, or which launches are made at all."""

    arguments: dict[Statement, set[str]] = field(default_factory=dict)
    grids: set[Statement] = field(default_factory=set)
    changes_the_sequence: bool = False

    @property
    def statements(self) -> set[Statement]:
        return self.arguments.keys() | self.grids


def _numbers(launch: CompiledLaunch) -> dict[str, int]:
    return launch.scalars | launch.options


def _effect(before: HostRun, after: HostRun) -> Effect | None:
    # Host code that reads a kernel's results may fail in any dry run.
    if after.fault and (not before.fault or len(after.launches) < len(before.launches)):
        return None
    if [launch.kernel for launch in before.launches] != [launch.kernel for launch in after.launches]:
        counts = Counter(launch.kernel for launch in after.launches)
        counts.subtract(launch.kernel for launch in before.launches)
        moved = {statement_of(launch) for launch in before.launches if counts[launch.kernel]}
        return Effect(grids=moved, changes_the_sequence=True)
    effect = Effect()
    for old, new in zip(before.launches, after.launches, strict=True):
        if names := {name for name, _ in _numbers(new).items() - _numbers(old).items()}:
            effect.arguments.setdefault(statement_of(old), set()).update(names)
        if old.grid != new.grid:
            effect.grids.add(statement_of(old))
    return effect if effect.statements else None


@dataclass
class Found:
    """A site's tunable numbers: those of one launch each, by the kernel's name for them, and all the others."""

    of_launches: dict[Statement, dict[str, Constant]] = field(default_factory=dict)
    of_the_host: list[tuple[Constant, Statement]] = field(default_factory=list)


class Experiments:
    """The experiments on one captured call. Launches that `found` already has are left out."""

    def __init__(self, site_view: SiteView, capture: Capture, found: Found) -> None:
        self._site_view, self._code, self._probe, self._found = (
            site_view,
            site_view.code,
            Probe(capture=capture.id),
            found,
        )
        self._before = site_view.host_runs.unchanged(self._probe)
        self._launches = {
            statement_of(launch): LaunchPlaces(self._code, launch, kernel)
            for launch in {statement_of(launch): launch for launch in reversed(self._before.launches)}.values()
            if launch.caller and statement_of(launch) not in found.of_launches
            if (kernel := Kernel.find(self._code, launch.kernel))
        }

    def run(self) -> None:
        if not self._launches:
            return
        self._found.of_launches |= {statement: {} for statement in self._launches}
        for statement, launch in self._launches.items():
            for entry in launch.in_the_autotuner(self._site_view.reach):
                self._found.of_launches[statement][entry.name] = Constant(entry.name, (entry,))
        at_calls = [place for launch in self._launches.values() for place in launch.at_the_call()]
        variables, thresholds = self._in_functions()
        self._sort(self._effects([*variables, *at_calls]))
        missing = [
            place
            for statement, launch in self._launches.items()
            for name in launch.tunable.keys() - self._found.of_launches[statement].keys()
            for place in launch.on_import(name)
        ]
        self._sort(self._effects(list(filter(self._may_edit, missing))))
        crossed = self._changed([(limit.places[0], limit.crossing or 0) for limit in thresholds])
        for limit in thresholds:
            if (effect := crossed.get(limit.places[0])) and effect.changes_the_sequence:
                statements = [statement for statement in self._launches if statement in effect.statements]
                self._found.of_the_host.append((limit, [*statements, *self._launches][0]))
        self._tie_namesakes()

    def _in_functions(self) -> tuple[list[Place], list[Constant]]:
        variables: list[Place] = []
        thresholds: list[Constant] = []
        for frame in self._before.frames:
            source = self._code[frame.function.file]
            function = source.function_at(frame.function.line)
            # A nested function is a grid or a hook, which only follows the numbers.
            if function and function is source.definition(source.symbol_at(function.lineno)):
                passed = {
                    name for launch in self._launches.values() if launch.function is function for name in launch.passed
                }
                variables += filter(self._may_edit, in_functions.variables(function, frame, passed))
                thresholds += [
                    limit for limit in in_functions.thresholds(function, frame) if self._may_edit(limit.places[0])
                ]
        return variables, thresholds

    def _may_edit(self, place: Place) -> bool:
        """Whether the judge could check an edit there. It cannot if code outside the site depends on it."""
        source, site_view = self._code[place.file], self._site_view
        symbol = Symbol(file=place.file, name=source.symbol_at(place.line))
        is_root = symbol.file == site_view.site.root.file and f"{symbol.name}.".startswith(
            f"{site_view.site.root.name}."
        )
        launches = place.anchor and any(map(is_launch, calls(place.anchor.function)))
        return symbol in site_view.reach and bool(is_root or launches or self._code.users(symbol) <= site_view.reach)

    def _effects(self, places: list[Place]) -> dict[Place, Effect]:
        """The effect of doubling each number or, where that has none, of halving it."""
        found = self._changed([(place, 2 * place.value) for place in places])
        found |= self._changed(
            [(place, place.value // 2) for place in places if place not in found and place.value > 1]
        )
        # One block may cover the whole size, so that the grid follows only a much smaller one.
        unfollowed = [place for place, effect in found.items() if effect.arguments and not effect.grids]
        small = self._changed([(place, max(1, place.value // 64)) for place in unfollowed if place.name not in OPTIONS])
        found |= {place: effect for place, effect in small.items() if effect.grids and not effect.changes_the_sequence}
        return {place: found[place] for place in places if place in found}

    def _changed(self, changes: list[tuple[Place, int]]) -> dict[Place, Effect]:
        edits = {}
        for place, value in changes:
            with contextlib.suppress(DeclinedError):
                sources = written(self._code, {place: value}, Guard(), None, "variant")
                edits[place] = Edit(sources, place.stale if isinstance(place, Expression) else ())
        runs = self._site_view.host_runs.changed(self._probe, list(edits.values()))
        effects = {place: run and _effect(self._before, run) for place, run in zip(edits, runs, strict=True)}
        return {place: effect for place, effect in effects.items() if effect}

    def _sort(self, effects: dict[Place, Effect]) -> None:
        """Gives each launch the best place for each of its numbers, and keeps the other places as the host's."""
        seen = set[object]()
        # Where the grid follows one place and not another, only the first is of use.
        for place, effect in sorted(effects.items(), key=lambda pair: not pair[1].grids):
            statements = [statement for statement in self._launches if statement in effect.statements]
            is_of_one_launch = statements and len(effect.statements) == 1 and not effect.changes_the_sequence
            if is_of_one_launch and (name := self._parameter(place, effect, statements[0])):
                self._add_to_launch(statements[0], name, place, effect)
            elif (statements or effect.changes_the_sequence) and self._may_stand_alone(place, effect):
                key = (frozenset(effect.statements), frozenset().union(*effect.arguments.values()))
                if key not in seen:
                    seen.add(key)
                    constant = Constant(place.name, (place,), effect.changes_the_sequence)
                    self._found.of_the_host.append((constant, [*statements, *self._launches][0]))

    def _parameter(self, place: Place, effect: Effect, statement: Statement) -> str:
        """The launch's tunable parameter that takes the place's value, if there is one."""
        tunable = self._launches[statement].tunable
        names = [name for name in sorted(effect.arguments.get(statement, ())) if tunable.get(name) == place.value]
        return place.name if place.name in names else next(iter(names), "")

    def _may_stand_alone(self, place: Place, effect: Effect) -> bool:
        """Whether the number has a fitting name, and sizes no tile that must hold a whole row or head."""
        for statement, names in effect.arguments.items():
            launch = self._launches.get(statement)
            if launch and any(launch.kernel.shapes_tiles(name) and name not in launch.tunable for name in names):
                return False
        return bool(in_functions.DIVIDES_WORK.search(place.name))

    def _add_to_launch(self, statement: Statement, name: str, place: Place, effect: Effect) -> None:
        launch, known = self._launches[statement], self._found.of_launches[statement]
        if not (name in OPTIONS or effect.grids or launch.is_walked(name)):
            return
        if (anchor := place.anchor) and anchor.function is launch.function:
            # The second launch of a bypass is a copy of the call as it is written now.
            is_in_a_bypassed_call = launch.launch.sole_config and isinstance(place, Expression)
            if is_in_a_bypassed_call or not launch.is_chosen_by(anchor.statement):
                return
            anchor = dataclasses.replace(anchor, conditions=anchor.conditions + launch.conditions)
        known.setdefault(name, Constant(name, (dataclasses.replace(place, anchor=anchor),)))

    def _tie_namesakes(self) -> None:
        """Kernels that hand on a result for each block must agree on its size, so equal sizes also move together."""
        alike = defaultdict[tuple[str, int], list[tuple[Constant, Statement]]](list)
        for constant, statement in self._block_sizes():
            alike[constant.name, constant.value].append((constant, statement))
        for (name, _), group in alike.items():
            if len({statement[0] for _, statement in group}) > 1:
                places = tuple(constant.places[0] for constant, _ in group)
                self._found.of_the_host.append((Constant(name, places), group[0][1]))

    def _block_sizes(self) -> Iterator[tuple[Constant, Statement]]:
        for statement, launch in self._launches.items():
            for name, constant in self._found.of_launches[statement].items():
                if launch.kernel.shapes_tiles(name) and constant.places[0].anchor:
                    yield constant, statement


_known = weakref.WeakKeyDictionary[SiteView, Found]()


def find_constants(site_view: SiteView) -> Found:
    """The site's tunable numbers. They are found once for each view."""
    if site_view not in _known:
        found = Found()
        for capture in site_view.site.captures:
            if any(statement_of(launch) not in found.of_launches for launch in site_view.launches[capture.id]):
                Experiments(site_view, capture, found).run()
        _known[site_view] = found
    return _known[site_view]
