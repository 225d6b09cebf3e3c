"""What a process of a distributed job says of it: its rank, the number of ranks, and its collectives."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# The methods of a process group, each with the name that `torch.distributed` gives it.
_COLLECTIVES = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("allgather", "_allgather_base", "allgather_into_tensor_coalesced"), "all_gather"),
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"), "reduce_scatter"),
    **dict.fromkeys(("alltoall", "alltoall_base"), "all_to_all"),
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv", "barrier")},
}


def _number(variables: tuple[str, ...]) -> int | None:
    return next((int(value) for name in variables if (value := os.environ.get(name, "")).isdigit()), None)


def rank() -> int | None:
    return _number(_RANKS)


def world_size() -> int:
    distributed = sys.modules["torch"].distributed
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_initialized else _number(_WORLD_SIZES) or 1


def watch_collectives(note: Callable[[str], None]) -> None:
    torch = sys.modules["torch"]

    def watch(owner: Any, attribute: str, name: str) -> None:
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(name)
            return original(*args, **kwargs)

        setattr(owner, attribute, noted)

    if torch.distributed.is_available():
        for method in filter(functools.partial(hasattr, torch.distributed.ProcessGroup), _COLLECTIVES):
            watch(torch.distributed.ProcessGroup, method, _COLLECTIVES[method])
        # DDP makes its own in C++.
        watch(torch.nn.parallel.DistributedDataParallel, "_post_forward", "DDP's all_reduce of the gradients")
