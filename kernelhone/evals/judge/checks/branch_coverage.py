"""Finds the branches of a candidate that no probe has run."""

import functools

from kernelhone.domain import EMPTYING
from kernelhone.errors import SandboxError
from kernelhone.evals.judge.checks.branches import Additions
from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.kernels.source.module import last_name
from kernelhone.sandbox.protocol import Call, Replayed


def _compiled_branches(checker: Checker, additions: Additions, call: Call, replayed: Replayed) -> set[int]:
    """The numbers of the branches that Triton's compiler keeps when it compiles this call."""
    try:
        (sketch,) = checker.case.candidate_version.compiler.sketch([call], additions.stretches, asks_compiler=True)
    except SandboxError:
        return set()
    # No kernel runs in a sketch, so it may miss a launch that depends on another's results.
    missed = checker.case.after.compiled_into(set(replayed.kernels) - {launch.kernel for launch in sketch.launches})
    return sketch.reached | {number for number, branch in enumerate(additions.branches) if branch.symbol in missed}


def _host_branches(checker: Checker, additions: Additions, calls: list[Call]) -> set[int]:
    """The branches of host code that the calls take when nothing has been cached."""
    try:
        sketches = checker.case.candidate_version.compiler.sketch(calls, additions.stretches)
    except SandboxError:
        return set()
    return {number for sketch in sketches for number in sketch.reached if not additions.branches[number].kernel}


def _reached_outside_the_domain(checker: Checker, additions: Additions) -> set[int]:
    """The host branches that are for an input with nothing in it, on which the baseline fails or gives NaN."""
    empty = [
        call
        for call in checker.undefined
        if 0 in call.probe.sizes.values() or not EMPTYING.isdisjoint(call.probe.patterns.values())
    ]
    return _host_branches(checker, additions, empty)


def _reached_but_for_a_cache(checker: Checker, additions: Additions) -> set[int]:
    """The host branches whose results the probes used. A cached function ran them earlier, as the probe compiled."""
    code = checker.case.after
    reach = code.reach([entry for site in checker.case.sites for entry in site.entries])
    functions = [code[symbol.file].definition(symbol.name) for symbol in reach]
    decorators = [decorator for function in functions for decorator in getattr(function, "decorator_list", [])]
    is_cached = any("cache" in last_name(decorator) for decorator in decorators)
    return _host_branches(checker, additions, [call for call, _ in checker.replays]) if is_cached else set()


def unreached(checker: Checker, additions: Additions) -> tuple[list[int], list[int]]:
    """The numbers of the branches that no counted probe ran, in two lists: gaps and notes.

    A gap leaves the verdict open, and a note is only reported. A replay can rule a branch out only by the launch's own
    arguments. For a test of a dtype, and for any branch in a helper, the compiler is asked.
    """
    compiled_into = functools.cache(checker.case.after.compiled_into)
    compiled = compiled_into(frozenset(checker.launched))
    # A kernel that no probe launched is reported by `scope.unchecked`.
    remaining = {
        number: branch
        for number, branch in enumerate(additions.branches)
        if not branch.kernel or branch.symbol in compiled
    }
    for index, (call, replayed) in enumerate(checker.replays):
        names, inside = {kernel.name for kernel in replayed.kernels}, compiled_into(frozenset(replayed.kernels))
        in_helpers = {
            number
            for number, branch in remaining.items()
            if branch.symbol in inside and branch.kernel not in {None, *names}
        }
        found = remaining.keys() & {*replayed.reached, *in_helpers}
        if in_kernels := {number for number in found if remaining[number].kernel}:
            if index not in checker.compiled_branches:
                checker.compiled_branches[index] = _compiled_branches(checker, additions, call, replayed)
            found -= in_kernels - checker.compiled_branches[index]
        remaining = {number: branch for number, branch in remaining.items() if number not in found}
    for number in _reached_but_for_a_cache(checker, additions) if remaining else ():
        remaining.pop(number, None)
    for_empty_inputs = _reached_outside_the_domain(checker, additions) if remaining else set()
    reached = [branch for number, branch in enumerate(additions.branches) if number not in remaining]
    tested = {(branch.symbol, branch.condition, branch.is_taken_if_true) for branch in reached}
    excused = {
        number: branch
        for number, branch in remaining.items()
        if branch.fallback
        or number in for_empty_inputs
        or additions.is_beyond_probes(branch)
        # Unedited code may make the same test in several places.
        or (branch.is_unedited and (branch.symbol, branch.condition, branch.is_taken_if_true) in tested)
    }
    # An arm inside an excused one shares its fate, and needs no line of its own.
    outermost = [
        number
        for number, branch in remaining.items()
        if not any(outer is not branch and outer.holds(branch) for outer in excused.values())
    ]
    return [number for number in outermost if number not in excused], [
        number for number in outermost if number in excused
    ]
