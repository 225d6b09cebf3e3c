"""Builds a probe's tensors from a capture. The same probe gives the same bits in every worker."""

from __future__ import annotations

import functools
import io
import json
import math
import operator
import os
import pickle
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from .. import loader
from ..record.serialize import describe
from ..runtime.guarded_memory import Arena, raw_bytes, span, view_of
from . import integers, perturb, predictions

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_HALVES = (torch.float16, torch.bfloat16)
_FREE: dict[str, Any] = {"name": "", "kind": "any", "bound": [], "longest": None, "targets": None}


@functools.lru_cache(maxsize=4)
def read(folder: str) -> tuple[dict[str, Any], bytes, list[torch.Tensor]]:
    with open(os.path.join(folder, "tensors.json"), encoding="utf-8") as text:
        table = json.load(text)
    with open(os.path.join(folder, "objects.pickle"), "rb") as stream:
        objects = stream.read()
    pieces = []
    for number, storage in enumerate(table["storages"]):
        path = os.path.join(folder, f"{number}.bin")
        mapped = torch.from_file(path, size=os.path.getsize(path), dtype=torch.uint8, device="cpu")
        pieces.append(mapped.to(storage["device"], copy=True))
    return table, objects, pieces


@dataclass(frozen=True)
class Precision:
    """How a replay's floats differ from the probe's."""

    widen: tuple[torch.dtype, ...] = ()
    # A seed, and the least fraction to move each value by.
    jitter: tuple[int, float] | None = None
    nan_as: float | None = None


def narrowest_floats(folder: str, probe: dict[str, Any]) -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes if the probe has a tensor of one, and otherwise fp32."""
    dtypes = [probe["dtypes"].get(str(index), spec["dtype"]) for index, spec in enumerate(read(folder)[0]["tensors"])]
    return _HALVES if {"float16", "bfloat16"} & {*dtypes} else (torch.float32,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, objects: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(objects))
        self._tensors = tensors

    def persistent_load(self, key: Any) -> Any:
        return self._tensors[key[1]] if key[0] == "tensor" else self.find_class(*key[1:])

    def find_class(self, module: str, name: str) -> Any:
        loaded = loader.module_named(module)
        return super().find_class(loaded.__name__, name)


class _Attach(torch.autograd.Function):
    """Makes a tensor an inner node of the graph, which a site may change in place, without copying it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


class Deserialized:
    """One part of a capture (the call, or its incoming gradients) in guarded memory. `request` is a `protocol.Call`."""

    def __init__(self, folder: str, request: dict[str, Any], arena: Arena, precision: Precision) -> None:
        table, self._objects, pieces = read(folder)
        self._probe, self._arena, self._precision = request["probe"], arena, precision
        self._is_call, probe = os.path.basename(folder) == "call", request["probe"]
        self._specs, sizes = list(table["tensors"]), [storage["bytes"] for storage in table["storages"]]
        self._domains = list((self._is_call and request["domains"]) or [_FREE] * len(self._specs))
        self._seed = zlib.crc32(f"{self._is_call} {probe['values']} {probe['sizes']} {probe['seed']}".encode())
        for given in probe["given"] if self._is_call else []:
            if given["copies"] is None:
                piece, size = self._invent(given, len(pieces))
            else:
                original = self._specs[given["copies"]]
                piece, size = pieces[original["storage"]], sizes[original["storage"]]
                self._specs.append(original | {"storage": len(pieces)})
            self._domains.append(given)
            pieces, sizes = [*pieces, piece], [*sizes, size]
        self._shapes = [self._shape(index) for index in range(len(self._specs))]
        for index, (axis, size) in probe["new_axes"].items() if self._is_call else ():
            self._add_axis(int(index), axis, size)
        self._views: dict[int, torch.Tensor] = {}
        # The memory that is watched for changes: each view or else its whole storage, by its first tensor's index.
        self.regions: dict[int, torch.Tensor] = {}
        # For each captured length that was the longest of a tensor, the longest that it has now.
        self._longest: dict[int, int] = {}
        self._storages = list(zip(pieces, sizes, strict=True))
        self._build()

    def _invent(self, given: dict[str, Any], storage: int) -> tuple[torch.Tensor, int]:
        """Adds a tensor that the workload never passed as if it had been captured. Returns a sample and its size."""
        device = max(self._specs, key=lambda spec: math.prod(spec["shape"]))["device"]
        dtype = getattr(torch, given["dtype"])
        whole = torch.empty(given["shape"], dtype=dtype, device="meta")
        placement = {"storage": storage, "offset": 0, "device": device, "leaf": True, "parameter": False}
        self._specs.append(describe(whole) | placement | {"requires_grad": given["requires_grad"]})
        return raw_bytes(integers.invent(given).to(device, dtype)), whole.nbytes

    def _add_axis(self, index: int, axis: int, size: int) -> None:
        """Treats the tensor as if it had been captured with an axis of one there, which the probe makes `size`."""
        spec = self._specs[index]
        shape, strides = list(spec["shape"]), list(spec["strides"])
        strides.insert(axis, max([1, *map(operator.mul, shape[axis:], strides[axis:])]))
        shape.insert(axis, 1)
        self._specs[index] = spec | {"shape": shape, "strides": strides}
        self._shapes[index].insert(axis, size)

    def _shape(self, index: int) -> list[int]:
        shape = perturb.resized_shape(self._specs[index]["shape"], self._probe, self._domains[index])
        is_table = self._domains[index]["kind"] in ("indices", "permutation") and len(shape) == 2
        if not (is_table and "longer" in self._probe["patterns"].values()):
            return shape
        longest = max((domain["longest"] or 1 for domain in self._domains if domain["kind"] == "lengths"), default=1)
        # Where the probe makes the pages smaller, the same length takes more of them.
        inner = {size for spec in self._specs for size in spec["shape"][1:-1]}
        cut = max((math.ceil(size / max(1, self._probe["sizes"].get(str(size), size))) for size in inner), default=1)
        # A page holds at least one element, so no row needs more pages than its length.
        pages = min(max(shape[1], self._specs[index]["shape"][1]) * cut, longest)
        return [shape[0], max(shape[1], pages * integers.length_factor(longest))]

    def _own(self, field: str, index: int) -> Any:
        """The probe's entry for one of the call's tensors."""
        return self._probe[field].get(str(index)) if self._is_call else None

    def _raw(self, storage: int) -> torch.Tensor:
        piece, size = self._storages[storage]
        return piece if piece.numel() == size else piece.repeat(-(-size // piece.numel()))[:size]

    def _build(self) -> None:
        probe, sizes = self._probe, [size for _, size in self._storages]
        floats = sorted({spec["storage"] for spec in self._specs if "float" in spec["dtype"]})
        largest = max(floats, key=sizes.__getitem__, default=None)
        changes_layout = probe["layout"] != "captured" or any(
            probe[field] for field in ("sizes", "dimensions", "patterns", "dtypes", "unread", "new_axes")
        )
        for number in range(len(sizes)):
            raw = self._raw(number)
            specs = {index: spec for index, spec in enumerate(self._specs) if spec["storage"] == number}
            values = "fresh" if probe["values"] == "opposed" and not self._is_call else probe["values"]
            if values == "confident" and not self._is_call:
                # As under a loss scale, which keeps the small gradients of good predictions from underflowing.
                values = "large"
            elif values in perturb.EXTREME and number in floats:
                chosen = number == largest if probe["only"] is None else probe["only"] in specs
                values = values if chosen and (self._is_call or values in ("large", "tiny")) else "fresh"
            elif values == "opposed" and probe["only"] not in specs:
                values = "opposing" if all(self._domains[index]["kind"] == "any" for index in specs) else "fresh"
            if changes_layout or (probe["values"] == "confident" and self._is_call):
                self._build_views(raw, specs, values)
            else:
                self._build_storage(raw, specs, values)

    def _layout(self, index: int) -> str:
        if not self._is_call:
            return perturb.gradient_layout(self._probe)
        layout, only = str(self._probe["layout"]), self._probe["only"]
        is_chosen = "float" in self._specs[index]["dtype"] if only is None else only == index
        # Unless they name a tensor, these two are for the gradients, which autograd hands over in either.
        is_for_gradients = only is None and layout in ("expanded", "dense")
        return layout if is_chosen and not is_for_gradients else "captured"

    def ties(self) -> dict[int, int]:
        """Maps each captured size, stride, longest length, and count of elements or rows to its new value."""
        found: dict[int, int] = {}
        for index, spec in enumerate(self._specs):
            view, shape = self._views[index], spec["shape"]
            old = [math.prod(shape), math.prod(shape[:-1]), *spec["strides"]]
            found = dict(zip(old, [view.numel(), math.prod(view.shape[:-1]), *view.stride()], strict=True)) | found
        sizes = {size for spec in self._specs for size in spec["shape"]}
        derived = {old: new for old, new in (found | self._longest).items() if old > 1 and old not in sizes}
        return derived | {int(old): new for old, new in self._probe["sizes"].items()}

    def _bound(self, index: int) -> int | None:
        """The tensor's bound under the probe's sizes. Of axes that have been set apart, the smallest is safe."""
        if not (bound := self._domains[index]["bound"]):
            return None
        now = {size: self._probe["sizes"].get(str(size), size) for size in bound}
        for size in bound:
            axes = (
                zip(spec["shape"], shape, strict=True) for spec, shape in zip(self._specs, self._shapes, strict=True)
            )
            now[size] = min((new for pairs in axes for old, new in pairs if old == size), default=now[size])
        return math.prod(now[size] for size in bound)

    def _integers(self, tensor: torch.Tensor, shape: list[int], values: str, index: int) -> torch.Tensor:
        domain, pattern = self._domains[index], self._own("patterns", index)
        if "longer" in self._probe["patterns"].values() and pattern is None:
            return perturb.resize(tensor, shape)
        # Tensors that describe the same segments must be changed alike.
        seed = self._seed if domain["longest"] else self._seed + index
        bound = None if pattern == "longer" else self._bound(index)
        built = integers.Integers(tensor, domain, shape, bound, pattern, seed).build(values)
        if domain["longest"] and (lengths := integers.segment_lengths(built, domain["kind"], bound)).numel():
            self._longest[domain["longest"]] = max(int(lengths.max()), self._longest.get(domain["longest"], 0))
        return built

    def _drawn(self, tensor: torch.Tensor, shape: list[int], values: str, index: int) -> torch.Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return self._integers(tensor, shape, values, index)
        domain = self._domains[index]
        drawn = perturb.redraw(perturb.resize(tensor, shape), values, self._seed + index, domain["kind"])
        if values != "confident" or domain["targets"] is None:
            return drawn
        targets = self._fresh(domain["targets"])
        if domain["head"] is None:
            return predictions.confident_logits(drawn, targets)
        weight = self._fresh(domain["head"])
        return predictions.confident_states(drawn, weight if weight.shape[1] == shape[-1] else weight.T, targets)

    def _fresh(self, index: int) -> torch.Tensor:
        """What another tensor holds under this probe, before its precision is changed."""
        spec = self._specs[index]
        raw, dtype = self._raw(spec["storage"]), getattr(torch, spec["dtype"])
        view = view_of(raw, dtype, spec["offset"], spec["shape"], spec["strides"])
        return self._drawn(view, self._shapes[index], "fresh", index)

    def _contents(self, tensor: torch.Tensor, shape: list[int], values: str, index: int) -> torch.Tensor:
        drawn = self._drawn(tensor, shape, values, index)
        if dtype := self._own("dtypes", index):
            drawn = drawn.to(getattr(torch, dtype))
        if ranges := self._own("unread", index):
            drawn = drawn.clone(memory_format=torch.contiguous_format)
            for start, stop in ranges:
                drawn.view(-1)[start:stop] = float("nan")
        if self._precision.nan_as is not None and drawn.is_floating_point() and drawn.element_size() > 1:
            drawn = drawn.masked_fill(drawn.isnan(), self._precision.nan_as)
        if self._precision.jitter:
            drawn = perturb.jitter(drawn, *self._precision.jitter)
        return drawn.to(_WIDER[drawn.dtype]) if drawn.dtype in self._precision.widen else drawn

    def _build_storage(self, raw: torch.Tensor, specs: dict[int, Any], values: str) -> None:
        """Keeps strides, offsets and aliasing as they were captured."""
        first, dtypes = next(iter(specs)), {getattr(torch, spec["dtype"]) for spec in specs.values()}
        has_one_dtype = len(dtypes) == 1
        flat = raw.view(*dtypes) if has_one_dtype else raw
        if has_one_dtype and (flat.is_floating_point() or self._domains[first]["kind"] == "data"):
            # Some values are drawn by the row.
            width = max(1, (specs[first]["shape"] or [1])[-1])
            has_whole_rows = len(specs[first]["shape"]) > 1 and not flat.numel() % width
            rows = flat.view(-1, width) if has_whole_rows else flat
            flat = self._contents(rows, list(rows.shape), values, first).view(-1)
        buffer = self._arena.allocate_input(flat.numel(), flat).copy_(flat)
        for index, spec in specs.items():
            dtype = flat.dtype if has_one_dtype else getattr(torch, spec["dtype"])
            self._views[index] = view_of(buffer, dtype, spec["offset"], spec["shape"], spec["strides"])
        self.regions[first] = self._views[first] if self._views[first].numel() == buffer.numel() else buffer

    def _build_views(self, raw: torch.Tensor, specs: dict[int, Any], values: str) -> None:
        """Gives each distinct view new sizes or strides, and memory of its own."""
        built: dict[str, torch.Tensor] = {}
        for index, spec in specs.items():
            shape = self._shapes[index]
            key = str([shape, *(spec[name] for name in ("dtype", "offset", "shape", "strides"))])
            if key not in built:
                view = view_of(raw, getattr(torch, spec["dtype"]), spec["offset"], spec["shape"], spec["strides"])
                strides, offset = perturb.lay_out(shape, spec["strides"], self._layout(index))
                distinct = [size if step else min(size, 1) for size, step in zip(shape, strides, strict=True)]
                contents = self._contents(view, distinct, values, index)
                buffer = self._arena.allocate_input(offset + span(distinct, strides), contents)
                self.regions[index] = view_of(buffer, contents.dtype, offset, distinct, strides).copy_(contents)
                self._arena.watch_gaps(buffer, self.regions[index])
                built[key] = view_of(buffer, contents.dtype, offset, shape, strides)
            self._views[index] = built[key]

    def load(self) -> tuple[Any, list[torch.Tensor]]:
        """Makes new objects over the same memory, so that no replay sees what an earlier one did to them."""
        tensors, trainable = [], self._probe["trainable"] if self._is_call else None
        for index, spec in enumerate(self._specs):
            tensor = self._unlinked(self._reranked(self._views[index]))
            requires_grad = spec["requires_grad"] if trainable is None else index in trainable
            if spec["parameter"]:
                tensor = torch.nn.Parameter(tensor, requires_grad)
            elif requires_grad and (not spec["leaf"] or self._probe["backward"] == "into an earlier layer"):
                with torch.enable_grad():
                    tensor = _Attach.apply(tensor, torch.ones((), device="cpu", requires_grad=True))
            elif requires_grad:
                tensor.requires_grad_()
            tensors.append(tensor)
        return _Unpickler(self._objects, tensors).load(), tensors

    def _reranked(self, view: torch.Tensor) -> torch.Tensor:
        """The view with the probe's rank, if it has the leading sizes of the call's first tensor."""
        rank, first = self._probe["rank"], self._views[0]
        axes = 1 if rank == "higher" else 2
        is_a_width = view.dim() == 1 and first.dim() > 1 and len(view) == first.shape[-1]
        if rank == "captured" or not self._is_call or view.shape[:axes] != first.shape[:axes] or is_a_width:
            return view
        if rank == "lower":
            return view.view(-1, *view.shape[2:])
        return torch.unflatten(view, 0, (2, -1))

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """The index of the first tensor in whose memory this one lies."""
        storage = tensor.untyped_storage()._cdata
        return next((index for index, view in self._views.items() if view.untyped_storage()._cdata == storage), None)

    def _unlinked(self, view: torch.Tensor) -> torch.Tensor:
        return view_of(view, view.dtype, 0, view.shape, view.stride())


class MetaDeserialized(Deserialized):
    """A capture as meta tensors, which have any size and no memory. Make it under torch's fake tensor mode."""

    # The device that every tensor pretends to be on, if not its own.
    device = ""

    def _build(self) -> None:
        for index, spec in enumerate(self._specs):
            strides, _ = perturb.lay_out(self._shapes[index], spec["strides"], self._layout(index))
            dtype, device = getattr(torch, spec["dtype"]), self.device or spec["device"]
            self._views[index] = torch.empty_strided(self._shapes[index], strides, dtype=dtype, device=device)

    def _unlinked(self, view: torch.Tensor) -> torch.Tensor:
        return view.detach()


class MetaOnCpu(MetaDeserialized):
    device = "cpu"
