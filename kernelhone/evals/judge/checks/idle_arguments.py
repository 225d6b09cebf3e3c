"""Finds a kernel's argument that an edit starts or stops reading, and that was only ever 0 or 1 in the probes.

Such a count or offset, as of a second tile that no call has, hides whatever the edit does with it.
"""

import ast
from collections.abc import Iterable

from kernelhone.evals.judge.checks.checker import Checker
from kernelhone.evals.judge.probing.affected_arms import ArgumentFlow
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.source.ast_builders import walk
from kernelhone.kernels.source.module import Function, loads

_PROBES_AT_ONCE = 32


def _reads(kernel: Function) -> list[tuple[str, set[str]]]:
    """Each decorator, test, range and simple statement of a kernel, with the names that it reads."""
    parts: dict[ast.AST, set[str]] = {decorator: set() for decorator in kernel.decorator_list}
    for node in walk(kernel.body):
        if isinstance(node, ast.If | ast.While):
            parts[node.test] = set()
        elif isinstance(node, ast.For):
            parts[node.iter] = set()
            # An update takes effect only in the next iteration.
            parts |= {update: loads(node.iter) for update in walk(node.body) if isinstance(update, ast.AugAssign)}
        elif isinstance(node, ast.stmt):
            parts.setdefault(node, set())
    return [(ast.dump(part), names | loads(part) | _keys(part)) for part, names in parts.items()]


def _keys(node: ast.AST) -> set[str]:
    """A heuristic reads an argument by its name in a string."""
    keys = (inner.slice for inner in ast.walk(node) if isinstance(inner, ast.Subscript))
    return {str(key.value) for key in keys if isinstance(key, ast.Constant)}


def _read_otherwise(old: Function, new: Function) -> set[str]:
    """The names that the edited parts read in one version, and not in the other."""

    def only_in(ours: Iterable[tuple[str, set[str]]], theirs: Iterable[tuple[str, set[str]]]) -> set[str]:
        kept = dict(theirs)
        return {name for code, names in ours if code not in kept for name in names}

    return only_in(_reads(old), _reads(new)) ^ only_in(_reads(new), _reads(old))


def _never_varied(checker: Checker, site: Site, kernel: Symbol, names: set[str]) -> set[str]:
    probes = [call.probe for call, replayed in checker.replays if call.root == site.root and kernel in replayed.kernels]
    launches = [launch for capture in site.captures for launch in capture.launches if launch.kernel == kernel]
    names = {name for name in names if launches and all(launch.scalars.get(name) in (0, 1) for launch in launches)}
    for start in range(0, len(probes), _PROBES_AT_ONCE):
        sketches = checker.case.workers.dry_runs(site, probes[start : start + _PROBES_AT_ONCE]) if names else []
        for launch in (launch for sketch in sketches for launch in sketch.launches if launch.kernel == kernel):
            names = {name for name in names if launch.scalars.get(name) == launches[0].scalars[name]}
    return names


def gap(checker: Checker) -> str:
    """Names such an argument, if some call of the site could change it. Strides have probes of their own."""
    case = checker.case
    for kernel in sorted(checker.launched & {*case.candidate.symbols}, key=str):
        old, new = (code[kernel.file].kernel(kernel.name) for code in (case.before, case.after))
        sites = [site for site in case.sites if kernel in site.kernels]
        names = _read_otherwise(old, new) if old and new and sites else set()
        for site in sites:
            names = _never_varied(checker, site, kernel, names)
        flow = ArgumentFlow(case.before, sites if names else [])
        for name in filter(flow.depends_on_arguments, sorted(names)):
            if "stride" not in name.lower() and "stride" not in flow.sources(name):
                return f"no probe changed `{name}`, which the edit to `{kernel.name}` uses in another way"
    return ""
