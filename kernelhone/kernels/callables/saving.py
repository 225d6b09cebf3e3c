"""Saves a callable with its example inputs, and finds where its code comes from."""

import functools
import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelhone.errors import InputError

DRIVER = Path(__file__).with_name("run_callable.py")
Example = tuple[Any, ...] | dict[str, Any]
Inputs = Example | list[Example]


@dataclass
class Saved:
    """`own_names` are the functions and classes of `__main__` that `content` refers to."""

    content: bytes
    own_names: list[str]
    # The folder from which the callable's module is imported, unless that module is `__main__`.
    import_root: Path | None
    # The other modules whose functions and classes `content` refers to.
    modules: set[str]


class _NameFinder(pickle.Pickler):
    def __init__(self, tensor_type: type) -> None:
        super().__init__(io.BytesIO())
        self._tensor_type = tensor_type
        self.names: list[str] = []
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if inspect.isclass(value) or inspect.isfunction(value):
            if value.__module__ == "__main__":
                self.names.append(value.__qualname__.partition(".")[0])
            else:
                self.modules.add(str(value.__module__))
        return "tensor" if isinstance(value, self._tensor_type) else None


def _import_root(function: Callable[..., Any]) -> Path | None:
    while isinstance(function, functools.partial):
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    name = str(getattr(owner, "__module__", "")).partition(".")[0]
    module = sys.modules.get(name)
    places = [*getattr(module, "__path__", []), getattr(module, "__file__", None)]
    return Path(places[0]).resolve().parent if places[0] and name != "__main__" else None


def save(function: Callable[..., Any], inputs: Inputs | None) -> Saved:
    examples = inputs if isinstance(inputs, list) else [inputs]
    if not examples or not all(isinstance(example, tuple | dict) for example in examples):
        raise InputError(
            "a callable needs `inputs`: a tuple of arguments, a dict of keyword arguments, or a list of those",
            "For one argument, write inputs=(x,).",
        )
    # The caller has imported torch to make the inputs. Its format keeps tensors that share memory together.
    torch = importlib.import_module("torch")
    calls = [((), example) if isinstance(example, dict) else (example, {}) for example in examples]
    finder, content = _NameFinder(torch.Tensor), io.BytesIO()
    try:
        finder.dump((function, calls))
        torch.save((function, calls), content)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"the callable and its inputs cannot be saved for another process: {error}",
            "Define the callable with `def` or `class` at the top level of a file or a cell.",
        ) from None
    return Saved(content.getvalue(), finder.names, _import_root(function), finder.modules)
