"""Summarizes what live calls get and give, so that a patched run can be compared with the baseline's."""

from __future__ import annotations

import contextlib
import random
import time
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import torch_state
from ..runtime.compile_time import recording_graph, synchronize
from ..runtime.pytree import leaves
from . import snapshots

# Each of a site's first calls is summarized. Later ones are sampled, and more thinly as they go on.
DENSE_CALLS = 4096
_CALLS_PER_DOUBLING = 512
# Once summaries have taken this long, each further second halves the share of calls that get one.
_DENSE_S = 8
_MAX_NAMES = 32
_MAX_VIEWS_PER_STORAGE = 64


class Pace:
    """Chooses the calls to look into. A thinner choice is part of a denser one, so two runs have calls in common."""

    def __init__(self) -> None:
        self.spent_s = 0.0

    def admits(self, number: int) -> bool:
        halvings = (number // (2 * _CALLS_PER_DOUBLING)).bit_length() if number >= DENSE_CALLS else 0
        halvings = max(halvings, int(self.spent_s) - _DENSE_S)
        return zlib.crc32(str(number).encode()) % (1 << halvings) == 0

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Times our own work. A tensor that it cannot read leaves the call without a summary, and so unchecked."""
        synchronize()
        start = time.monotonic()
        with contextlib.suppress(RuntimeError, TypeError):
            yield
        self.spent_s += time.monotonic() - start


def _tensors(named: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in named.items() if snapshots.is_plain(value)}


def _layout(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)[:80]


def _folded(digests: dict[str, int]) -> dict[str, int]:
    """The same digests under a bounded number of names."""
    items = list(digests.items())
    rest = items[_MAX_NAMES:]
    return dict(items[:_MAX_NAMES]) | ({"the rest": zlib.crc32(repr(rest).encode())} if rest else {})


class Inputs:
    """Named tensors and scalars, as they stand before a call."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.tensors = _tensors(named)
        self.snapshots = snapshots.take(self.tensors)
        self._bits = {name: snapshots.digest(snapshot) for name, snapshot in self.snapshots.items()}
        self.digests = {
            name: zlib.crc32(_layout(value).encode(), self._bits.get(name, 0)) for name, value in named.items()
        }
        self.are_whole = all(
            name in self.snapshots and self.snapshots[name].numel() == value.numel()
            for name, value in named.items()
            if isinstance(value, torch.Tensor)
        )

    def changes(self) -> dict[str, Any]:
        """A sketch of the change to each tensor that the call has modified."""
        return {
            name: snapshots.sketch(after, self.snapshots[name])
            for name, after in snapshots.take(self.tensors).items()
            if after.shape == self.snapshots[name].shape and snapshots.digest(after) != self._bits[name]
        }


class Summaries:
    """One site's `protocol.CallSummary`s."""

    def __init__(self, pace: Pace) -> None:
        self.calls: list[dict[str, Any]] = []
        self._pace = pace
        # What each result held when it was returned, for as long as its memory lives.
        self._returned: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def add(self, number: int, inputs: Inputs, result: Any) -> None:
        with self._pace.looking():
            outputs = dict(leaves(result, "output"))
            summary = self._summary(number, inputs, outputs)
            summary["changes"] = dict(list(inputs.changes().items())[:_MAX_NAMES])
            summary["overwrites"] = self._overwrites(_tensors(outputs), summary["results"], inputs)
            self.calls.append(summary)

    def add_error(self, number: int, inputs: Inputs, error: Exception) -> None:
        self.calls.append(self._summary(number, inputs, {}) | {"raised": type(error).__name__})

    def watch_backward(self, number: int, inputs: Inputs, node: Any) -> None:
        """Summarizes the gradients of that call, when the workload asks for them."""
        digests, are_whole = inputs.digests, inputs.are_whole
        needed = [source is not None for source, _ in node.next_functions]
        incoming: list[Inputs] = []

        def before(gradients: Any) -> None:
            if not recording_graph():
                with self._pace.looking():
                    incoming[:] = [Inputs(dict(leaves(gradients, "incoming gradient")))]

        def after(gradients: Any, _: Any) -> None:
            if not incoming:
                return
            given = incoming.pop()
            given.digests, given.are_whole = given.digests | digests, given.are_whole and are_whole
            with self._pace.looking():
                results = {f"gradient {index}": gradients[index] for index, is_needed in enumerate(needed) if is_needed}
                self.calls.append(self._summary(number, given, results) | {"backward": True})

        node.register_prehook(before)
        node.register_hook(after)

    def _summary(self, number: int, inputs: Inputs, outputs: dict[str, Any]) -> dict[str, Any]:
        outputs = dict(list(outputs.items())[:_MAX_NAMES])
        outputs |= {
            name: torch.tensor(value, dtype=torch.float32, device="cpu")
            for name, value in outputs.items()
            if isinstance(value, float)
        }
        return {
            "number": number,
            "inputs": _folded(inputs.digests),
            "inputs_are_whole": inputs.are_whole,
            "layout": zlib.crc32(repr([(name, _layout(value)) for name, value in outputs.items()]).encode()),
            "results": {name: snapshots.sketch(taken) for name, taken in snapshots.take(_tensors(outputs)).items()},
        }

    def _overwrites(self, outputs: dict[str, torch.Tensor], sketches: dict[str, Any], inputs: Inputs) -> bool:
        """Whether a result lies where an earlier call returned other values, in memory that was never freed."""
        given = {
            tensor.untyped_storage().data_ptr()
            for name, tensor in inputs.tensors.items()
            if name.startswith(("args", "kwargs"))
        }
        placed = [
            (tensor.untyped_storage(), (tensor.data_ptr(), tensor.shape, tensor.stride()), sketches[name])
            for name, tensor in outputs.items()
            if name in sketches and tensor.numel() and tensor.untyped_storage().data_ptr() not in given
        ]
        found = any(self._returned.get(storage, {}).get(view, held) != held for storage, view, held in placed)
        for storage, view, held in placed:
            if len(views := self._returned.setdefault(storage, {})) < _MAX_VIEWS_PER_STORAGE:
                views[view] = held
        return found


def random_state() -> dict[str, str]:
    """The random streams, which are inputs of a call too."""
    return {"random streams": f"{torch_state.random_streams()} {hash(random.getstate()[1])}"}
