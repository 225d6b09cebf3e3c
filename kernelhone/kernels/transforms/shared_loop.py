"""Shares the iterations of a loop among several programs, which take them in turn and so read side by side."""

import ast

from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.source.ast_builders import changed, expression, replaced, statements, times


def share_of(loop: Loop, number: str, count: str) -> list[ast.stmt]:
    """The loop as the program with that number runs it, where there are `count` programs. Both are code."""
    start, stop, step = loop.bounds
    first = (f"{ast.unparse(start)} + " if loop.start.formula != 0 else "") + times(number, step)
    bounds = changed(loop.call, args=[expression(first), stop, expression(times(count, step))])
    if loop.is_unrolled:
        bounds = changed(bounds, func=ast.Name("range", ast.Load()))
    skips, advances = [], {}
    for name, advance in loop.inductions.items():
        skips += statements(f"{name} += {times(number, advance.value)}")
        advances[advance] = changed(advance, value=expression(times(count, advance.value)))
    return [*skips, changed(replaced(loop.node, advances), iter=bounds)]
