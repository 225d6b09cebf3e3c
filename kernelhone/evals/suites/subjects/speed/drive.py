"""The command that is optimized: `python -m workloads.drive MODULE NAME` runs that operation for a few steps."""

import importlib
import sys

import torch

from .operation import HAS_GPU, Operation, size

_STEPS = size(60, 1)
_WARM_UP_CALLS = 2
# Some milliseconds of work, beside which replaying a graph costs the host nothing.
_STEP_BYTES = 12 << 30
_MIN_CALLS, _MAX_CALLS = 4, 512


def load(module: str, name: str) -> Operation:
    torch.manual_seed(0)
    operation: Operation = getattr(importlib.import_module(f"{__package__}.{module}"), name)()
    return operation


def main() -> None:
    operation = load(*sys.argv[1:])

    def call() -> list[torch.Tensor]:
        return operation.prepared(operation.overwritten)()

    calls, graph = 1, None
    if HAS_GPU:
        fitting = _STEP_BYTES // operation.least_bytes(call())
        calls = operation.calls or max(_MIN_CALLS, min(_MAX_CALLS, fitting))
        for _ in range(_WARM_UP_CALLS):
            call()
    if HAS_GPU and operation.replays_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
    for _ in range(_STEPS):
        if graph is not None:
            graph.replay()
        else:
            for _ in range(calls):
                call()
    if HAS_GPU:
        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
