"""The workload of a KernelBench problem: its module's forward, on its own inputs, with no gradients."""

import importlib
from typing import Any

import torch

COMPILED = False
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 60 if DEVICE == "cuda" else 4


def load() -> tuple[Any, list[Any]]:
    problem = importlib.import_module("model_new")

    def placed(values: list[Any]) -> list[Any]:
        return [value.to(DEVICE) if isinstance(value, torch.Tensor) else value for value in values]

    torch.manual_seed(0)
    return problem.ModelNew(*placed(problem.get_init_inputs())).to(DEVICE), placed(problem.get_inputs())


def step(model: Any, inputs: list[Any]) -> None:
    """The step that is timed. It lies outside the module, where torch.compile cannot take it in."""
    model(*inputs)


def main() -> None:
    model, inputs = load()
    model = torch.compile(model) if COMPILED else model
    with torch.no_grad():
        for _ in range(STEPS):
            step(model, inputs)


if __name__ == "__main__":
    main()
