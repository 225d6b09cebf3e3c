"""Records one site's calls: the captures that are timed, the other calls that are kept, and the summaries."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .. import job
from ..runtime import torch_state
from ..runtime.compile_time import recording_graph
from ..runtime.pytree import SCALARS, leaves
from . import cuda_graphs, traits
from .groups import Groups
from .other_calls import Chooser
from .saved_calls import SavedCall, free_bytes
from .serialize import NotCapturableError, Serialized
from .summaries import Inputs, Pace, Summaries, random_state


class SiteRecorder:
    """If the job has `wanted` calls, it keeps those and no others."""

    def __init__(self, site_id: str, pace: Pace, before_call: Callable[[int], None]) -> None:
        self._before_call = before_call
        self._wanted = None if job.JOB["wanted"] is None else job.JOB["wanted"].get(site_id, [])
        self._pace, self.summaries = pace, Summaries(pace)
        self._groups, self._chooser = Groups(self._keep_evicted), Chooser(job.JOB["other_calls_bytes"])
        self._others: list[SavedCall] = []
        self._calls = 0
        self._failure = ""
        self._takes_second_derivatives = False
        self._first_globals: dict[str, Any] = {}
        self._changing_globals: set[str] = set()
        self._watched_in_graphs: set[Hashable] = set()

    def watch(self, call: dict[str, Any], run: Callable[[], Any], has_backward: bool = False) -> Any:
        """Records a call, which `run` makes. The call holds `args`, `kwargs`, `globals` and perhaps a `grid`."""
        named = {name: leaf for part, value in call.items() for name, leaf in leaves(value, part)}
        number, inputs = self._calls, None
        if not recording_graph():
            self._count_call()
            if self._pace.admits(number):
                with self._pace.looking():
                    inputs = Inputs(random_state() | _without_global_scalars(named))
        saved = self._keep(number, call, named, inputs)
        try:
            result = run()
        except Exception as error:
            if inputs:
                self.summaries.add_error(number, inputs, error)
            raise
        returned = None if "grid" in call else result
        if inputs:
            self.summaries.add(number, inputs, returned)
        outputs = [value for _, value in leaves(returned, "") if isinstance(value, torch.Tensor)]
        if has_backward and (node := next((output.grad_fn for output in outputs if output.grad_fn), None)):
            if saved:
                node.register_prehook(lambda gradients: self._save_gradients(saved, gradients))
            if inputs:
                self.summaries.watch_backward(number, inputs, node)
        elif saved:
            self._watch_gradients(saved, returned if isinstance(returned, tuple) else (returned,))
        return result

    def _watch_gradients(self, saved: SavedCall, outputs: tuple[Any, ...]) -> None:
        """Saves the gradients that reach a plain function's outputs, so that its backward pass is timed with it."""
        gradients: list[torch.Tensor | None] = [None] * len(outputs)

        def arrived(place: int, gradient: torch.Tensor) -> None:
            gradients[place] = gradient
            self._save_gradients(saved, gradients)

        for place, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn:
                output.register_hook(functools.partial(arrived, place))

    def _keep(
        self, number: int, call: dict[str, Any], named: dict[str, Any], inputs: Inputs | None
    ) -> SavedCall | None:
        """Saves the call if it is one to keep, and then returns it."""
        self._note_globals(call["globals"])
        if recording_graph():
            cuda_graphs.on_each_replay(self._count_call)
        if self._wanted is not None:
            is_wanted = number in self._wanted and not recording_graph()
            return self._save_other(number, call, free_bytes()) if is_wanted else None
        timed = self._keep_timed(number, call, named)
        if self._failure:
            return None
        if recording_graph():
            self._watch_replays(call, named)
            return timed
        found = list(traits.of_arguments(named))
        if inputs:
            with self._pace.looking():
                found += traits.of_values(inputs.snapshots)
        room_bytes = self._chooser.room_bytes(number, traits.signature(named), found)
        return timed or (self._save_other(number, call, min(room_bytes, free_bytes())) if room_bytes > 0 else None)

    def _count_call(self) -> None:
        self._before_call(self._calls)
        self._calls += 1

    def _note_globals(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, SCALARS) and self._first_globals.setdefault(name, value) != value:
                self._changing_globals.add(name)

    def _keep_timed(self, number: int, call: dict[str, Any], named: dict[str, Any]) -> SavedCall | None:
        arguments = [value for name, value in named.items() if not name.startswith("globals")]
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
            self._failure = "it takes a sparse tensor" if tensors else "it takes no tensor"
        if self._failure or (group := self._groups.find(arguments)) is None:
            return None
        saved, in_graph = group.saved, recording_graph()

        def count() -> None:
            saved.calls += 1

        if in_graph:
            cuda_graphs.on_each_replay(count)
        else:
            count()
        # A graph's replays see real lengths and indices, where the calls that warm it up may see dummies.
        if group.is_chosen and (group.in_graph or not in_graph):
            return None
        group.is_chosen, group.in_graph = True, in_graph
        saved.number, saved.global_names = number, list(call["globals"])
        saved.save("call", _with_torch_state(call), free_bytes())
        self._failure = saved.failure
        return saved

    def _save_other(self, number: int, call: dict[str, Any], limit_bytes: float) -> SavedCall | None:
        saved = SavedCall(number, calls=1, global_names=list(call["globals"]))
        saved.save("call", _with_torch_state(call), limit_bytes)
        if saved.failure:
            return None
        self._add_other(saved)
        return saved

    def _add_other(self, saved: SavedCall) -> None:
        self._others.append(saved)
        self._chooser.charge(saved.stored_bytes)

    def _keep_evicted(self, saved: SavedCall) -> None:
        if saved.stored_bytes <= self._chooser.left_bytes:
            self._add_other(saved)
        else:
            saved.remove()

    def _save_gradients(self, saved: SavedCall, gradients: Any) -> None:
        # In a backward pass, autograd records only under `create_graph`.
        self._takes_second_derivatives |= torch.is_grad_enabled()
        before = saved.stored_bytes
        saved.save("gradients", list(gradients), free_bytes())
        if saved in self._others:
            self._chooser.charge(saved.stored_bytes - before)

    def _watch_replays(self, call: dict[str, Any], named: dict[str, Any]) -> None:
        """Makes the graph copy the call's tensors, so that a replay with new traits can be kept. Nothing here waits."""
        signature, fixed = traits.signature(named), list(traits.of_arguments(named))
        if signature in self._watched_in_graphs:
            return
        self._watched_in_graphs.add(signature)
        with contextlib.suppress(NotCapturableError):
            copy = Serialized(_with_torch_state(call), self._chooser.left_bytes / 2)
            self._chooser.charge(copy.stored_bytes)
            global_names, replays = list(call["globals"]), itertools.count()

            def look() -> None:
                if not self._pace.admits(replay := next(replays)):
                    return
                with self._pace.looking():
                    found = [*fixed, *traits.of_values(copy.values())]
                    room_bytes = self._chooser.room_bytes(replay, signature, found)
                    if copy.stored_bytes <= room_bytes and copy.stored_bytes <= free_bytes():
                        saved = SavedCall(self._calls - 1, calls=1, global_names=global_names)
                        saved.write("call", copy)
                        self._add_other(saved)

            cuda_graphs.on_each_replay(look)

    @property
    def failure(self) -> str:
        """Why the site cannot be captured, if it cannot."""
        return self._failure or max((saved.failure for saved in self._groups.saved), default="")

    def describe(self) -> dict[str, Any]:
        """A `protocol.SiteCalls`."""
        return {
            "count": self._calls,
            "timed": [saved.describe() for saved in self._groups.saved if saved.is_usable],
            "others": [saved.describe() for saved in self._others if saved.is_usable],
            "changing_globals": sorted(self._changing_globals),
            "takes_second_derivatives": self._takes_second_derivatives,
            "summaries": self.summaries.calls,
        }


def _with_torch_state(call: dict[str, Any]) -> dict[str, Any]:
    return call | {torch_state.CAPTURE_KEY: torch_state.read()}


def _without_global_scalars(named: dict[str, Any]) -> dict[str, Any]:
    """A module's scalars are part of its code, which a patch may change, and so are no inputs."""
    return {
        name: value
        for name, value in named.items()
        if isinstance(value, torch.Tensor) or not name.startswith("globals")
    }
