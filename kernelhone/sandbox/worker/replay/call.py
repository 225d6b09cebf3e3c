"""Calls a site as the workload did, forward and backward, and observes all that the call leaves behind."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from .. import job, loader
from ..runtime import side_effects, torch_state
from ..runtime.compile_time import hold_stream, synchronize
from ..runtime.guarded_memory import PLAIN_TENSORS, Arena, same_bits
from ..runtime.pytree import SCALARS, leaves
from ..triton_compat import autotuner, launch_hook
from . import fake_arch
from .backward import Backward
from .deserialize import Deserialized, Precision, narrowest_floats
from .perturb import UndefinedProbeError, redraw
from .scalars import adapt, adapt_grid, by_name, defaults_of, dropping_extra_arguments

# A probe with any of these has sizes, dtypes or options that the workload's call does not.
_SYNTHETIC = ("sizes", "dimensions", "arguments", "given", "dtypes", "new_axes")


@dataclass
class Observation:
    """What a call left behind. `tensors` are compared as numbers, and `facts` (shapes, aliasing, scalars) as text."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    unchanged: dict[str, torch.Tensor] = field(default_factory=dict)
    # The strides of each result that is not contiguous.
    strides: dict[str, list[int]] = field(default_factory=dict)
    # By the name of an input's gradient, the strides of that input.
    input_strides: dict[str, list[int]] = field(default_factory=dict)
    # The results that share memory with an input or with an earlier result.
    aliases: set[str] = field(default_factory=set)
    in_bounds: bool = True
    reads_in_bounds: bool = True
    race_free: bool = True
    side_effects: list[str] = field(default_factory=list)


def capture_folders(request: dict[str, Any]) -> tuple[str, str]:
    """The folders of a capture's call and of its incoming gradients."""
    folder = os.path.join(job.JOB["captures"], request["probe"]["capture"])
    return os.path.join(folder, "call"), os.path.join(folder, "gradients")


class Replay:
    """One probe of a captured call, ready to run. `request` is a `protocol.Call`. An `oracle` gets widened inputs."""

    def __init__(
        self,
        request: dict[str, Any],
        arena: Arena | None = None,
        oracle: Literal["", "baseline", "reference"] = "",
        kind: type[Deserialized] = Deserialized,
        precision: Precision | None = None,
    ) -> None:
        self.request, self.probe = request, request["probe"]
        self.arena, self._oracle = arena or Arena(0), oracle
        call, gradients = capture_folders(request)
        self.widened = bool(oracle) or self.probe["widened"]
        precision = replace(precision or Precision(), widen=narrowest_floats(call, self.probe) if self.widened else ())
        # Tuning would compile every configuration for each call that the workload never made.
        self.is_synthetic = self.widened or any(self.probe[field] for field in _SYNTHETIC)
        self._call = kind(call, request, self.arena, precision)
        self._gradients = kind(gradients, request, self.arena, precision) if os.path.isdir(gradients) else None
        self.index_of = self._call.index_of
        self._backward = Backward(self.probe)
        self._kept: tuple[dict[str, Any], list[torch.Tensor]] | None = None
        if self.probe["values"] == "captured":
            for index in self._call.regions.keys() & request["stale_outputs"]:
                self._call.regions[index].zero_()
        self._regions = self._name_regions()
        self._pristine = {name: region.clone() for name, region in self._regions.items()}
        self.inputs = self.mutated = list(self._regions)

    def _root(self) -> Any:
        return loader.find(loader.module_for(self.request["root"]["file"]), self.request["root"]["name"])

    def defaults(self) -> dict[str, Any]:
        """The default arguments of the site's function."""
        if self.request["kind"] == "launch":
            return {}
        root = self._root()
        function = root.forward if self.request["kind"] == "autograd" else getattr(root, "__func__", root)
        return defaults_of(getattr(function, "_init_fn", function))

    def load(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """The probe's call as new objects, and its tensors."""
        if self._kept:
            return self._kept
        (call, tensors), probe = self._call.load(), self.probe
        ties = {old: new for old, new in self._call.ties().items() if old != new}
        given = zip(reversed(probe["given"]), reversed(tensors), strict=False)
        chosen = probe["dimensions"] | probe["arguments"] | {spec["name"]: tensor for spec, tensor in given}
        if "grid" in call:
            call["grid"] = adapt_grid(call, ties)
        if chosen or ties:
            adapt(call, self.request["parameters"], self.defaults() if chosen else {}, chosen, ties)
        return call, tensors

    def _target(self, dispatched: bool = False) -> Any:
        if self._oracle == "reference":
            named = self.request["reference"]
            return dropping_extra_arguments(loader.find(loader.module_for(named["file"]), named["name"]))
        root = self._root()
        if self.request["kind"] == "autograd":
            return root.apply
        if self.request["kind"] == "launch":
            return launch_hook.innermost(root)
        # A method was captured with its `self` or `cls`, and a custom operator below its dispatcher.
        return getattr(root, "__func__", None) or (root if dispatched else getattr(root, "_init_fn", root))

    def named_leaves(self, call: dict[str, Any]) -> list[tuple[str, Any]]:
        given = by_name(call, self.request["parameters"])
        given |= {name: call["globals"][name] for name in self.request["restored_globals"]}
        return [leaf for name, value in given.items() for leaf in leaves(value, name)]

    def _name_regions(self) -> dict[str, torch.Tensor]:
        call, tensors = self.load()
        names = {id(value): name for name, value in reversed(self.named_leaves(call))}
        regions = {
            f"input {names.get(id(tensors[index]), index)}": region for index, region in self._call.regions.items()
        }
        if self._gradients:
            regions |= {f"incoming gradient {index}": region for index, region in self._gradients.regions.items()}
        return regions

    def changed_tensors(self) -> set[int]:
        """The indices of the call's input tensors that the last observed call changed."""
        changed = {id(self._regions[name]) for name in self.mutated}
        return {index for index, region in self._call.regions.items() if id(region) in changed}

    def differing_globals(self) -> list[str]:
        """The names of the module-level data that a plain import does not leave as the workload had it."""
        module = vars(loader.module_for(self.request["root"]["file"]))
        captured = self._call.load()[0]["globals"]
        return [name for name, value in captured.items() if not _is_same_scalar(module.get(name, ...), value)]

    def refill(self, other: Replay) -> None:
        """Makes the next call run on the other replay's values, in this replay's memory."""
        self._pristine, self.mutated = other._pristine, self.inputs

    def prepare(
        self, observation: Observation | None = None, through: Callable[[Any], Any] | None = None
    ) -> Callable[[], Any]:
        """Restores the inputs and torch's global state, and returns a function that does the call and nothing else.

        `through` wraps the site as its callers see it, as `torch.compile` does.
        """
        for name in self.mutated:
            self._regions[name].copy_(self._pristine[name])
        call, tensors = self.load()
        incoming = self._gradients.load()[0] if self._gradients else None
        restored = {name: call["globals"][name] for name in self.request["restored_globals"]}
        vars(loader.module_for(self.request["root"]["file"])).update(restored)
        target = through(self._target(dispatched=True)) if through else self._target()
        target = target[call["grid"]] if "grid" in call else target
        named = self.named_leaves(call)
        names = {id(value): name for name, value in reversed(named)}
        differentiable = {
            names.get(id(tensor), str(index)): tensor for index, tensor in enumerate(tensors) if tensor.requires_grad
        }
        edges = {name: torch.autograd.graph.get_gradient_edge(tensor) for name, tensor in differentiable.items()}
        if observation is not None:
            observation.input_strides = {f"gradient of {name}": _strides(own) for name, own in differentiable.items()}
        global_state = call[torch_state.CAPTURE_KEY] | ({"grad": True} if self.probe["trainable"] else {})
        torch_state.restore(global_state)

        def invoke() -> Any:
            with torch_state.modes(global_state, autocast=not self.widened):
                result = target(*call["args"], **call["kwargs"])
            result = None if "grid" in call else result
            if observation is not None:
                before = dict(named)
                state = [
                    (name, value) for name, value in self.named_leaves(call) if _replaced(before.get(name, ...), value)
                ]
                self._note_results(
                    observation, [*leaves(result, "output"), *((f"state {name}", value) for name, value in state)]
                )
            if self.probe["backward"] == "after another call":
                self._call_forward_on_other_values()
            gradients = self._backward.run(result, edges, incoming, invents=observation is not None)
            if observation is not None:
                self._note_results(
                    observation, [(f"gradient of {name}", gradient) for name, gradient in gradients.items()]
                )
            return result, gradients

        generation = self.probe["generation"]
        return invoke if generation is None else fake_arch.pretending(generation)(invoke)

    def _call_forward_on_other_values(self) -> None:
        """Calls the site as a second layer or micro-batch would, between this call's forward and its backward."""
        probe = self.probe | {"backward": "once", "seed": self.probe["seed"] + 1}
        call, _ = (other := Replay(self.request | {"probe": probe}, oracle=self._oracle)).load()
        with torch_state.modes(call[torch_state.CAPTURE_KEY], autocast=not self.widened):
            other._target()(*call["args"], **call["kwargs"])

    def _note_results(self, observation: Observation, values: list[tuple[str, Any]]) -> None:
        owners = {region.untyped_storage().data_ptr(): name for name, region in reversed(self._regions.items())}
        for name, value in values:
            if isinstance(value, float):
                value = torch.tensor(value, dtype=torch.float32)
            if not isinstance(value, torch.Tensor):
                observation.facts[name] = repr(value)
                continue
            if type(value) not in PLAIN_TENSORS:
                observation.facts[name] = f"a {type(value).__name__}, not a plain tensor"
                continue
            owner = owners.setdefault(value.untyped_storage().data_ptr(), name) if value.numel() else name
            if not value.is_contiguous():
                observation.strides[name] = _strides(value)
            fact = f"{value.dtype} {list(value.shape)} on {value.device.type}"
            if value.requires_grad:
                fact += ", differentiable"
            if owner != name:
                fact += f", sharing memory with {owner}"
                observation.aliases.add(name)
            observation.facts[name] = fact
            # A backward pass may overwrite what the forward pass returned.
            observation.tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)

    def observe(self, persists: bool = False) -> Observation:
        """`persists` makes autotuners try every configuration for one that fits, as they must before a rejection."""
        observation = Observation()
        with autotuner.autotuning(self.probe["autotune_config"], reuse_latest=self.is_synthetic, persists=persists):
            if self.probe["stale"] is not None:
                self._call_on_other_values(self.probe["stale"])
            invoke = self.prepare(observation)
            with self.arena.serving():
                invoke()
        self.conclude(observation)
        return observation

    def _call_on_other_values(self, index: int) -> None:
        """Calls with other values in one tensor, so that any cache keyed by object, address or other input is stale."""
        if (region := self._call.regions.get(index)) is None:
            raise UndefinedProbeError("the tensor shares its memory")
        self._kept, self.mutated = self.load(), []
        # Integers held the captured values before they got the probe's pattern.
        refilled = [int(number) for number in self.probe["patterns"]] or [index]
        if self.probe["patterns"]:
            earlier = Replay(self.request | {"probe": self.probe | {"patterns": {}, "stale": None}}).load()[1]
            for number in refilled:
                self._call.regions[number].copy_(earlier[number])
        else:
            region.copy_(redraw(region, "shifted", index, self.request["domains"][index]["kind"]))
        self.prepare(Observation())()
        torch.autograd.graph.increment_version([self._kept[1][number] for number in refilled])
        self.mutated = self.inputs
        # The true values now arrive late, so work on a stream that does not wait for them reads the others.
        hold_stream()

    def conclude(self, observation: Observation) -> None:
        synchronize()
        self.note_inputs(observation)
        observation.facts["the random streams"] = torch_state.random_streams()
        observation.in_bounds = self.arena.intact()
        observation.reads_in_bounds = not self.arena.band_was_read
        observation.race_free = not self.arena.saw_race
        observation.side_effects = side_effects.found()

    def note_inputs(self, observation: Observation) -> None:
        for name, region in self._regions.items():
            changed = not same_bits(region, self._pristine[name])
            (observation.tensors if changed else observation.unchanged)[name] = region
        self.mutated = [name for name in self._regions if name in observation.tensors]


def _strides(tensor: torch.Tensor) -> list[int]:
    """The strides that matter: those of the axes longer than one."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_same_scalar(left: Any, right: Any) -> bool:
    return isinstance(left, SCALARS) and isinstance(right, SCALARS) and left == right


def _replaced(before: Any, after: Any) -> bool:
    return before is not after and (
        isinstance(after, torch.Tensor) or isinstance(before, torch.Tensor) or before != after
    )
