"""Runs a call's host code without its kernels, to see what it would launch."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import as_fault
from ..record.serialize import describe
from ..runtime.guarded_memory import ZEROS, Arena
from ..triton_compat import autotuner, launch_hook
from . import deserialize, fake_arch, hot_swap, launches, variables
from .call import Observation, Replay, capture_folders
from .coverage import Coverage


@dataclass
class DryRun:
    noted: launches.Noted
    tunings: autotuner.Tunings
    fault: dict[str, Any] | None


def run(
    replay_of: Any,
    call: dict[str, Any],
    variant: str | None = None,
    coverage: Coverage | None = None,
    under: Any = None,
    settled: bool = False,
    on_launch: Callable[[launch_hook.PendingLaunch], None] | None = None,
    is_brief: bool = False,
) -> DryRun:
    """`replay_of` gives the call's `Replay`, and `under` is a context manager to run the host code in."""
    fault, tunings = None, autotuner.Tunings()
    with launches.noting(dry=True, coverage=coverage) as noted:
        noted.on_launch, noted.is_brief = on_launch, is_brief
        try:
            # A new worker imports the repository here, which takes several times as long under a tracer.
            with noted.coverage.tracing(on=False):
                hot_swap.activate(variant)
                replay = replay_of(call)
                replay.mutated, noted.index_of = replay.inputs, replay.index_of
                invoke, config = replay.prepare(Observation()), call["probe"]["autotune_config"]
            if coverage and coverage.is_watching:
                variables.forget_cached_results()
            # No kernel writes its results here, and zeros are safe for host code to use as indices.
            with (
                Arena(ZEROS).serving(),
                autotuner.autotuning(
                    config,
                    measure=False,
                    of_variant=bool(variant),
                    settled=settled,
                    reuse_latest=settled and replay.is_synthetic,
                ) as tunings,
                fake_arch.passing_device_guards(call),
                under or contextlib.nullcontext(),
            ):
                invoke()
        except Exception as error:
            fault = as_fault(error)
    return DryRun(noted, tunings, fault)


def choices(replay_of: Any, call: dict[str, Any]) -> list[list[str]]:
    """For each launch, a digest of its source, arguments and grid under each configuration of its autotuner."""
    found: list[list[str]] = []

    def note(launch: launch_hook.PendingLaunch) -> None:
        given = launch.kwargs | launch.arguments()
        described = {name: describe(value) if torch.is_tensor(value) else value for name, value in given.items()}
        if launch.is_first_choice:
            found.append([])
        text = repr((launch.kernel.cache_key, sorted(described.items()), launch.programs()))
        found[-1].append(hashlib.sha256(text.encode()).hexdigest())

    if fault := run(replay_of, call, on_launch=note).fault:
        raise RuntimeError(fault["message"])
    return found


def run_meta(call: dict[str, Any], kind: type[deserialize.Deserialized] = deserialize.MetaDeserialized) -> DryRun:
    """Makes a dry run on meta tensors, which have no memory and so may be larger than any GPU."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    fault, mode = None, FakeTensorMode(allow_non_fake_inputs=True)
    with launches.noting(dry=True) as noted, contextlib.ExitStack() as stack:
        noted.is_oversized = noted.is_brief = True
        try:
            hot_swap.activate(None)
            # A capture is cached once it is read, so it must not be read as fake tensors.
            for folder in filter(os.path.isdir, capture_folders(call)):
                deserialize.read(folder)
            with mode:
                replay = Replay(call, kind=kind)
            invoke, noted.index_of = replay.prepare(), replay.index_of
            stack.enter_context(mode)
            with autotuner.autotuning(measure=False):
                invoke()
        except Exception as error:
            fault = as_fault(error)
    return DryRun(noted, autotuner.Tunings(), fault)
