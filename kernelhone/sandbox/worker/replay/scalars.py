"""Reads a call's arguments other than tensors, and adapts them to a probe."""

from __future__ import annotations

import contextlib
import enum
import inspect
from typing import Any

import torch

from ..runtime.pytree import replace_leaves


def defaults_of(function: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(function).parameters
        return {name: entry.default for name, entry in parameters.items() if entry.default is not entry.empty}
    return {}


def by_name(call: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The arguments that the call passes, by the names of their parameters."""
    labels = [*names, *(f"args[{index}]" for index in range(len(names), len(call["args"])))]
    return dict(zip(labels, call["args"], strict=False)) | dict(call["kwargs"])


def _as_value(option: Any, old: Any) -> Any:
    """The value that a probe's option stands for."""
    if not isinstance(option, str):
        return option
    if isinstance(old, enum.Enum):
        return type(old)[option]
    return getattr(torch, option.removeprefix("torch.")) if option.startswith("torch.") else option


def adapt(
    call: dict[str, Any], names: list[str], defaults: dict[str, Any], chosen: dict[str, Any], ties: dict[int, int]
) -> None:
    """Changes the call in place: each `chosen` expression gets its value, and each other integer follows `ties`."""

    def replace(expression: str, value: Any) -> Any:
        if expression in chosen:
            return _as_value(chosen[expression], value)
        return ties.get(value, value) if type(value) is int else value

    passed, seen = by_name(call, names), set[int]()
    adapted = {name: replace_leaves(value, name, replace, seen) for name, value in passed.items()}
    count = len(call["args"])
    call["args"] = list(adapted.values())[:count]
    call["kwargs"] = {name: adapted[name] for name in call["kwargs"]}
    for name in (name for name in defaults if name in chosen and name not in passed):
        # An autograd function takes no keywords, so what comes before the argument is passed too.
        if not call["kwargs"] and name in names:
            call["args"] += [defaults[skipped] for skipped in names[len(call["args"]) : names.index(name)]]
            call["args"].append(replace(name, defaults[name]))
        else:
            call["kwargs"][name] = replace(name, defaults[name])


def adapt_grid(call: dict[str, Any], ties: dict[int, int]) -> tuple[int, ...]:
    """The probe's grid for a bare launch. An axis that was a size, or a size divided by a block, changes with it."""
    changes = {old: new for old, new in ties.items() if old != new}
    numbers = [value for value in (*call["args"], *call["kwargs"].values()) if type(value) is int and value > 1]
    blocks = [1, *(number for number in numbers if number & (number - 1) == 0 and number not in changes)]
    grown = {-(-old // block): -(-new // block) for block in reversed(blocks) for old, new in changes.items()}
    return tuple(grown.get(size, size) for size in call["grid"])


def dropping_extra_arguments(reference: Any) -> Any:
    """Wraps a reference, which need not take the site's later arguments, such as a block size."""
    parameters = inspect.signature(reference).parameters
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters.values()):
        return reference
    return lambda *args, **kwargs: reference(
        *args[: len(parameters)], **{name: value for name, value in kwargs.items() if name in parameters}
    )
