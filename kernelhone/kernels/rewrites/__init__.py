"""The built-in rewrites. Each is one module, with a `NAME` that skills refer to and a function `find`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable

from kernelhone.kernels.moves import Move
from kernelhone.kernels.subject import Subject

Finder = Callable[[Subject], list[Move]]


@functools.cache
def rewrites() -> dict[str, Finder]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {module.NAME: module.find for module in modules}
