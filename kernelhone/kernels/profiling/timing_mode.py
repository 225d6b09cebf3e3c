"""Chooses what the end-to-end gate times: steps of a loop, calls of a benchmark, a printed figure or the command."""

import re
import statistics
from collections import Counter

from kernelhone.errors import InputError
from kernelhone.evidence import Clock, Line, StepPoint, Symbol
from kernelhone.kernels.profiling.sites import SiteFinder, find_named
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import span
from kernelhone.sandbox.protocol import Trace
from kernelhone.settings import Settings

MIN_STEPS = 4
# A workload that had to be stopped is timed on this share of the steps that were seen, or on this many.
_TIMED_SHARE, _TIMED_STEPS = 0.25, 20
COMMAND = Clock(mode="command", description="the command from its first launch to its end, less compilation")


def read_metric(pattern: str, output: str) -> float | None:
    """The median of the figures printed, so that a slow first step does not count."""
    try:
        figures = [
            float(re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)) for text in re.findall(pattern, output, re.MULTILINE)
        ]
    except ValueError:
        return None
    return statistics.median(figures) if figures and min(figures) > 0 else None


def _entry(root: Symbol, kind: str) -> StepPoint:
    return StepPoint(symbol=Symbol(file=root.file, name=f"{root.name}.forward") if kind == "autograd" else root)


class TimingMode:
    """Lists the loops and functions that may be a step. The capturing run counts them, and `clock` then picks."""

    def __init__(self, code: Codebase, finder: SiteFinder, traces: list[Trace], settings: Settings) -> None:
        self._code, self._settings = code, settings
        launches = [launch for trace in traces for launch in trace.launches]
        replays = [replay for trace in traces for replay in trace.replays]
        self._launches = sum(launch.count for launch in launches)
        self._benched = sum(trace.benched for trace in traces)
        # For each way in which work is launched: its weight, and the loops around it, outermost first.
        self._chains: Counter[tuple[StepPoint, ...]] = Counter()
        if settings.step:
            self._chains[(StepPoint(symbol=find_named(code, traces, "--step", settings.step)),)] = 1
        elif 2 * sum(replay.count for replay in replays) > self._launches:
            for replay in replays:
                self._chains[self._loops(replay.stack)] += replay.count
        else:
            entries: Counter[tuple[StepPoint, ...]] = Counter()
            for launch in launches:
                root, kind, depth, _ = finder.root_of(launch)
                if loops := self._loops(launch.stack[:depth]):
                    self._chains[loops] += launch.count
                elif kind != "launch":
                    entries[(_entry(root, kind),)] += launch.count
            for fusion, (root, kind, depth, _) in finder.eager_roots():
                if loops := self._loops(fusion.stack[:depth]):
                    self._chains[loops] += fusion.saved_bytes
                else:
                    entries[(_entry(root, kind),)] += fusion.saved_bytes
            # Where the loop is a library's, the calls of the sites themselves are the steps.
            if not launches:
                entries.update((StepPoint(symbol=symbol),) for symbol in finder.named)
            self._chains = self._chains or entries
        self.marks = list(dict.fromkeys(mark for chain in self._chains for mark in chain))

    def _loops(self, stack: list[Line]) -> tuple[StepPoint, ...]:
        marks = []
        for frame in stack:
            source = self._code[frame.file]
            symbol = Symbol(file=frame.file, name=source.symbol_at(frame.line))
            loops = enumerate(source.loops(symbol.name))
            marks += [StepPoint(symbol=symbol, loop=number) for number, loop in loops if frame.line in span(loop)]
        return tuple(marks)

    def clock(self, counts: dict[int, int], was_stopped: bool) -> Clock:
        """Chooses what to time, given how often each of `marks` ran."""
        settings = self._settings
        repeats = {mark: counts.get(number, 0) for number, mark in enumerate(self.marks)}
        heavy_chains = [chain for chain, weight in self._chains.items() if 50 * weight >= self._chains.total()]
        outermost = (next((mark for mark in chain if repeats[mark] >= MIN_STEPS), None) for chain in heavy_chains)
        marks = list(dict.fromkeys(filter(None, outermost)))
        steps, locations = sum(repeats[mark] for mark in marks), ", ".join(map(self._describe, marks[:3]))
        if settings.metric:
            description = f"the figure `{settings.metric}` ({settings.goal} is better)"
            stopping = {"marks": marks, "steps": steps, "is_stopped": True} if was_stopped else {}
            return Clock.model_validate({"mode": "metric", "description": description} | stopping)
        if not settings.step and 2 * self._benched > self._launches:
            return Clock(mode="calls", description="wall time per call of what the script hands to `do_bench`")
        if settings.step and not marks:
            raise InputError(
                f"--step {settings.step} ran {repeats[self.marks[0]]} times; timing needs {MIN_STEPS} or more"
            )
        if not marks:
            return COMMAND
        if was_stopped:
            steps = min(steps, max(_TIMED_STEPS, int(steps * _TIMED_SHARE)))
        description = f"{'the first ' if was_stopped else ''}{steps} steps of {locations}, less warm-up"
        return Clock(mode="steps", description=description, marks=marks, steps=steps, is_stopped=was_stopped)

    def _describe(self, mark: StepPoint) -> str:
        if mark.loop is None:
            return f"`{mark.symbol.name}`"
        loop = self._code[mark.symbol.file].loops(mark.symbol.name)[mark.loop]
        return f"the loop at {mark.symbol.file}:{loop.lineno}"
