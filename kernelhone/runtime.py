"""A decorator for people's own code, which tunes a function for each new shape. No patch ever uses it."""

import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from torch.utils._pytree import tree_leaves

from kernelhone import cache
from kernelhone.errors import InputError

_Result = TypeVar("_Result")
Measure = Callable[[Callable[[], Any]], float]


def _device_us(call: Callable[[], Any]) -> float:
    return float(triton.testing.do_bench(call, return_mode="median")) * 1e3


def _described(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.dtype, value.device
    # A float is data, such as a scale, and does not decide what is fastest.
    return value if isinstance(value, int | str | torch.dtype | None) else type(value).__name__


def _source_of(function: Callable[..., Any]) -> str:
    """Its whole file, which usually holds its kernels too."""
    path = Path(inspect.unwrap(function).__code__.co_filename)
    return hashlib.sha256(path.read_bytes() if path.is_file() else function.__code__.co_code).hexdigest()


class _Tuner:
    def __init__(
        self, function: Callable[..., Any], options: dict[str, Sequence[Any]], measure: Measure | None
    ) -> None:
        self._function, self._measure, self._source = function, measure, _source_of(function)
        self._choices = [dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())]
        self._chosen: dict[object, int] = {}

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        leaves = tree_leaves((args, kwargs))
        key = tuple(map(_described, leaves))
        if key not in self._chosen:
            tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
            gpu = next((each.device for each in tensors if each.is_cuda), None)
            # Nothing can be timed inside a graph's capture, so the shape stays new.
            if not (gpu or self._measure) or (gpu and torch.cuda.is_current_stream_capturing()):
                return self._choices[0]
            device = torch.cuda.get_device_name(gpu) if gpu else "cpu"
            self._chosen[key] = self._best(functools.partial(self._function, *args, **kwargs), tensors, device, key)
        return self._choices[self._chosen[key]]

    def _best(self, call: Callable[..., Any], tensors: list[torch.Tensor], device: str, key: object) -> int:
        name = self._function.__qualname__
        choices = [[getattr(value, "__name__", value) for value in each.values()] for each in self._choices]
        stored = cache.digest(name, self._source, choices, key, device, torch.__version__, triton.__version__)
        if (number := cache.recall(stored)) is None:
            times = self._times(call, tensors)
            cache.remember(stored, number := min(times, key=times.__getitem__))
            shapes, sizes = [list(each.shape) for each in tensors], [each.element_size() for each in tensors]
            cache.note(
                cache.Measured(
                    name=name,
                    source=self._source,
                    device=device,
                    shapes=shapes,
                    item_bytes=sizes,
                    time_us=times[number],
                )
            )
        return int(number)

    def _times(self, call: Callable[..., Any], tensors: list[torch.Tensor]) -> dict[int, float]:
        """Of each choice that runs. The arguments and the random stream are left as they were."""
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
        saved = [(each, each.clone()) for each in storages.values()]
        times, errors = {}, []
        with torch.no_grad(), torch.random.fork_rng(list({each.device for each in tensors if each.is_cuda})):
            for number, choice in enumerate(self._choices):
                try:
                    times[number] = (self._measure or _device_us)(functools.partial(call, **choice))
                except (triton.TritonError, torch.OutOfMemoryError) as error:
                    errors.append(error)
                finally:
                    for storage, copy in saved:
                        storage.copy_(copy)
        if not times:
            raise errors[0]
        return times


def tuned(
    measure: Measure | None = None, /, **options: Sequence[Any]
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Each option is a keyword of the function, with the values to try. `measure` gives a call's time in µs."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        for name, values in options.items():
            if name not in inspect.signature(function).parameters or not isinstance(values, list | tuple) or not values:
                raise InputError(f"`{name}` must be a parameter of `{function.__name__}`, with a list of values to try")
        tuner = _Tuner(function, options, measure)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            chosen = (
                {name: values[0] for name, values in options.items()}
                if options.keys() & kwargs
                else tuner.choose(args, kwargs)
            )
            return function(*args, **chosen | kwargs)

        return call

    if not options:
        raise InputError("`tuned` needs options, as in @tuned(BLOCK=[256, 1024])")
    return decorate
