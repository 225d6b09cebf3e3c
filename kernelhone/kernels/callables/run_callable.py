"""Calls a saved callable on its saved examples, step after step. It runs in the workload's Python."""

import importlib
import os
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_STEPS_ON_A_GPU, _STEPS_ON_THE_CPU = 100, 3


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def main(saved: str, folder: str, module: str = "", *additions: str) -> None:
    """`folder` goes on the import path, and `module` holds what the caller had defined in `__main__`.

    `additions` are the caller's own entries of the import path, among which "..." stands for Python's.
    """
    usual, path = sys.path[1:], [os.getcwd(), os.path.abspath(folder)]
    for entry in additions or ["..."]:
        path += usual if entry == "..." else [os.path.abspath(entry)]
    sys.path[:] = dict.fromkeys(path)
    if module:
        definitions = vars(importlib.import_module(module))
        sys.modules["__main__"].__getattr__ = definitions.__getitem__  # type: ignore[method-assign]
    function, examples = torch.load(saved, weights_only=False)
    owner = getattr(function, "__self__", function)
    leaves = _tensors(examples) + (list(owner.parameters()) if isinstance(owner, torch.nn.Module) else [])
    gradients: dict[int, list[torch.Tensor]] = {}
    for _ in range(_STEPS_ON_A_GPU if torch.cuda.is_available() else _STEPS_ON_THE_CPU):
        for index, (args, kwargs) in enumerate(examples):
            if outputs := [output for output in _tensors(function(*args, **kwargs)) if output.requires_grad]:
                if index not in gradients:
                    gradients[index] = [torch.randn_like(output) for output in outputs]
                torch.autograd.backward(outputs, gradients[index])
                for leaf in leaves:
                    leaf.grad = None


if __name__ == "__main__":
    main(*sys.argv[1:])
