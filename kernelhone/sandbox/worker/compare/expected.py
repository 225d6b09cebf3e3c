"""The baseline's results on one probe, and whether they are well defined."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from ..errors import explain
from ..replay import deserialize, launches
from ..replay.backward import SECOND_BACKWARD
from ..replay.call import Observation, Replay
from ..replay.deserialize import Precision
from ..replay.perturb import StrayProbeError, UndefinedProbeError
from ..runtime.guarded_memory import GUARD_BYTES, Arena, poison_value, same_bits
from ..triton_compat import compiler
from . import tolerance

# For each capture, the flaws of the workload's own call: the names of the results that it leaves partly unwritten, and
# those below. The baseline may show the same flaws on any other probe of that capture.
_captured_flaws: dict[str, set[str]] = {}
_RACE, _STRAY_READ, _NOISE, _NAN = "a race", "a stray read", "noise", "NaN"
# An autotune configuration's index, and a factor on the warps.
_Reordering = tuple["int | None", float]
_REORDERINGS: tuple[_Reordering, ...] = ((None, 0.5), (0, 1), (-1, 2))
# For each capture and reordering, whether the workload's own call gives nearly the same results under it.
_keeps_results: dict[tuple[str, _Reordering], bool] = {}
# Another order of additions may flip a few ties, and a misread layout changes far more.
_MIN_MISREAD_SHARE = 0.02
_LAYOUTS_WITH_OTHER_VALUES = ("captured", "expanded", "dense")
# The fields of a probe that is the workload's own call.
_CAPTURED: dict[str, Any] = {
    **{name: {} for name in ("sizes", "dimensions", "patterns", "dtypes", "unread", "arguments", "new_axes")},
    **dict.fromkeys(("only", "stale", "trainable", "autotune_config", "generation")),
    "values": "captured",
    "layout": "captured",
    "given": [],
    "backward": "once",
    "rank": "captured",
    "widened": False,
}


def _reordered(request: dict[str, Any], way: _Reordering) -> dict[str, torch.Tensor]:
    """The results under that reordering, or none if the baseline cannot run so."""
    with contextlib.suppress(*compiler.COMPILE_ERRORS), launches.other_warps(way[1]):
        return Replay(request | {"probe": request["probe"] | {"autotune_config": way[0]}}).observe().tensors
    return {}


def _may_hold_poison(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return any(bool(piece.float().isnan().any()) for (piece,) in tolerance.pieces(tensor))
    return bool((tensor == poison_value(tensor.dtype, 0)).any())


def _count_where(tensor: torch.Tensor, test: Any) -> int:
    """How many of a float tensor's elements pass a test such as `torch.isnan`."""
    return sum(int(test(piece.float()).sum()) for (piece,) in tolerance.pieces(tensor) if piece.is_floating_point())


def stays_near(baseline: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether nearly all elements agree within 5%."""
    far_elements = sum(
        int((~tolerance.defined(ours.double(), theirs.double())).sum())
        for ours, theirs in tolerance.pieces(baseline, other)
    )
    return far_elements <= 0.02 * baseline.numel()


class Expected:
    """The baseline's results on one probe. Making one raises `UndefinedProbeError` unless they are well defined."""

    def __init__(self, request: dict[str, Any], input_band_bytes: int = GUARD_BYTES) -> None:
        self.request, self._input_band_bytes, probe = request, input_band_bytes, request["probe"]
        self.is_captured_call = probe | _CAPTURED == probe
        if not self.is_captured_call and probe["capture"] not in _captured_flaws:
            with contextlib.suppress(UndefinedProbeError):
                Expected(request | {"probe": probe | _CAPTURED}).confirm()
        self._allowed_flaws = _captured_flaws.setdefault(probe["capture"], set())
        self._oracles: dict[str, dict[str, torch.Tensor]] = {}
        self._oracle_error = ""
        self._other_runs: dict[tuple[int, float | None], dict[str, torch.Tensor]] = {}
        self._reordered_runs: dict[_Reordering, dict[str, torch.Tensor]] = {}
        self.first = self._run(poison=0)
        if not self.first.tensors:
            raise UndefinedProbeError("the baseline returns no tensor and changes none")
        if self.is_captured_call and self._adds_in_any_order():
            self._allowed_flaws.add(_NOISE)
        may_be_unwritten = any(map(_may_hold_poison, self.first.tensors.values()))
        if may_be_unwritten:
            self.confirm()
        self._require_same_second_backward()
        self.strays = not self.first.reads_in_bounds and self._is_new(_STRAY_READ)
        # What a probe puts into an input comes out again if the call writes other parts of that input.
        results = [
            tensor for name, tensor in self.first.tensors.items() if name in self.first.facts or not probe["unread"]
        ]
        self.has_nan = may_be_unwritten and any(_count_where(tensor, torch.isnan) for tensor in results)
        self.has_nan = self.has_nan and self._is_new(_NAN)
        self.spreads_infinity = probe["values"] == "masked" and self._spreads_infinity()

    def _spreads_infinity(self) -> bool:
        given = sum(_count_where(tensor.detach(), torch.isinf) for tensor in Replay(self.request).load()[1])
        return any(_count_where(tensor, torch.isinf) > given for tensor in self.first.tensors.values())

    def _run(self, poison: int) -> Observation:
        replay = Replay(self.request, Arena(poison, input_band_bytes=self._input_band_bytes))
        observation, self.needs_other_kernels = replay.observe(), replay.is_synthetic
        if not observation.in_bounds and not self.is_captured_call:
            # The write may have gone past the guard band, into a capture that is held in memory.
            deserialize.read.cache_clear()
            raise StrayProbeError("the baseline writes out of bounds")
        if not observation.race_free and self._is_new(_RACE):
            raise StrayProbeError("the baseline has a race")
        return observation

    def _is_new(self, flaw: str) -> bool:
        """Whether the workload's own call does not have this flaw."""
        if self.is_captured_call:
            self._allowed_flaws.add(flaw)
        return flaw not in self._allowed_flaws

    def _adds_in_any_order(self) -> bool:
        """Whether a GPU gives other bits for the very same call, as it does with atomics or locks."""
        if not torch.cuda.is_initialized():
            return False
        again = self.other_run(0, None)
        return any(name in again and not same_bits(tensor, again[name]) for name, tensor in self.first.tensors.items())

    @property
    def is_noisy(self) -> bool:
        return _NOISE in self._allowed_flaws

    @functools.cached_property
    def second(self) -> dict[str, torch.Tensor]:
        second = self._run(poison=1)
        return second.unchanged | second.tensors

    def confirm(self) -> None:
        """Runs the baseline again on other poison. What differs came from memory that nothing wrote, or from a race."""
        first = self.first.tensors
        if any(name not in self.second or self.second[name].shape != first[name].shape for name in first):
            raise StrayProbeError("two runs of the baseline give different shapes")
        undefined = {
            name: tolerance.undefined_count(tensor, self.second[name], self.is_noisy) for name, tensor in first.items()
        }
        if any(undefined.values()) and all(undefined[name] == tensor.numel() for name, tensor in first.items()):
            raise StrayProbeError("two runs of the baseline agree nowhere")
        if new := [name for name, count in undefined.items() if count and self._is_new(name)]:
            raise StrayProbeError(f"the baseline leaves {min(new)} undefined")

    def require_no_effect_of_poison(self) -> None:
        """Confirms, and also refuses a result that poison changes only a little, as a few bytes of a mask do."""
        self.confirm()
        for name, tensor in self.first.tensors.items():
            if name not in self._allowed_flaws and not same_bits(tensor, self.second[name]):
                again = self.other_run(0, None).get(name)
                if again is not None and same_bits(tensor, again):
                    raise StrayProbeError(f"what lies outside the tensors changes the baseline's {name}")

    def require_no_effect_of_layout(self, name: str) -> None:
        """Refuses a layout that the baseline itself misreads: the same values, packed densely, give another result."""
        probe, first = self.request["probe"], self.first.tensors[name]
        if probe["layout"] in _LAYOUTS_WITH_OTHER_VALUES:
            return
        try:
            packed = Replay(self.request | {"probe": probe | {"layout": "packed"}}).observe().tensors[name]
            moved, noise = (tolerance.undefined_count(first, other, False) for other in (packed, self.second[name]))
        except Exception:
            return
        if moved > max(4 * noise, _MIN_MISREAD_SHARE * first.numel(), 1):
            raise UndefinedProbeError(f"the baseline's {name} depends on the layout")

    def _require_same_second_backward(self) -> None:
        results = self.first.tensors
        for name in (name for name in results if name.endswith(SECOND_BACKWARD)):
            if not stays_near(results[name.removesuffix(SECOND_BACKWARD)], results[name]):
                raise UndefinedProbeError("the baseline cannot go backward twice")

    def other_run(self, number: int, jitter: float | None) -> dict[str, torch.Tensor]:
        """The results of one more run. With a `jitter`, each input moves by that fraction or by its last place."""
        if (number, jitter) not in self._other_runs:
            precision = Precision(jitter=None if jitter is None else (number, jitter))
            arena = Arena(0, input_band_bytes=self._input_band_bytes)
            self._other_runs[number, jitter] = Replay(self.request, arena, precision=precision).observe().tensors
        return self._other_runs[number, jitter]

    def reordered_runs(self) -> Iterator[dict[str, torch.Tensor]]:
        """The baseline's results when a GPU adds in other orders: with other warps and autotune configurations."""
        for way in _REORDERINGS if torch.cuda.is_initialized() else ():
            if (key := (self.request["probe"]["capture"], way)) not in _keeps_results:
                # A kernel that counts on its number of warps computes something else with another.
                own = self.request | {"probe": self.request["probe"] | _CAPTURED}
                usual, other = (_reordered(own, how) for how in ((None, 1), way))
                _keeps_results[key] = all(name in other and stays_near(usual[name], other[name]) for name in usual)
            if _keeps_results[key]:
                if way not in self._reordered_runs:
                    self._reordered_runs[way] = _reordered(self.request, way)
                yield self._reordered_runs[way]

    @functools.cached_property
    def moved_by_the_nans(self) -> dict[str, torch.Tensor]:
        """The elements that really depend on the inputs that are NaN. Others are NaN only by way of `0 * NaN`."""
        low, high = (Replay(self.request, precision=Precision(nan_as=value)).observe().tensors for value in (0.0, 60.0))
        return {
            name: low[name] != high[name] for name in low.keys() & high.keys() if low[name].shape == high[name].shape
        }

    def written_bytes(self) -> int:
        """A floor on the bytes that any correct call writes: its largest result in memory of its own."""
        own = self.first.facts.keys() - self.first.aliases - self._allowed_flaws
        return max((tensor.nbytes for name, tensor in self.first.tensors.items() if name in own), default=0)

    def oracle(self, source: Literal["baseline", "reference"], name: str, near: bool = True) -> torch.Tensor | None:
        """The named result of `source` on widened inputs, or None.

        If `near` is set, it must be near the baseline's. A kernel that reinterprets bits computes something else.
        """
        if source not in self._oracles:
            try:
                wide = Replay(self.request, oracle=source).observe()
                self._oracles[source] = wide.tensors if wide.in_bounds else {}
            except Exception as error:
                self._oracles[source], self._oracle_error = {}, explain(error)
        ours, found = self.first.tensors[name], self._oracles[source].get(name)
        is_usable = found is not None and found.shape == ours.shape and (not near or stays_near(ours, found))
        return found if is_usable else None

    def disagreement(self) -> str:
        """Why the reference cannot serve as this call's oracle, or "" if it can."""
        names = [name for name, tensor in self.first.tensors.items() if tensor.is_floating_point()]
        outputs = [name for name in names if name.startswith("output")] or names
        if any(self.oracle("reference", name) is not None for name in outputs):
            return ""
        return f"it fails: {self._oracle_error}" if self._oracle_error else "its results are not the site's"
